/* Plans a base for each chunk of one checkpoint. A delta's base is the same elements of the same
 * tensor in a later checkpoint. A rounding's base is the float32 tensor, in the same checkpoint,
 * that a 16-bit tensor was rounded from: its master. */
#include "daemon/upkeep/compact_work.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A smaller record could not pay for naming a base. */
#define FOOTPRINT_BYTES_MIN 384

#define PROBE_BATCH 64

struct part {
	struct manifest *manifest;
	struct layout layout;
	const struct blob **blobs; /* those of a known dtype */
	size_t count;
};

struct matcher {
	struct compaction *compaction;
	struct plan *plan;
	bool eager;
	struct part own, next;
};

static int part_open(struct service *service, uint64_t number, struct part *part, struct error *err)
{
	struct layout *layout = &part->layout;
	int rc;
	if ((rc = manifest_open(&service->store, number, &part->manifest, err)) < 0 ||
	    (rc = manifest_read_layout(part->manifest, false, layout, NULL, err)) < 0)
		return rc;
	part->blobs = arena_array(&layout->arena, layout->blob_count + 1, sizeof(struct blob *));
	if (!part->blobs)
		return error_memory(err);
	for (uint32_t i = 0; i < layout->blob_count; i++)
		if (blob_dtype(&layout->blobs[i]) && layout->blobs[i].size_bytes > 0)
			part->blobs[part->count++] = &layout->blobs[i];
	return 0;
}

static void part_close(struct part *part)
{
	manifest_close(part->manifest);
	layout_free(&part->layout);
	*part = (struct part){ 0 };
}

static uint64_t elements_of(const struct blob *blob)
{
	return blob->size_bytes / blob->element_size;
}

static int digest_at(const struct part *part, const struct blob *blob, uint64_t element,
		     struct digest *digest, struct error *err)
{
	struct chunk_place place;
	int rc = manifest_chunk_holding(
		part->manifest, blob->stream_offset + element * blob->element_size, &place, err);
	if (rc == 0)
		*digest = place.digest;
	return rc;
}

/* Looks a chunk up. Returns 1 if it is stored whole and may be given a base, else 0. */
static int is_candidate(struct matcher *self, const struct digest *digest,
			struct indexed_chunk *chunk, struct error *err)
{
	struct compaction *compaction = self->compaction;
	*chunk = (struct indexed_chunk){ 0 };
	int rc = compaction_check_wanted(compaction, err);
	if (rc == 0)
		rc = index_chunk_get(compaction->service->index, compaction->uid, digest, chunk,
				     err);
	if (rc < 0 || chunk->has_base || chunk->damaged || chunk->footprint < FOOTPRINT_BYTES_MIN)
		return rc;
	rc = guard_keeps_whole(compaction, chunk, err);
	return rc < 0 ? rc : !rc;
}

/* Picks the base for a delta. `recode->base` arrives as the matching chunk of the next checkpoint,
 * and leaves as the first chunk in its chain that is not a delta. Returns 1 to link now, or 0.
 *
 * A chunk waits until the chains that end at the base are as long as those that end at the chunk.
 * This keeps every chain short: of 16 checkpoints, the 1st is a delta on the 2nd, the 2nd on the
 * 4th, the 4th on the 8th, and the 8th on the 16th. */
static int choose_base(struct matcher *self, struct recode *recode, struct error *err)
{
	struct service *service = self->compaction->service;
	uid_t uid = self->compaction->uid;
	memcpy(&recode->tried, &recode->base, sizeof(recode->tried));
	recode->tried |= 1;
	if (recode->tried == recode->chunk.tried)
		return 0;

	struct chain chain;
	unsigned own_load, base_load;
	int rc = chunk_load(service, uid, &recode->chunk.digest, &own_load, err);
	if (rc < 0 || own_load + link_weight(false) > CHAIN_WEIGHT_MAX)
		return rc;
	if ((rc = chunk_locate(service, uid, &recode->base, &chain, err)) < 0)
		return rc == ERROR_DAMAGED ? 0 : rc;
	const struct indexed_chunk *base = chain.links;
	while (base->has_base && !footprint_is_rounding(base->footprint))
		base++;
	recode->base = base->digest;

	if (self->eager || own_load < link_weight(false))
		return 1;
	if ((rc = chunk_load(service, uid, &base->digest, &base_load, err)) < 0)
		return rc;
	bool ready = own_load / link_weight(false) <= base_load / link_weight(false);
	self->plan->unfinished |= !ready;
	return ready;
}

/* Plans to base each chunk of `blob` on the chunk with the same elements of `other`, a blob of
 * `part`. */
static int pair_chunks(struct matcher *self, const struct blob *blob, const struct part *part,
		       const struct blob *other, struct error *err)
{
	struct recode recode = { .form = part == &self->own ? RECODE_ROUNDED : RECODE_DELTA,
				 .dtype = blob_dtype(blob) };
	int rc = 0;
	for (uint64_t at = 0; rc >= 0 && at < elements_of(blob); at += CHUNK_ELEMENTS) {
		struct digest digest;
		if ((rc = digest_at(&self->own, blob, at, &digest, err)) < 0 ||
		    (rc = digest_at(part, other, at, &recode.base, err)) < 0 ||
		    memcmp(&digest, &recode.base, DIGEST_BYTES) == 0)
			continue;
		rc = is_candidate(self, &digest, &recode.chunk, err);
		if (rc == 1 && recode.form == RECODE_DELTA)
			rc = choose_base(self, &recode, err);
		if (rc == 1)
			buffer_put(&self->plan->recodes, &recode, sizeof(recode));
	}
	return MIN(rc, 0);
}

static int match_tensors(struct matcher *self, struct error *err)
{
	const struct blob **twins;
	int rc = layout_match_blobs(&self->own.layout, &self->next.layout, &twins, err);
	for (uint32_t i = 0; rc == 0 && i < self->own.layout.blob_count; i++)
		if (twins[i])
			rc = pair_chunks(self, &self->own.layout.blobs[i], &self->next, twins[i],
					 err);
	return rc;
}

/* Roundings. Keys do not say which float32 tensor is the master of which 16-bit copy. So the first
 * chunk of each float32 tensor is rounded, and the result's hash is looked for among the first
 * chunks of the 16-bit tensors. */

struct probe {
	const struct blob *master;
	struct chain chain;
	bool rounded;
	struct digest digest;
};

struct search {
	struct compaction *compaction;
	const struct dtype *dtype;
	struct digest_map copies;  /* first chunk's digest -> index in own.blobs */
	struct digest_map lengths; /* of the copies, as length_key gives them */
	size_t count;
	struct probe probes[PROBE_BATCH];
};

static struct digest length_key(const struct blob *blob)
{
	uint64_t elements = elements_of(blob);
	return digest_of(&elements, sizeof(elements));
}

static int list_copies(struct matcher *self, struct search *search, struct error *err)
{
	int rc = 0;
	for (size_t i = 0; rc >= 0 && i < self->own.count; i++) {
		const struct blob *blob = self->own.blobs[i];
		struct digest first, length;
		struct indexed_chunk chunk;
		if (strcmp(blob->dtype, search->dtype->name) != 0 ||
		    (rc = digest_at(&self->own, blob, 0, &first, err)) < 0 ||
		    (elements_of(blob) <= CHUNK_ELEMENTS &&
		     (rc = is_candidate(self, &first, &chunk, err)) <= 0))
			continue;
		bool added;
		length = length_key(blob);
		uint32_t *index = digest_map_add(&search->copies, &first, &added);
		if (!index || !digest_map_add(&search->lengths, &length, &added))
			return error_memory(err);
		*index = (uint32_t)i;
	}
	return MIN(rc, 0);
}

static void run_probe(void *context, size_t index, struct worker *worker)
{
	struct search *search = context;
	struct probe *probe = &search->probes[index];
	size_t size = MIN(elements_of(probe->master), CHUNK_ELEMENTS) * sizeof(float);
	struct error ignored;
	probe->rounded =
		compaction_check_wanted(search->compaction, &ignored) == 0 &&
		chunk_decode(worker, &probe->chain, false, worker->plain, size, &ignored) == 0;
	if (!probe->rounded)
		return;
	codec_encode_rounded(search->dtype, worker->plain, size, worker->spare[0], worker->block);
	probe->digest = digest_of(worker->spare[0], size / 2);
}

static int run_probes(struct matcher *self, struct search *search, struct error *err)
{
	compaction_for(self->compaction, search->count, run_probe, search);
	int rc = compaction_check_wanted(self->compaction, err);
	for (size_t i = 0; rc == 0 && i < search->count; i++) {
		const struct probe *probe = &search->probes[i];
		const uint32_t *index =
			probe->rounded ? digest_map_find(&search->copies, &probe->digest) : NULL;
		self->plan->unfinished |= !probe->rounded;
		if (index && elements_of(self->own.blobs[*index]) == elements_of(probe->master))
			rc = pair_chunks(self, self->own.blobs[*index], &self->own, probe->master,
					 err);
	}
	search->count = 0;
	return rc;
}

static int add_probe(struct matcher *self, struct search *search, const struct blob *blob,
		     struct error *err)
{
	struct compaction *compaction = self->compaction;
	struct probe *probe = &search->probes[search->count];
	struct digest first, length = length_key(blob);
	if (!digest_map_find(&search->lengths, &length))
		return 0;
	int rc = digest_at(&self->own, blob, 0, &first, err);
	if (rc == 0)
		rc = chunk_locate(compaction->service, compaction->uid, &first, &probe->chain, err);
	if (rc < 0)
		return rc == ERROR_DAMAGED ? 0 : rc;
	probe->master = blob;
	return ++search->count == PROBE_BATCH ? run_probes(self, search, err) : 0;
}

static int match_masters(struct matcher *self, const char *dtype, struct error *err)
{
	struct search *search = calloc(1, sizeof(*search));
	if (!search)
		return error_memory(err);
	search->compaction = self->compaction;
	search->dtype = dtype_find(dtype);
	int rc = list_copies(self, search, err);
	for (size_t i = 0; rc == 0 && search->copies.count > 0 && i < self->own.count; i++)
		if (strcmp(self->own.blobs[i]->dtype, "float32") == 0)
			rc = add_probe(self, search, self->own.blobs[i], err);
	if (rc == 0 && search->count > 0)
		rc = run_probes(self, search, err);
	digest_map_free(&search->copies);
	digest_map_free(&search->lengths);
	free(search);
	return rc;
}

/* Without `next`, looks for roundings. */
static int match_part(struct matcher *self, const struct commit_part *own,
		      const struct commit_part *next, struct error *err)
{
	struct service *service = self->compaction->service;
	int rc = part_open(service, own->manifest, &self->own, err);
	if (rc == 0 && next && (rc = part_open(service, next->manifest, &self->next, err)) == 0)
		rc = match_tensors(self, err);
	if (rc == 0 && !next && (rc = match_masters(self, "bfloat16", err)) == 0)
		rc = match_masters(self, "float16", err);
	part_close(&self->own);
	part_close(&self->next);
	return rc;
}

static int match_checkpoint(struct matcher *self, int64_t next_id, struct error *err)
{
	struct index *index = self->compaction->service->index;
	struct commit own = { 0 }, next = { 0 };
	int rc = index_checkpoint_get(index, self->plan->run, self->plan->id, &own, err);
	if (rc == 0 && next_id)
		rc = index_checkpoint_get(index, self->plan->run, next_id, &next, err);
	for (size_t i = 0; rc == 0 && i < commit_part_count(&own); i++) {
		const struct commit_part *part = commit_part_at(&own, i);
		const struct commit_part *later = commit_find_part(&next, part->rank);
		if (later || !next_id)
			rc = match_part(self, part, later, err);
	}
	commit_free(&own);
	commit_free(&next);

	/* A checkpoint that was deleted or thinned meanwhile, or cannot be read, is tried later. */
	bool lost = rc == ERROR_NOT_FOUND || rc == -ENOENT || store_is_unreadable(rc);
	self->plan->unfinished |= lost;
	return lost ? 0 : rc;
}

int plan_roundings(struct compaction *self, struct plan *plan, struct error *err)
{
	return match_checkpoint(&(struct matcher){ .compaction = self, .plan = plan }, 0, err);
}

int plan_deltas(struct compaction *self, struct plan *plan, int64_t next_id, bool eager,
		struct error *err)
{
	struct matcher matcher = { .compaction = self, .plan = plan, .eager = eager };
	return match_checkpoint(&matcher, next_id, err);
}
