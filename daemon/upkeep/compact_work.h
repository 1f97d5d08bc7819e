/* Private to compaction's files. One thread coordinates: it plans with no lock held, has workers
 * encode, and checks the plan again under the locks as the index adopts the result. */
#pragma once

#include "daemon/core/chain.h"
#include "daemon/core/digest_map.h"
#include "daemon/upkeep/compact.h"

/* Background work has made way for something else. */
#define ERROR_YIELDED (-EINTR)

struct compaction {
	struct service *service;
	const struct caller *caller;
	bool background;
	int64_t transfer_ms; /* service->transfer_ms when compaction began */
	struct compact_result *result;
	uid_t uid; /* whose chunks are being worked on */

	const struct buffer *relaxed; /* u64 runs whose newest checkpoints may be deltas, or NULL */
	struct digest_map guarded;    /* the chunks of the other runs' newest checkpoints */
	bool has_guarded;
	uint64_t epoch; /* as guard_renew last read it */

	struct worker worker; /* for a second look at what failed */
	struct error failure; /* the first that compaction_pass_over put off */
};

/* ---- compact.c ---- */

/* Fails if the caller has gone, or with ERROR_YIELDED if background work should make way. Takes no
 * lock, so workers may call it. */
int compaction_check_wanted(const struct compaction *self, struct error *err);

/* Takes the result `rc` of work on one run. A failure that may concern only that run is put off
 * until the end and gives 0, so that the other runs are still compacted. */
int compaction_pass_over(struct compaction *self, uint64_t number, int rc, struct error *err);

/* Calls pool_for on the idle pool for background work, and else on the main pool. */
void compaction_for(struct compaction *self, size_t count,
		    void (*work)(void *context, size_t index, struct worker *worker),
		    void *context);

/* ---- compact_guard.c ---- */

/* Calls `visit` for each chunk of a run's newest checkpoints, and sets `ids` to them. */
int guard_each_chunk(struct service *service, uint64_t run, struct buffer *ids,
		     int (*visit)(const struct chunk_place *, void *, struct error *),
		     void *context, struct error *err);

/* Call this before each plan. It forgets the guarded chunks if the owner or the newest checkpoints
 * may have changed. */
void guard_renew(struct compaction *self, uid_t uid);

/* Returns 1 if a whole chunk must stay whole: a newest checkpoint shares it, or nothing uses it. */
int guard_keeps_whole(struct compaction *self, const struct indexed_chunk *chunk,
		      struct error *err);

/* Returns 1 if this chunk of checkpoint `id` cannot have joined a newest checkpoint or an open save
 * since guard_renew. Needs the service's lock. */
int guard_is_still_old(struct compaction *self, uint64_t run, int64_t id,
		       const struct indexed_chunk *chunk, struct error *err);

/* ---- compact_recode.c ---- */

/* A chunk to store anew. One that has a base becomes whole if it cannot be as planned. */
struct recode {
	struct indexed_chunk chunk;
	enum {
		RECODE_WHOLE,
		RECODE_DELTA,
		RECODE_ROUNDED
	} form;
	struct digest base;
	const struct dtype *dtype; /* only for a chunk that is whole now */
	uint32_t tried;		   /* names the base, so a futile pair is not tried again */
};

struct plan {
	struct buffer recodes;
	uint64_t run; /* with `id`, the checkpoint whose chunks they are, if they are whole now */
	int64_t id;
	bool frees_space; /* if so, it may exceed the store's limits for a moment */

	size_t adopted;
	bool unfinished; /* some chunk should be looked at again */
};

/* Carries a plan out, a pack at a time, and empties it. */
int plan_carry_out(struct compaction *self, struct plan *plan, struct error *err);

/* ---- compact_encode.c ---- */

/* A recode on its way through a worker. */
struct attempt {
	struct recode recode;
	struct chain own, base;
	uint8_t *body; /* CODEC_BOUND(CHUNK_BYTES_MAX) */

	struct record record;
	enum {
		ATTEMPT_ENCODED,
		ATTEMPT_FUTILE,
		ATTEMPT_UNREADABLE,
		ATTEMPT_SKIPPED
	} outcome;
};

/* Takes no lock. */
void attempt_encode(struct attempt *attempt, struct worker *worker);

/* ---- compact_match.c ---- */

/* Plans roundings for the checkpoint that `plan` names. */
int plan_roundings(struct compaction *self, struct plan *plan, struct error *err);

/* Plans deltas on the checkpoint `next_id`. Unless `eager`, a chunk may wait for a better base. */
int plan_deltas(struct compaction *self, struct plan *plan, int64_t next_id, bool eager,
		struct error *err);

/* ---- compact_series.c ---- */

int compact_run(struct compaction *self, uint64_t run, struct error *err);

/* ---- compact_release.c ---- */

/* Makes whole the deltas of checkpoints that a deletion has brought among their run's newest. */
int release_newest(struct compaction *self, struct error *err);

/* Moves chunks off the bases that no checkpoint uses, and frees those. */
int release_bases(struct compaction *self, struct error *err);
