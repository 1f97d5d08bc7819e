/* The report's HTML. It has no script and names no other file, and its policy forbids both. */
#pragma once

#include "proto/buffer.h"

#include <jansson.h>

/* The node's use, and a table of the runs that links to their sections. `status` and `runs` are as
 * in docs/protocol.md. */
void page_begin(struct buffer *out, const json_t *status, const json_t *runs);

/* The section of the run that is at `index` in `runs`. */
void page_add_run(struct buffer *out, size_t index, const json_t *run, const json_t *checkpoints);

void page_end(struct buffer *out);
