/* Users' text in a page. */
#pragma once

#include "proto/buffer.h"

/* Appends `before`, then `text` so that it stays text in an element or a quoted attribute, then
 * `after`. Marks that would reorder the page are spelled out, as on a terminal. */
void html_text(struct buffer *out, const char *before, const char *text, const char *after);
