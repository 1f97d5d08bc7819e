/* Flax's MessagePack, which is also the "checkpoint" file of an early Orbax folder. */
#pragma once

#include "client/formats/scan.h"

/* Reads the value that `from` begins with, and gives its size. */
struct node *msgpack_read(struct scan *scan, const struct storage *from, uint64_t *size);

/* The name of the array that Orbax stored elsewhere and left this node in place of; else NULL. */
const char *msgpack_placeholder(const struct node *node);
