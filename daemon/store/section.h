/* What store.c needs of section.c. */
#pragma once

#include "daemon/store/store.h"

const char *section_folder(enum section section);
