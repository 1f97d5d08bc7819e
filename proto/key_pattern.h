/* Shell patterns over keys and file names, as docs/keys.md describes them. The CLI, the daemon and
 * every binding match through these functions, which keep no state and suit any thread. */
#pragma once

#include "proto/error.h"

/* A pattern has two readings, so that "w[0]" can name the key w[0]. A match is 0 or these bits. */
enum {
	KEY_MATCH_NAME = 1,	/* the pattern spells the key, and as wildcards would miss it */
	KEY_MATCH_WILDCARD = 2, /* the pattern matches by its wildcards, or has none */
};

/* ERROR_INVALID, naming the cause, if the pattern is malformed. */
int key_pattern_check(const char *glob, struct error *err);

/* Matches the key or any key above it, so that "optimizer" selects that whole subtree. `separator`
 * is '.' for keys and '/' for file names. A separator at the pattern's end is ignored. */
unsigned key_matches(const char *glob, const char *key, char separator);

/* Matches the dotted key itself, and not the keys above it. */
unsigned key_matches_whole(const char *glob, const char *key);

/* `seen` is the union of a pattern's matches over one tree. ERROR_INVALID if both readings have
 * found keys, because only the user knows which was meant. */
int key_pattern_check_seen(const char *glob, unsigned seen, struct error *err);
