/* Renames, drops and sets keys of a tree, in place. A change that matches nothing is
 * ERROR_NOT_FOUND. After any failure the tree must be discarded. */
#pragma once

#include "proto/tree.h"

#include <jansson.h>

#define FILLED_ELEMENT_BYTES_MAX 16

/* A blob that an edit adds: one element, again and again. */
struct filled_blob {
	const char *dtype;
	uint32_t element_size;
	uint64_t size_bytes;
	uint8_t element[FILLED_ELEMENT_BYTES_MAX];
};

struct rewrite {
	struct arena *arena;
	struct node *root;
	uint32_t first_new_blob; /* the number of new_blobs' first */
	struct buffer new_blobs; /* struct filled_blob */
	uint64_t renamed_count, dropped_count, set_count;
};

/* Replaces each run of whole components that spells `old`, within dotted names or across levels.
 * `new` may be empty. Fails if two things would end with one key. */
int rewrite_rename(struct rewrite *rewrite, const char *old, const char *new, struct error *err);

int rewrite_drop(struct rewrite *rewrite, const char *glob, struct error *err);

/* Replaces what the pattern matches. If its last component is a plain name, also adds that name to
 * the dicts that the rest matches. */
int rewrite_set(struct rewrite *rewrite, const char *glob, json_t *value, struct error *err);
