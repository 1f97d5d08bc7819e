/* Simulates deleting checkpoints against the index's reference counts, and changes nothing. */
#include "daemon/core/usage.h"

#include "daemon/core/chain.h"

#include <sys/param.h>

void tally_free(struct tally *tally)
{
	digest_map_free(&tally->dropped);
	digest_map_free(&tally->roots);
	buffer_free(&tally->unused);
	tally->growth_bytes = 0;
}

static void add_freed(struct tally *tally, uint64_t bytes)
{
	uint64_t spent = MIN(bytes, tally->growth_bytes);
	tally->growth_bytes -= spent;
	tally->freed_bytes += bytes - spent;
}

/* Estimates the size of a chunk if it were stored whole, from the whole chunk that ends its chain:
 * its `root`. A rounding is a root of its own, of 45% of that size (40% in bfloat16, 50% in
 * float16). */
static int estimate_whole(struct tally *tally, const struct digest *digest, struct digest *root,
			  uint32_t *bytes, struct error *err)
{
	struct chain chain;
	*root = *digest;
	*bytes = 0;
	int rc = chunk_locate(tally->service, tally->uid, digest, &chain, err);
	if (rc < 0)
		return rc == ERROR_NOT_FOUND || rc == ERROR_DAMAGED ? 0 : rc;
	*bytes = chain.links[chain.count - 1].footprint;
	if (chain_weight(&chain) % 2)
		*bytes = *bytes / 20 * 9;
	else
		*root = chain.links[chain.count - 1].digest;
	return 0;
}

/* Counts a chunk as if no other checkpoint existed. Of the chunks that share a root, the first that
 * is met would then be whole, and the others deltas. */
static int hold_alone(struct tally *tally, const struct indexed_chunk *chunk, struct error *err)
{
	struct digest root = chunk->digest;
	uint32_t whole_bytes = chunk->footprint;
	int rc = chunk->has_base ? estimate_whole(tally, &chunk->digest, &root, &whole_bytes, err)
				 : 0;
	bool first;
	uint32_t *unpaid = rc == 0 ? digest_map_add(&tally->roots, &root, &first) : NULL;
	if (!unpaid)
		return rc < 0 ? rc : error_memory(err);
	if (first)
		*unpaid = chunk->footprint;
	if (chunk->has_base && footprint_is_rounding(chunk->footprint))
		tally->held_bytes += chunk->footprint; /* its master is in the same checkpoint */
	else
		tally->held_bytes += first	       ? whole_bytes
				     : chunk->has_base ? chunk->footprint
						       : *unpaid;
	return 0;
}

static int tally_chunk(const struct chunk_place *place, void *context, struct error *err)
{
	struct tally *tally = context;
	struct indexed_chunk chunk;
	int rc = index_chunk_get(tally->service->index, tally->uid, &place->digest, &chunk, err);
	if (rc < 0)
		return rc == ERROR_NOT_FOUND ? 0 : rc;

	/* The max-size rule deletes by TALLY_ALONE, so that view must not rely on reference counts,
	 * which a commit may be changing. */
	bool first = true, deleting = tally->view == TALLY_DELETING;
	uint32_t only = 0, *dropped = &only;
	if ((chunk.references > 1 || tally->view == TALLY_ALONE || (deleting && chunk.has_base)) &&
	    !(dropped = digest_map_add(&tally->dropped, &place->digest, &first)))
		return error_memory(err);
	if (first && tally->view == TALLY_ALONE)
		return hold_alone(tally, &chunk, err);
	tally->held_bytes += first ? chunk.footprint : 0;
	if (*dropped == KIN_ESTRANGED || ++*dropped != chunk.references)
		return 0;
	if (deleting)
		buffer_put(&tally->unused, &chunk, sizeof(chunk));
	else
		tally->freed_bytes += chunk.footprint;
	return tally->unused.failed ? error_memory(err) : 0;
}

/* Counts what freeing an unreferenced chunk gives back. If it is a base, its nearest dependant
 * grows to its size, so only that dependant's delta is gained. */
static int free_unused_chunk(struct tally *tally, const struct indexed_chunk *chunk,
			     struct buffer *family, uint64_t *freed_bytes, struct error *err)
{
	int rc =
		chunk_kin(tally->service, tally->uid, &chunk->digest, &tally->dropped, family, err);
	const struct kin *heir = kin_nearest(family);
	*freed_bytes += heir ? MIN(heir->last_footprint, chunk->footprint) : chunk->footprint;
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(family, struct kin); i++) {
		const struct kin *kin = &BUFFER_ITEMS(family, struct kin)[i];
		struct digest root;
		uint32_t whole_bytes = 0;
		if (footprint_is_rounding(kin->last_footprint))
			rc = estimate_whole(tally, &kin->digest, &root, &whole_bytes, err);
		tally->growth_bytes += whole_bytes;
	}
	return rc;
}

/* Counts the chunks that have lost their last reference. This waits for the end of a checkpoint,
 * because a base may come before its dependant. */
static int free_unused(struct tally *tally, uint64_t freed_bytes, struct error *err)
{
	struct buffer family = { 0 };
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&tally->unused, struct indexed_chunk); i++)
		rc = free_unused_chunk(tally,
				       &BUFFER_ITEMS(&tally->unused, struct indexed_chunk)[i],
				       &family, &freed_bytes, err);
	add_freed(tally, freed_bytes);
	tally->unused.size = 0;
	buffer_free(&family);
	return rc;
}

int tally_range(struct tally *tally, struct manifest *manifest, uint64_t from, uint64_t to,
		struct error *err)
{
	int rc = manifest_each_in_range(manifest, from, to, tally_chunk, tally, err);
	return rc < 0 ? rc : free_unused(tally, 0, err);
}

int checkpoint_each_chunk(struct service *service, uint64_t run, int64_t id,
			  int (*visit)(const struct chunk_place *, void *, struct error *),
			  void *context, uint64_t *manifest_bytes, struct error *err)
{
	struct commit commit = { 0 };
	int rc = index_checkpoint_get(service->index, run, id, &commit, err);
	for (size_t i = 0; rc == 0 && i < commit_part_count(&commit); i++) {
		struct manifest *manifest = NULL;
		rc = manifest_open(&service->store, commit_part_at(&commit, i)->manifest, &manifest,
				   err);
		if (rc == 0 && manifest_bytes)
			*manifest_bytes += manifest->file_bytes;
		if (rc == 0)
			rc = manifest_each_chunk(manifest, visit, context, err);
		manifest_close(manifest);
		rc = store_is_unreadable(rc) ? 0 : rc;
	}
	commit_free(&commit);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

int tally_checkpoint(struct tally *tally, uint64_t run, int64_t id, struct error *err)
{
	uint64_t manifest_bytes = 0;
	int rc = checkpoint_each_chunk(tally->service, run, id, tally_chunk, tally, &manifest_bytes,
				       err);
	tally->held_bytes += manifest_bytes;
	return rc < 0 ? rc : free_unused(tally, manifest_bytes, err);
}

static int expose_chunk(const struct chunk_place *place, void *context, struct error *err)
{
	struct tally *tally = context;
	struct indexed_chunk chunk;
	struct digest root;
	uint32_t whole_bytes;
	int rc = index_chunk_get(tally->service->index, tally->uid, &place->digest, &chunk, err);
	if (rc < 0 || !chunk.has_base ||
	    (rc = estimate_whole(tally, &place->digest, &root, &whole_bytes, err)) < 0)
		return rc == ERROR_NOT_FOUND ? 0 : rc;
	bool first;
	uint32_t *dropped = digest_map_add(&tally->dropped, &place->digest, &first);
	if (!dropped)
		return error_memory(err);
	if (*dropped != KIN_ESTRANGED)
		tally->growth_bytes += whole_bytes - MIN(whole_bytes, chunk.footprint);
	*dropped = KIN_ESTRANGED;
	return 0;
}

int tally_exposure(struct tally *tally, uint64_t run, const struct buffer *ids, struct error *err)
{
	struct buffer newest = { 0 };
	int count = HISTORY_INDEPENDENT + (int)BUFFER_COUNT(ids, uint64_t);
	int rc = index_newest_ids(tally->service->index, run, count, &newest, err);
	bool exposed = false;
	int64_t survivors[HISTORY_INDEPENDENT];
	const uint64_t *doomed = BUFFER_ITEMS(ids, uint64_t);
	size_t found = 0, left = BUFFER_COUNT(ids, uint64_t);
	for (size_t i = BUFFER_COUNT(&newest, int64_t); found < HISTORY_INDEPENDENT && i-- > 0;) {
		int64_t id = BUFFER_ITEMS(&newest, int64_t)[i];
		if (left > 0 && doomed[left - 1] == (uint64_t)id) {
			exposed = true;
			left--;
		} else {
			survivors[found++] = id;
		}
	}
	for (size_t i = 0; rc == 0 && exposed && i < found; i++)
		rc = checkpoint_each_chunk(tally->service, run, survivors[i], expose_chunk, tally,
					   NULL, err);
	buffer_free(&newest);
	return rc;
}

int tally_deletion_alone(struct tally *tally, uint64_t run, int64_t id, struct error *err)
{
	struct buffer ids = { 0 };
	buffer_u64(&ids, (uint64_t)id);
	int rc = ids.failed ? error_memory(err) : tally_exposure(tally, run, &ids, err);
	buffer_free(&ids);
	return rc < 0 ? rc : tally_checkpoint(tally, run, id, err);
}

struct blob_usage {
	struct tally tally;
	struct buffer digests;
};

static int add_to_blob(const struct chunk_place *chunk, void *context, struct error *err)
{
	struct blob_usage *usage = context;
	buffer_put(&usage->digests, &chunk->digest, DIGEST_BYTES);
	return usage->digests.failed ? error_memory(err) : tally_chunk(chunk, &usage->tally, err);
}

int usage_of_blobs(struct service *service, uid_t uid, struct manifest *manifest,
		   struct buffer *out, struct error *err)
{
	struct layout layout = { 0 };
	struct blob_usage usage = {
		.tally = { .service = service, .uid = uid, .view = TALLY_AS_STORED }
	};
	int rc = manifest_read_layout(manifest, false, &layout, NULL, err);
	for (uint32_t i = 0; rc == 0 && i < layout.blob_count; i++) {
		const struct blob *blob = &layout.blobs[i];
		usage.tally.held_bytes = usage.tally.freed_bytes = usage.digests.size = 0;
		rc = manifest_each_in_range(manifest, blob->stream_offset,
					    blob->stream_offset + blob->size_bytes, add_to_blob,
					    &usage, err);

		struct digest digest = digest_of(buffer_text(&usage.digests), usage.digests.size);
		buffer_put(out, &digest, DIGEST_BYTES);
		buffer_u64(out, usage.tally.held_bytes);
		buffer_u64(out, usage.tally.freed_bytes);
	}
	buffer_free(&usage.digests);
	tally_free(&usage.tally);
	layout_free(&layout);
	return rc == 0 && out->failed ? error_memory(err) : rc;
}
