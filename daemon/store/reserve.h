/* The reserve: a file that holds disk space for GC to work in when the disk is full. */
#pragma once

#include "daemon/store/store.h"

uint64_t reserve_bytes(const struct store *store);

/* If the disk has too little, the reserve stays as it was. 0 gives all of it back. */
void reserve_resize(struct store *store, uint64_t size_bytes);
