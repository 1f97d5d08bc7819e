/* As much XML as S3's replies use: elements that do not nest in one of their own name, and text. */
#pragma once

#include "proto/buffer.h"
#include "proto/cursor.h"

/* Finds the next whole element of that name, gives its contents, and moves `in` past it. */
bool xml_next(struct cursor *in, const char *name, struct cursor *contents);

/* The text of the first such element, or "", with its entities replaced. It lives in `out`. */
const char *xml_text(struct cursor in, const char *name, struct buffer *out);

/* Appends text so that it can stand in an element. */
void xml_escape(struct buffer *out, const char *text);
