/* Carries out a compaction plan, a pack at a time: fills a new pack, makes it durable, points the
 * index at its records ("adopts" them), and frees the old packs. A crash leaves at worst two
 * records of a chunk. Compaction gives chunks a base only here, so this file enforces
 * CHAIN_WEIGHT_MAX. */
#include "daemon/core/health.h"
#include "daemon/core/space.h"
#include "daemon/io_priority.h"
#include "daemon/log.h"
#include "daemon/upkeep/compact_work.h"

#include <stdlib.h>
#include <string.h>

#define ROUND_ATTEMPTS 24
#define BODY_BYTES CODEC_BOUND(CHUNK_BYTES_MAX)

struct recoder {
	struct compaction *compaction;
	struct service *service;
	struct plan *plan;
	uid_t uid;
	bool found_damage;

	/* Of the pack being filled. */
	struct pack_writer *writer;
	struct buffer origins;		/* struct indexed_chunk, one for each record */
	struct digest_map getting_base; /* whole chunks that this pack gives a base */
	struct digest_map used_as_base; /* every chunk in the chains of those bases */

	size_t count;
	struct attempt attempts[ROUND_ATTEMPTS];
};

static bool is_sound(const struct chain *chain)
{
	for (size_t i = 0; i < chain->count; i++)
		if (chain->links[i].damaged)
			return false;
	return true;
}

/* Finds a chunk's chain. Returns 1 if it is complete and not known to be damaged, else 0. */
static int locate(struct recoder *self, const struct digest *digest, struct chain *chain,
		  struct error *err)
{
	int rc = chunk_locate(self->service, self->uid, digest, chain, err);
	return rc == ERROR_DAMAGED || rc == ERROR_NOT_FOUND ? 0 : rc < 0 ? rc : is_sound(chain);
}

static bool has_link_in(const struct chain *chain, const struct digest_map *map)
{
	for (size_t i = 0; i < chain->count; i++)
		if (digest_map_find(map, &chain->links[i].digest))
			return true;
	return false;
}

/* Returns 1 if the chunk whose chain is `own` may take the chunk whose chain is `base` as its base.
 * A chunk that already has a base may only get a chain that is no heavier, which can make no loop
 * whatever else moves. A whole chunk also lengthens every chain that ends at it. */
static int may_link(struct recoder *self, const struct chain *own, const struct chain *base,
		    bool rounded, struct error *err)
{
	unsigned weight = chain_weight(base) + link_weight(rounded), above;
	if (own->count > 1)
		return weight <= chain_weight(own);
	for (size_t i = 0; i < base->count; i++)
		if (memcmp(&base->links[i].digest, &own->links[0].digest, DIGEST_BYTES) == 0)
			return 0;
	int rc = chunk_load(self->service, self->uid, &own->links[0].digest, &above, err);
	return rc < 0 ? rc : weight + above <= CHAIN_WEIGHT_MAX;
}

static bool is_same_record(const struct indexed_chunk *a, const struct indexed_chunk *b)
{
	return a->pack == b->pack && a->offset == b->offset;
}

/* Notes that a whole chunk is about to get a base, and returns 1. may_link judges each link as if
 * it were the only one, so within a pack no chunk may both get a base and serve as one. Such a
 * chunk gives 0 and waits for a later pass. */
static int reserve_link(struct recoder *self, const struct attempt *attempt, struct error *err)
{
	const struct digest *digest = &attempt->recode.chunk.digest;
	if (digest_map_find(&self->used_as_base, digest) ||
	    has_link_in(&attempt->base, &self->getting_base)) {
		self->plan->unfinished = true;
		return 0;
	}
	bool added, noted = digest_map_add(&self->getting_base, digest, &added);
	for (size_t i = 0; noted && i < attempt->base.count; i++)
		noted = digest_map_add(&self->used_as_base, &attempt->base.links[i].digest, &added);
	return noted ? 1 : error_memory(err);
}

/* Checks a planned recode against the index as it is now. Returns 1 if a worker should try it. */
static int prepare(struct recoder *self, struct attempt *attempt, struct error *err)
{
	struct recode *recode = &attempt->recode;
	int rc = locate(self, &recode->chunk.digest, &attempt->own, err);
	if (rc <= 0 || attempt->own.links[0].has_base != recode->chunk.has_base)
		return rc < 0 ? rc : 0;
	recode->chunk = attempt->own.links[0];

	if (recode->form != RECODE_WHOLE &&
	    (rc = locate(self, &recode->base, &attempt->base, err)) == 1)
		rc = may_link(self, &attempt->own, &attempt->base, recode->form == RECODE_ROUNDED,
			      err);
	if (!recode->chunk.has_base)
		return rc == 1 ? reserve_link(self, attempt, err) : rc;
	if (rc == 0)
		recode->form = RECODE_WHOLE;
	return rc < 0 ? rc : 1;
}

static void run_attempt(void *context, size_t index, struct worker *worker)
{
	struct recoder *self = context;
	struct error ignored;
	if (compaction_check_wanted(self->compaction, &ignored) == 0)
		attempt_encode(&self->attempts[index], worker);
	else
		self->attempts[index].outcome = ATTEMPT_SKIPPED;
}

/* Reads a chunk that a worker could not, which marks any damage. If this read succeeds, GC had only
 * moved the record. */
static int recheck_unreadable(struct recoder *self, const struct recode *recode, struct error *err)
{
	struct worker *worker = &self->compaction->worker;
	int rc = chunk_read(self->service, worker, self->uid, &recode->chunk.digest, false,
			    worker->plain, 0, err);
	if (rc == 0 && recode->form != RECODE_WHOLE)
		rc = chunk_read(self->service, worker, self->uid, &recode->base, false,
				worker->plain, 0, err);
	pack_reader_rest(&worker->packs);
	self->found_damage |= rc == ERROR_DAMAGED;
	self->plan->unfinished = true;
	return rc == ERROR_DAMAGED || rc == ERROR_NOT_FOUND ? 0 : rc;
}

static int append(struct recoder *self, const struct attempt *attempt, struct error *err)
{
	const struct record *record = &attempt->record;

	/* A chunk keeps its digest, and one that is whole is stored again only to get a base. */
	ASSERT(memcmp(&record->digest, &attempt->recode.chunk.digest, DIGEST_BYTES) == 0);
	ASSERT(attempt->recode.chunk.has_base || codec_needs_base(record->codec));
	ASSERT(record->body_bytes <= BODY_BYTES);
	int rc = 0;
	if (!self->writer &&
	    (rc = pack_writer_new(&self->service->store, self->uid, &self->writer, err)) < 0)
		return rc;
	if (!self->writer->block)
		pack_lend(self->writer, self->compaction->worker.block);
	buffer_put(&self->origins, &attempt->recode.chunk, sizeof(attempt->recode.chunk));
	memcpy(pack_next_body(self->writer, codec_needs_base(record->codec)), attempt->body,
	       record->body_bytes);
	return self->origins.failed ? error_memory(err) : pack_add(self->writer, *record, err);
}

static int conclude(struct recoder *self, const struct attempt *attempt, struct error *err)
{
	const struct recode *recode = &attempt->recode;
	if (attempt->outcome == ATTEMPT_ENCODED)
		return append(self, attempt, err);
	if (attempt->outcome == ATTEMPT_UNREADABLE)
		return recheck_unreadable(self, recode, err);
	if (attempt->outcome == ATTEMPT_SKIPPED)
		return 0;
	self->compaction->result->unchanged++;
	return recode->tried ? index_chunk_set_tried(self->service->index, self->uid,
						     &recode->chunk.digest, recode->tried, err)
			     : 0;
}

/* Whether the store's limits leave room for this round, beside what the pack has already. */
static int has_room(struct recoder *self, struct error *err)
{
	uint64_t need = 0;
	for (size_t i = 0; i < self->count; i++)
		if (self->attempts[i].outcome == ATTEMPT_ENCODED)
			need += record_footprint(&self->attempts[i].record);
	if (need == 0 || self->plan->frees_space)
		return 1;
	if (self->writer)
		need += self->writer->written_bytes + self->writer->pending_bytes;
	service_lock(self->service);
	int rc = space_check(self->service, self->uid, need, err);
	service_unlock(self->service);
	return rc == 0 ? 1 : rc == ERROR_FULL && self->writer ? 0 : rc;
}

/* Encodes the next few recodes in parallel, appends them to the pack, and returns 1. Returns 0,
 * leaving `*next` alone, if space is short and the pack must be adopted first. */
static int run_round(struct recoder *self, size_t *next, struct error *err)
{
	const struct recode *recodes = BUFFER_ITEMS(&self->plan->recodes, struct recode);
	size_t end = *next;
	int rc = 0;
	for (self->count = 0; rc >= 0 && self->count < ROUND_ATTEMPTS &&
			      end < BUFFER_COUNT(&self->plan->recodes, struct recode);
	     end++) {
		if (end > 0 && is_same_record(&recodes[end].chunk, &recodes[end - 1].chunk))
			continue;
		self->attempts[self->count].recode = recodes[end];
		rc = prepare(self, &self->attempts[self->count], err);
		self->count += rc == 1;
	}
	if (rc < 0)
		return rc;
	compaction_for(self->compaction, self->count, run_attempt, self);
	if ((rc = has_room(self, err)) <= 0)
		return rc;

	*next = end;
	for (size_t i = 0; rc >= 0 && i < self->count; i++)
		rc = conclude(self, &self->attempts[i], err);
	return rc < 0 ? rc : 1;
}

/* The last check before the index switches to a new record, under the service's lock: saves and
 * deletions may have changed the chains since the record was encoded. Returns 1 to adopt it. */
static int is_as_planned(void *context, const struct record *record, struct error *err)
{
	struct recoder *self = context;
	struct chain own, base;
	int rc = 1;
	if (codec_needs_base(record->codec) &&
	    (rc = locate(self, &record->digest, &own, err)) == 1 &&
	    (rc = locate(self, &record->base, &base, err)) == 1 &&
	    (rc = may_link(self, &own, &base, record->codec == CODEC_ROUNDED, err)) == 1 &&
	    own.count == 1)
		rc = has_link_in(&base, &self->getting_base)
			     ? 0
			     : guard_is_still_old(self->compaction, self->plan->run, self->plan->id,
						  own.links, err);
	if (rc != 1)
		return rc;

	/* A chunk that was its own base could never be decoded. */
	ASSERT(!codec_needs_base(record->codec) ||
	       memcmp(&record->base, &record->digest, DIGEST_BYTES) != 0);
	struct compact_result *result = self->compaction->result;
	self->plan->adopted++;
	result->deltas += record->codec == CODEC_DELTA;
	result->roundings += record->codec == CODEC_ROUNDED;
	result->wholes += !codec_needs_base(record->codec);
	return 1;
}

static int adopt_pack(struct recoder *self, struct error *err)
{
	struct service *service = self->service;
	struct gc_veto veto = { is_as_planned, self };
	size_t expected = self->plan->adopted + BUFFER_COUNT(&self->origins, struct indexed_chunk);
	uint64_t file_bytes = 0;
	int rc = pack_take_back(self->writer, err);
	io_priority_lock(&service->collecting);
	if (rc == 0 && (rc = store_check_writable(&service->store, err)) == 0) {
		if ((rc = pack_publish(&self->writer, 1, err)) < 0)
			service->stale = true;
		else
			rc = gc_adopt_moved(service, &self->writer->contents, &self->origins, &veto,
					    &file_bytes, err);
	}
	pthread_mutex_unlock(&service->collecting);
	self->compaction->result->written_bytes += file_bytes;
	ASSERT(self->plan->adopted <= expected);
	self->plan->unfinished |= self->plan->adopted != expected;
	return rc;
}

/* Reclaims the packs that the recoded chunks came from. The pack that holds `later`, the next
 * recode, is left until more of it is dead. */
static int free_old_packs(struct recoder *self, const struct recode *later, struct error *err)
{
	struct compaction *compaction = self->compaction;
	const struct indexed_chunk *origins = BUFFER_ITEMS(&self->origins, struct indexed_chunk);
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&self->origins, struct indexed_chunk); i++)
		if ((i == 0 || origins[i].pack != origins[i - 1].pack) &&
		    !(later && later->chunk.pack == origins[i].pack) &&
		    (rc = compaction_check_wanted(compaction, err)) == 0)
			rc = gc_reclaim_pack(self->service, compaction->caller, origins[i].pack,
					     &compaction->result->collected, err);
	return rc;
}

/* Fills and adopts one pack. If compaction has to yield, what is already encoded is still
 * adopted. */
static int fill_pack(struct recoder *self, size_t *next, struct error *err)
{
	ASSERT(!self->writer && self->origins.size == 0);
	const struct recode *recodes = BUFFER_ITEMS(&self->plan->recodes, struct recode);
	size_t count = BUFFER_COUNT(&self->plan->recodes, struct recode);
	uint64_t pack_bytes = space_pack_bytes(self->service);
	int rc = 1;
	while (rc == 1 && *next < count && compaction_check_wanted(self->compaction, err) == 0 &&
	       !(self->writer && pack_is_full(self->writer, pack_bytes)))
		rc = run_round(self, next, err);

	if (rc >= 0 && self->writer &&
	    (rc = caller_check_present(self->compaction->caller, err)) == 0 &&
	    (rc = adopt_pack(self, err)) == 0)
		rc = free_old_packs(self, *next < count ? &recodes[*next] : NULL, err);
	pack_writer_free(self->writer);
	self->writer = NULL;
	self->origins.size = 0;
	digest_map_free(&self->getting_base);
	digest_map_free(&self->used_as_base);
	return rc < 0 ? rc : compaction_check_wanted(self->compaction, err);
}

static int compare_places(const void *left, const void *right)
{
	const struct indexed_chunk *a = &((const struct recode *)left)->chunk;
	const struct indexed_chunk *b = &((const struct recode *)right)->chunk;
	if (a->pack != b->pack)
		return a->pack < b->pack ? -1 : 1;
	return (a->offset > b->offset) - (a->offset < b->offset);
}

int plan_carry_out(struct compaction *compaction, struct plan *plan, struct error *err)
{
	struct service *service = compaction->service;
	size_t count = BUFFER_COUNT(&plan->recodes, struct recode);
	if (count == 0 || plan->recodes.failed)
		return plan->recodes.failed ? error_memory(err) : 0;
	qsort(plan->recodes.data, count, sizeof(struct recode), compare_places);

	struct recoder *self = calloc(1, sizeof(*self));
	uint8_t *bodies = malloc(ROUND_ATTEMPTS * BODY_BYTES);
	int rc = 0;
	if (!self || !bodies) {
		rc = error_memory(err);
		goto out;
	}
	self->compaction = compaction;
	self->service = service;
	self->plan = plan;
	self->uid = compaction->uid;
	for (size_t i = 0; i < ROUND_ATTEMPTS; i++)
		self->attempts[i].body = bodies + i * BODY_BYTES;

	if (!compaction->worker.codec)
		rc = worker_open(&compaction->worker, &service->store, err);
	for (size_t next = 0; rc == 0 && next < count;)
		rc = fill_pack(self, &next, err);

	struct error later;
	if (self->found_damage && health_review(service, self->uid, HEALTH_ALL, &later) < 0 &&
	    rc == 0) {
		*err = later;
		rc = error_code(err);
	}
	buffer_free(&self->origins);
out:
	plan->recodes.size = 0;
	free(bodies);
	free(self);
	return rc;
}
