/* One file of JSON lines that every process appends to, so that its order is that of time. An
 * operation has a line before it begins, and another once it has ended. model.py reads it. */
#pragma once

#include <jansson.h>
#include <stdint.h>

void journal_open(const char *path, int64_t actor);

/* Each takes `fields`, which may be NULL. The first gives a number that no other operation has. */
int64_t journal_begin(const char *kind, json_t *fields);
void journal_note(int64_t op, const char *event, json_t *fields);

/* With libckpt's last error if `rc` is one. Gives `rc`. */
int journal_end(int64_t op, int rc, json_t *fields);
