/* What store.c needs of shelf.c. */
#pragma once

#include "daemon/store/store.h"

const char *shelf_folder(enum shelf shelf);
