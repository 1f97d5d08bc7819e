/* How long chains of bases are, and what rests on a chunk. */
#pragma once

#include "daemon/core/chunk.h"
#include "daemon/core/digest_map.h"

/* A chain's weight is two for each delta and one for each rounding. The most allows four deltas and
 * a rounding. Being one number, it also bounds the chains that recovery makes, which takes the
 * lightest for each chunk. */
#define CHAIN_WEIGHT_MAX 9

static inline unsigned link_weight(bool is_rounding)
{
	return is_rounding ? 1 : 2;
}

/* Of a record that has a base. A rounding's body is one byte, and a delta's is longer. */
static inline bool footprint_is_rounding(uint32_t footprint)
{
	return footprint == 2 * record_header_bytes(true) + 1;
}

unsigned chain_weight(const struct chain *chain);

/* The weight of the heaviest chain from another chunk down to this one. */
int chunk_load(struct service *service, uid_t uid, const struct digest *digest, unsigned *weight,
	       struct error *err);

/* A chunk in use that rests on another, directly or by way of unused ones. */
struct kin {
	struct digest digest;
	uint32_t last_footprint; /* of the link that rests on that chunk directly */
	uint64_t distance;	 /* its footprint and those of the unused ones between */
	bool is_rounded;	 /* one of those is a rounding, so it is of another type */
};

/* Sets `family` to a chunk's struct kin. `dropped`, if given, has numbers of references to take as
 * gone; a chunk that has KIN_ESTRANGED there is taken to have no base. */
#define KIN_ESTRANGED UINT32_MAX
int chunk_kin(struct service *service, uid_t uid, const struct digest *digest,
	      const struct digest_map *dropped, struct buffer *family, struct error *err);

/* The one to take the chunk's place when it goes; NULL if none is of its type. */
const struct kin *kin_nearest(const struct buffer *family);
