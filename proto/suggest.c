#include "proto/suggest.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#define WORD_BYTES_MAX 96
#define PREFIX_DISTANCE 2

static size_t least(size_t a, size_t b)
{
	return a < b ? a : b;
}

/* Insertions, deletions, substitutions and swaps of neighbours each count one. */
static size_t edit_distance(const char *a, size_t a_size, const char *b, size_t b_size)
{
	size_t cost[WORD_BYTES_MAX + 1][WORD_BYTES_MAX + 1];
	for (size_t i = 0; i <= a_size; i++) {
		for (size_t j = 0; j <= b_size; j++) {
			if (i == 0 || j == 0) {
				cost[i][j] = i + j;
				continue;
			}
			bool differ = tolower((unsigned char)a[i - 1]) !=
				      tolower((unsigned char)b[j - 1]);
			cost[i][j] = least(least(cost[i - 1][j], cost[i][j - 1]) + 1,
					   cost[i - 1][j - 1] + differ);
			if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
				cost[i][j] = least(cost[i][j], cost[i - 2][j - 2] + 1);
		}
	}
	return cost[a_size][b_size];
}

void suggestion_offer(struct suggestion *suggestion, const char *candidate)
{
	size_t typed_size = strlen(suggestion->typed), size = strlen(candidate);
	if (typed_size == 0 || typed_size > WORD_BYTES_MAX || size > WORD_BYTES_MAX)
		return;
	bool is_prefix = strncmp(candidate, suggestion->typed, typed_size) == 0;
	size_t allowed = typed_size > 4 ? 2 : 1;
	if (!is_prefix && (size > typed_size + allowed || typed_size > size + allowed))
		return;
	size_t distance = edit_distance(suggestion->typed, typed_size, candidate, size);
	if (is_prefix)
		distance = least(distance, PREFIX_DISTANCE);
	else if (distance > allowed)
		return;
	if (!suggestion->best || distance < suggestion->distance) {
		suggestion->best = candidate;
		suggestion->distance = distance;
	}
}
