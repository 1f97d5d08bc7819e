/* Which parts of a checkpoint a reader uses. */
#include "client/lib/read/parts.h"

#include "client/lib/read/pin.h"

void parts_choose(struct parts *parts, const struct source_ref *ref)
{
	parts->as_rank = ref->ranks == parts->count;
	parts->rank = ref->rank;
	parts->has_store = !ref->remote_only;
	parts->partial = ref->partial && (parts->has_store || parts->as_rank);
}

bool parts_include(const struct parts *parts, uint32_t rank)
{
	return !parts->partial || (parts->as_rank && rank == parts->rank) ||
	       (parts->has_store && checkpoint_has_part(parts->info, rank));
}

uint32_t parts_first_absent(const struct parts *parts)
{
	uint32_t rank = 0;
	while (rank < parts->count &&
	       (!parts_include(parts, rank) || checkpoint_has_part(parts->info, rank)))
		rank++;
	return rank;
}
