/* The store of a client that names none. It is in the home if it can be, and else on a local disk.
 * docs/slurm.md has the rules. */
#pragma once

#include "proto/error.h"

#include <linux/limits.h>
#include <stdbool.h>

/* Gives the user's store, which may not exist yet. If it may be wiped, `doubt` gets the error for a
 * save without a mirror; otherwise that is left as it is. */
int default_store_choose(char store[PATH_MAX], struct error *doubt, struct error *err);

/* Call before each connection. A store outside the home is in a folder where anyone could take its
 * name, also after it has been wiped. So this makes the store's folder, or checks that it is the
 * user's alone. It accepts NULL, and any store that is named otherwise. */
int default_store_claim(const char *store, struct error *err);

/* Gives the user's store only if one has been made. */
bool default_store_find(char store[PATH_MAX]);

/* Whether `store` is the user's default, and outside the home. Then `folder` is a place in the
 * home, perhaps not made yet, for what the user's other nodes should know. */
bool default_store_is_away(const char *store, char folder[PATH_MAX]);
