/* What a rename does to a dotted key, as docs/keys.md describes it. The CLI and the bindings get
 * new keys from here, and then move the entries of their own trees to match. */
#pragma once

#include "proto/buffer.h"
#include "proto/error.h"

/* The texts point into the caller's strings, and need not end at their sizes. */
struct key_rule {
	const char *old, *new;
	size_t old_size, new_size;
	bool anchored; /* OLD began with "^", so it matches only at the start of a key */
};

/* A key as a list of components, of which a rename may leave none. */
struct key_parts {
	struct buffer text;    /* the components, joined with dots */
	struct buffer origins; /* uint32_t: which component of the first key each one replaces */
};

/* Dots at the ends of `old` and `new` are ignored. ERROR_INVALID names what is malformed. */
int key_rule_parse(const char *old, const char *new, struct key_rule *rule, struct error *err);

/* Running out of memory sets `failed` in a buffer of `parts`, here and in key_rule_apply. */
void key_parts_split(const char *key, struct key_parts *parts);
void key_parts_free(struct key_parts *parts);

/* Replaces each run of whole components that spells OLD, from left to right, and gives whether
 * there was any. */
bool key_rule_apply(const struct key_rule *rule, struct key_parts *parts);
