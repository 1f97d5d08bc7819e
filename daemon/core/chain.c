/* Finds the chunks that depend on a given chunk as their base, directly or not, breadth first. */
#include "daemon/core/chain.h"

#include <sys/param.h>

unsigned chain_weight(const struct chain *chain)
{
	unsigned weight = 0;
	for (size_t i = 0; i < chain->count && chain->links[i].has_base; i++)
		weight += link_weight(footprint_is_rounding(chain->links[i].footprint));
	return weight;
}

struct step {
	struct kin kin;
	int64_t references;
	unsigned weight;
};

/* Calls `meet` for each dependant of a chunk, and goes on to that dependant's own if it returns
 * true. The limit on weight ends a loop of bases, which only lost packs can leave. */
static int walk(struct service *service, uid_t uid, const struct digest *digest,
		bool (*meet)(const struct step *step, void *context), void *context,
		struct error *err)
{
	struct buffer steps = { 0 }, above = { 0 };
	buffer_put(&steps, &(struct step){ .kin.digest = *digest }, sizeof(struct step));
	int rc = 0;
	for (size_t at = 0; rc == 0 && at < BUFFER_COUNT(&steps, struct step); at++) {
		struct step from = BUFFER_ITEMS(&steps, struct step)[at];
		rc = index_chunk_dependants(service->index, uid, &from.kin.digest, &above, err);
		for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&above, struct brief_chunk); i++) {
			const struct brief_chunk *chunk =
				&BUFFER_ITEMS(&above, struct brief_chunk)[i];
			bool is_rounding = footprint_is_rounding(chunk->footprint);
			struct step step = { { chunk->digest,
					       at ? from.kin.last_footprint : chunk->footprint,
					       from.kin.distance + chunk->footprint,
					       from.kin.is_rounded || is_rounding },
					     chunk->references,
					     from.weight + link_weight(is_rounding) };
			if (meet(&step, context) && step.weight < 2 * CHAIN_LINKS_MAX)
				buffer_put(&steps, &step, sizeof(step));
		}
	}
	if (rc == 0 && steps.failed)
		rc = error_memory(err);
	buffer_free(&steps);
	buffer_free(&above);
	return rc;
}

static bool note_weight(const struct step *step, void *context)
{
	unsigned *weight = context;
	*weight = MAX(*weight, step->weight);
	return true;
}

int chunk_load(struct service *service, uid_t uid, const struct digest *digest, unsigned *weight,
	       struct error *err)
{
	*weight = 0;
	return walk(service, uid, digest, note_weight, weight, err);
}

struct reunion {
	const struct digest_map *dropped;
	struct buffer *family;
};

static bool note_kin(const struct step *step, void *context)
{
	struct reunion *reunion = context;
	const uint32_t *dropped =
		reunion->dropped ? digest_map_find(reunion->dropped, &step->kin.digest) : NULL;
	if (dropped && *dropped == KIN_ESTRANGED)
		return false;
	if (step->references <= (dropped ? *dropped : 0))
		return true;
	buffer_put(reunion->family, &step->kin, sizeof(step->kin));
	return false;
}

int chunk_kin(struct service *service, uid_t uid, const struct digest *digest,
	      const struct digest_map *dropped, struct buffer *family, struct error *err)
{
	family->size = 0;
	int rc = walk(service, uid, digest, note_kin, &(struct reunion){ dropped, family }, err);
	return rc == 0 && family->failed ? error_memory(err) : rc;
}

const struct kin *kin_nearest(const struct buffer *family)
{
	const struct kin *nearest = NULL;
	for (size_t i = 0; i < BUFFER_COUNT(family, struct kin); i++) {
		const struct kin *kin = &BUFFER_ITEMS(family, struct kin)[i];
		if (!kin->is_rounded && (!nearest || kin->distance < nearest->distance))
			nearest = kin;
	}
	return nearest;
}
