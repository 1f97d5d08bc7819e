/* The store of a client that names none. It is in the home if it can be, and else on a local disk.
 * docs/slurm.md has the rules. */
#pragma once

#include "proto/error.h"

#include <linux/limits.h>
#include <stdbool.h>

/* Gives the user's store, which may not exist yet. With a mirror the checkpoints outlive the store,
 * so a disk that may be wiped will do. */
int default_store_choose(bool has_mirror, char store[PATH_MAX], struct error *err);

/* Call before each connection. A store outside the home is in a folder where anyone could take its
 * name, also after it has been wiped. So this makes the store's folder, or checks that it is the
 * user's alone. It accepts NULL, and any store that is named otherwise. */
int default_store_claim(const char *store, struct error *err);

/* Gives the user's store only if one has been made. */
bool default_store_find(char store[PATH_MAX]);

/* Whether `store` is the user's default, and outside the home. Then `folder` is a place in the
 * home, perhaps not made yet, for what the user's other nodes should know. */
bool default_store_is_away(const char *store, char folder[PATH_MAX]);
