/* Files for the parsers that open their own. All lie in one new folder under TMPDIR, which goes
 * when the program exits. */
#pragma once

#include "daemon/store/store.h"

/* Valid until the next call. */
const char *scratch_path(const char *name);
void scratch_write(const char *name, const void *bytes, size_t size);

struct store *scratch_store(void);
void scratch_store_put(struct store_key key, const struct buffer *bytes);

/* Appends the file. */
void scratch_store_get(struct store_key key, struct buffer *out);
