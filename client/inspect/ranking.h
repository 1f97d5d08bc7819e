/* A ranking groups items by a 128-bit hash: add them, sort, then visit each run of equal hashes.
 * Within a run, items keep the order in which they were added. A zeroed ranking is empty. */
#pragma once

#include "proto/buffer.h"
#include "proto/error.h"

#include <xxhash.h>

struct rank {
	XXH128_hash_t hash;
	size_t order;
	const void *item;
};

struct ranking {
	struct buffer ranks;
};

struct rank_run {
	const struct rank *ranks;
	size_t count; /* 0: there is no such run */
};

void ranking_add(struct ranking *ranking, XXH128_hash_t hash, const void *item);

/* Reports if an add ran out of memory; the ranking is then empty. */
int ranking_sort(struct ranking *ranking, struct error *err);
void ranking_free(struct ranking *ranking);

struct rank_run ranking_find(const struct ranking *ranking, XXH128_hash_t hash);

/* The run after `run`, or the first run if `run` is zeroed. */
struct rank_run ranking_next(const struct ranking *ranking, struct rank_run run);

#define ranking_foreach(run, ranking)                                                              \
	for (struct rank_run run = ranking_next(ranking, (struct rank_run){ 0 }); (run).count;     \
	     (run) = ranking_next(ranking, run))

XXH128_hash_t ranking_hash(const char *text, size_t size, uint64_t seed);
XXH128_hash_t ranking_hash_text(const char *text, uint64_t seed);
