/* A private in-memory database for one user's SQL. It holds only what that user may see, and has
 * nothing in common with the index, so a query can neither change the store nor hold it up.
 * docs/queries.md describes its tables, which are a stable interface. */
#pragma once

#include "proto/buffer.h"
#include "proto/error.h"

#include <jansson.h>
#include <sqlite3.h>

struct snapshot;

int snapshot_new(struct snapshot **snapshot, struct error *err);
void snapshot_free(struct snapshot *snapshot);

/* Each takes the description that the protocol gives, and leaves it as it is. */
int snapshot_add_run(struct snapshot *snapshot, json_t *run, struct error *err);
int snapshot_add_checkpoint(struct snapshot *snapshot, json_t *checkpoint, struct error *err);
int snapshot_add_owner(struct snapshot *snapshot, json_t *owner, struct error *err);

/* Moves all that was added to the end of `out`, as an image to send to the query's process. */
int snapshot_image(struct snapshot *snapshot, struct buffer *out, struct error *err);

/* Makes an image's tables in an empty database. */
int snapshot_load(sqlite3 *db, const char *image, size_t size, struct error *err);
