/* Undoes deltas after a deletion. An old checkpoint that has become one of the newest is made
 * whole. A base that no checkpoint uses is freed: the dependant nearest to it, the heir, takes its
 * place, and the other dependants become deltas on the heir. The store so shrinks by about one
 * delta, and no chain grows. */
#include "daemon/core/space.h"
#include "daemon/upkeep/compact_work.h"

#include <sys/param.h>

/* Bases are freed in groups. Each ends in a GC that visits all remaining bases, so groups are
 * few. */
#define GROUPS_MAX 64

struct release {
	struct compaction *compaction;
	struct plan heirs, others;
	struct buffer family; /* struct kin */
};

static int add_recode(struct compaction *self, struct plan *plan, const struct digest *digest,
		      const struct digest *base, struct error *err)
{
	struct recode recode = { .form = base ? RECODE_DELTA : RECODE_WHOLE };
	if (base)
		recode.base = *base;
	int rc = index_chunk_get(self->service->index, self->uid, digest, &recode.chunk, err);
	if (rc == 0 && recode.chunk.has_base)
		buffer_put(&plan->recodes, &recode, sizeof(recode));
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

static int add_whole(const struct chunk_place *chunk, void *context, struct error *err)
{
	struct release *self = context;
	int rc = compaction_check_wanted(self->compaction, err);
	return rc < 0 ? rc : add_recode(self->compaction, &self->heirs, &chunk->digest, NULL, err);
}

static int make_newest_whole(struct compaction *compaction, struct run_news news, struct error *err)
{
	struct service *service = compaction->service;
	struct release self = { .compaction = compaction };
	struct buffer ids = { 0 };
	struct run run = { 0 };
	int rc = index_run_get(service->index, news.run, &run, err);
	if (rc == 0) {
		guard_renew(compaction, run.uid);
		rc = guard_each_chunk(service, news.run, &ids, add_whole, &self, err);
	}
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&ids, int64_t); i++) {
		struct staged_checkpoint staged = { BUFFER_ITEMS(&ids, int64_t)[i], 0, STAGE_NEW };
		rc = index_checkpoint_set_stage(service->index, news.run, &staged, err);
	}
	news.changes = 0;
	if (rc == 0 && (rc = plan_carry_out(compaction, &self.heirs, err)) == 0 &&
	    !self.heirs.unfinished)
		rc = index_run_news_handled(service->index, news, err);
	buffer_free(&self.heirs.recodes);
	buffer_free(&ids);
	run_free(&run);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

int release_newest(struct compaction *self, struct error *err)
{
	struct buffer runs = { 0 };
	int rc = index_runs_with_news(self->service->index, &runs, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&runs, struct run_news); i++) {
		struct run_news news = BUFFER_ITEMS(&runs, struct run_news)[i];
		if (news.exposures > 0)
			rc = compaction_pass_over(self, news.run,
						  make_newest_whole(self, news, err), err);
	}
	buffer_free(&runs);
	return rc;
}

/* Plans new records for the chunks that depend on one unused base. */
static int plan_family(struct release *self, const struct brief_chunk *unused, struct error *err)
{
	struct compaction *compaction = self->compaction;
	struct indexed_chunk base;
	int rc = index_chunk_get(compaction->service->index, unused->uid, &unused->digest, &base,
				 err);
	if (rc < 0 || base.references > 0)
		return rc == ERROR_NOT_FOUND ? 0 : rc;
	rc = chunk_kin(compaction->service, unused->uid, &unused->digest, NULL, &self->family, err);

	const struct kin *family = BUFFER_ITEMS(&self->family, struct kin);
	const struct kin *heir = kin_nearest(&self->family);
	bool is_delta = base.has_base && !footprint_is_rounding(base.footprint);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&self->family, struct kin); i++) {
		if (&family[i] == heir)
			rc = add_recode(compaction, &self->heirs, &heir->digest,
					is_delta ? &base.base : NULL, err);
		else
			rc = add_recode(compaction, &self->others, &family[i].digest,
					family[i].is_rounded ? NULL : &heir->digest, err);
	}
	return rc;
}

/* How many bytes of bases to free in one group. Near a limit on space, it is only one pack's
 * worth. */
static uint64_t group_bytes(struct service *service, uid_t uid, uint64_t total_bytes)
{
	struct error ignored;
	uint64_t least = space_pack_bytes(service), most = MAX(4 * least, total_bytes / GROUPS_MAX);
	service_lock(service);
	int rc = space_check(service, uid, 2 * most, &ignored);
	service_unlock(service);
	return rc == 0 ? most : least;
}

static int release_group(struct release *self, const struct buffer *bases, size_t *next,
			 uint64_t total_bytes, struct error *err)
{
	struct compaction *compaction = self->compaction;
	struct service *service = compaction->service;
	const struct brief_chunk *list = BUFFER_ITEMS(bases, struct brief_chunk);
	guard_renew(compaction, list[*next].uid);
	uint64_t bytes = 0, most = group_bytes(service, compaction->uid, total_bytes);
	int rc = 0;
	for (; rc == 0 && *next < BUFFER_COUNT(bases, struct brief_chunk) && bytes < most &&
	       list[*next].uid == compaction->uid;
	     bytes += list[(*next)++].footprint)
		if ((rc = compaction_check_wanted(compaction, err)) == 0)
			rc = plan_family(self, &list[*next], err);

	if (rc < 0 || self->heirs.recodes.size + self->others.recodes.size == 0)
		return rc;
	if ((rc = plan_carry_out(compaction, &self->heirs, err)) == 0 &&
	    (rc = plan_carry_out(compaction, &self->others, err)) == 0)
		rc = gc_run(service, compaction->caller, GC_ROUTINE, &compaction->result->collected,
			    err);
	return rc;
}

int release_bases(struct compaction *compaction, struct error *err)
{
	struct release self = { compaction, .heirs.frees_space = true, .others.frees_space = true };
	struct buffer bases = { 0 };
	int rc = index_unused_bases(compaction->service->index, &bases, err);
	size_t count = BUFFER_COUNT(&bases, struct brief_chunk);
	uint64_t total_bytes = 0;
	for (size_t i = 0; i < count; i++)
		total_bytes += BUFFER_ITEMS(&bases, struct brief_chunk)[i].footprint;
	for (size_t next = 0; rc == 0 && next < count;)
		rc = release_group(&self, &bases, &next, total_bytes, err);
	buffer_free(&self.heirs.recodes);
	buffer_free(&self.others.recodes);
	buffer_free(&self.family);
	buffer_free(&bases);
	return rc;
}
