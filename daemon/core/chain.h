/* Measures chains of bases, and finds the chunks that depend on a base. Reads only the index. */
#pragma once

#include "daemon/core/chunk.h"
#include "daemon/core/digest_map.h"

/* A chain's weight is two for each delta and one for each rounding, so this limit allows four
 * deltas and a rounding. Recovery takes the lightest chain for each chunk, and so stays within it
 * too. */
#define CHAIN_WEIGHT_MAX 9

static inline unsigned link_weight(bool is_rounding)
{
	return is_rounding ? 1 : 2;
}

/* Whether a record that has a base is a rounding, whose body is one byte. A delta's is longer. */
static inline bool footprint_is_rounding(uint32_t footprint)
{
	return footprint == 2 * record_header_bytes(true) + 1;
}

unsigned chain_weight(const struct chain *chain);

/* Gives the weight of the heaviest chain that leads from another chunk to this one. */
int chunk_load(struct service *service, uid_t uid, const struct digest *digest, unsigned *weight,
	       struct error *err);

/* A chunk in use that depends on a given base, directly or by way of unused chunks. */
struct kin {
	struct digest digest;
	uint32_t last_footprint; /* of the link whose base is the given chunk */
	uint64_t distance;	 /* its footprint and those of the unused ones between */
	bool is_rounded;	 /* a link is a rounding, so the dtypes differ */
};

/* Fills `family` with a struct kin for each such dependant of a chunk. To plan a deletion,
 * `dropped` maps chunks to the number of references to take as gone, or to KIN_ESTRANGED for a
 * chunk that is about to be made whole. It may be NULL. */
#define KIN_ESTRANGED UINT32_MAX
int chunk_kin(struct service *service, uid_t uid, const struct digest *digest,
	      const struct digest_map *dropped, struct buffer *family, struct error *err);

/* The dependant that is to replace the base when that is freed; NULL if all are roundings. */
const struct kin *kin_nearest(const struct buffer *family);
