#include "client/inspect/ranking.h"

#include <stdlib.h>
#include <string.h>

static size_t rank_count(const struct ranking *ranking)
{
	return BUFFER_COUNT(&ranking->ranks, struct rank);
}

void ranking_add(struct ranking *ranking, XXH128_hash_t hash, const void *item)
{
	struct rank rank = { hash, rank_count(ranking), item };
	buffer_put(&ranking->ranks, &rank, sizeof rank);
}

static int compare_ranks(const void *left, const void *right)
{
	const struct rank *a = left, *b = right;
	int order = XXH128_cmp(&a->hash, &b->hash);
	return order ? order : (a->order > b->order) - (a->order < b->order);
}

int ranking_sort(struct ranking *ranking, struct error *err)
{
	if (ranking->ranks.failed) {
		ranking->ranks.size = 0;
		return error_memory(err);
	}
	if (rank_count(ranking))
		qsort(ranking->ranks.data, rank_count(ranking), sizeof(struct rank), compare_ranks);
	return 0;
}

void ranking_free(struct ranking *ranking)
{
	buffer_free(&ranking->ranks);
}

/* The first index whose hash is above `hash`, or with `or_equal`, not below it. */
static size_t bound(const struct ranking *ranking, XXH128_hash_t hash, bool or_equal)
{
	const struct rank *ranks = BUFFER_ITEMS(&ranking->ranks, struct rank);
	size_t low = 0, high = rank_count(ranking);
	while (low < high) {
		size_t middle = low + (high - low) / 2;
		int order = XXH128_cmp(&ranks[middle].hash, &hash);
		if (order > 0 || (order == 0 && or_equal))
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

struct rank_run ranking_find(const struct ranking *ranking, XXH128_hash_t hash)
{
	size_t from = bound(ranking, hash, true), to = bound(ranking, hash, false);
	if (from == to)
		return (struct rank_run){ 0 };
	return (struct rank_run){ BUFFER_ITEMS(&ranking->ranks, struct rank) + from, to - from };
}

struct rank_run ranking_next(const struct ranking *ranking, struct rank_run run)
{
	const struct rank *ranks = BUFFER_ITEMS(&ranking->ranks, struct rank);
	size_t from = run.ranks ? (size_t)(run.ranks - ranks) + run.count : 0;
	if (from == rank_count(ranking))
		return (struct rank_run){ 0 };
	return ranking_find(ranking, ranks[from].hash);
}

XXH128_hash_t ranking_hash(const char *text, size_t size, uint64_t seed)
{
	return XXH3_128bits_withSeed(text, size, seed);
}

XXH128_hash_t ranking_hash_text(const char *text, uint64_t seed)
{
	return ranking_hash(text, strlen(text), seed);
}
