/* When a trainer dies, the daemon still maps the window that holds its newest save. That window is
 * kept for a few minutes, so that the restarted trainer resumes from memory. It is only a cache:
 * each chunk is checked as it is read, and one that fails is read from the disk. */
#pragma once

#include "daemon/core/window.h"
#include "daemon/store/manifest.h"

/* Notes that the window holds that part, which is durable. Takes the contents of both buffers: its
 * struct manifest_chunk, and their checksums. */
void kept_note_save(struct window *window, const struct commit *commit, const char *run,
		    uint32_t rank, struct buffer *chunks, struct buffer *checksums);

/* A client is about to make a window of that size, so its user's restart is over and needs the
 * memory. With size 0 it only says that it ends in good order. `own` may be NULL. */
void kept_note_reserve(struct service *service, uid_t uid, struct window *own, uint64_t size_bytes);
void kept_note_close(struct window *window);

/* Gives a reference to the kept window of a part, or NULL. */
struct window *kept_find(struct service *service, uid_t uid, const char *uuid, uint32_t rank);

/* Copies a whole chunk to `out`, and gives whether it is sound. `window` may be NULL. */
bool kept_read(const struct window *window, const struct chunk_place *chunk, uint8_t *out);

/* ---- For window.c, under the service's lock ---- */

/* For a window that has lost its last reference. Gives true if it is kept, and then has one again.
 */
bool kept_begin(struct window *window);

/* Gives up kept windows until they fit in what the others leave of the staging budget. */
void kept_fit_budget(struct service *service);

void kept_free(struct kept *kept);
