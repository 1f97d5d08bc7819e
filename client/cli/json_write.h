/* JSON for people and programs alike. Jansson's own writer prints 0.1 with 17 digits, and either
 * escapes all of Unicode or lets C1 and bidi controls through to the terminal. */
#pragma once

#include "proto/buffer.h"

#include <jansson.h>

/* Appends `json`, indented, with each array of scalars on one line. */
void json_write(struct buffer *out, json_t *json);
