/* The save of one part, from admission until it is durable. The connection feeds its window
 * (save.c), workers turn the stream into packs (save_chunks.c), and a job commits
 * (save_commit.c). Until the commit file is in place, a crash leaves only garbage. */
#pragma once

#include "daemon/codec/nan.h"
#include "daemon/core/digest_map.h"
#include "daemon/core/window.h"

/* Two record headers, an entry in the manifest and a row of the index. */
#define SAVE_CHUNK_OVERHEAD_BYTES 256

enum save_phase {
	SAVE_RECEIVING,
	SAVE_WRITING, /* acknowledged: it no longer needs its connection */
	SAVE_COMMITTING,
	SAVE_ENDED,
};

/* What a copy of a checkpoint says of its own health. */
enum copy_verdict {
	VERDICT_NONE,
	VERDICT_SOUND,
	VERDICT_DIVERGED,
};

struct save {
	struct task task; /* first, so that a turn can find its save */
	struct blocking_job job;
	struct service *service;
	atomic_uint references;
	LIST_ENTRY(save) link; /* on the service's list from admission until it has ended */

	/* Fixed at admission. */
	char run[RUN_NAME_BYTES_MAX + 1];
	struct commit commit; /* without parts, and without its run's number */
	uint32_t rank;
	bool is_guest; /* its client is no trainer, and will not resume from it */
	int64_t after_id;
	json_t *policy;		 /* to become the run's, or NULL */
	const json_t *continues; /* the request's, or NULL; valid only during admission */
	enum copy_verdict verdict;
	struct buffer encoded_layout;
	struct layout layout;
	struct window *window;
	uint64_t pack_bytes;
	int64_t began_ms;

	/* For space_check: of reserved_bytes, how much is written or no longer needed; and what is
	 * written that the index does not count yet. */
	uint64_t reserved_bytes;
	atomic_uint_fast64_t settled_bytes, unindexed_bytes;

	const struct caller
		*caller; /* NULL once its connection is gone; under the service's lock */

	pthread_mutex_t lock; /* guards the rest */
	pthread_cond_t progress;
	enum save_phase phase;
	int rc; /* the first failure */
	struct error err;

	uint64_t filled, taken; /* of the stream: in the window; given to workers */
	uint32_t blob;		/* that holds byte `taken` */
	struct stretches in_window;
	struct buffer chunks;	     /* struct manifest_chunk */
	struct buffer checksums;     /* uint64_t, one for each chunk */
	struct digest_map pinned;    /* every chunk seen so far; GC leaves them alone */
	struct nonfinite *nonfinite; /* by blob */
	uint64_t *nan_counts;	     /* by blob, of those that mean divergence; set at the commit */
	struct buffer idle_writers;  /* struct pack_writer * */
	uint64_t new_bytes;
	atomic_uint_fast64_t shared_bytes; /* of the stream, that were already stored */
	atomic_bool found_damage;

	json_t *health_facts; /* what the commit keeps for judging its children */
	json_t *result;
};

struct save_request {
	json_t *checkpoint;    /* as the protocol describes it */
	const char *writer;    /* NULL for a guest */
	struct buffer *layout; /* taken */
	uint64_t most_window_bytes;
	bool whole;
};

/* Admits a save. If this very part is already stored, the save has ended when this returns. */
int save_begin(struct service *service, const struct caller *caller, struct save_request request,
	       struct window **window, struct save **save, struct error *err);

struct save_data {
	uint64_t filled, need;
	bool last;
	const struct buffer *body; /* for a window that is not shared */
};

int save_feed(struct save *save, struct save_data data, uint64_t *released, struct error *err);

/* Waits until a save that has all its data is durable or has failed. `*result` becomes
 * {checkpoint, new_bytes}, with an error under "prune" if the run's policy could not be applied
 * afterwards. `result` may be NULL. */
int save_wait(struct save *save, json_t **result, struct error *err);

enum save_phase save_phase(struct save *save);

/* The connection lets go. A save that was not acknowledged is abandoned. */
void save_close(struct save *save);

/* Waits until a run's acknowledged saves have ended. With `only_orphans`, it waits only for the
 * saves whose writer is gone. */
void saves_settle(struct service *service, uid_t uid, const char *run, bool only_orphans);

/* If the caller is a mirror's agent, waits a moment while a trainer is copying its state, so that
 * the trainer has the cores to itself. */
void saves_give_way(struct service *service, const struct caller *caller);

/* These need the service's lock. */
bool saves_pin_chunk(uid_t uid, const struct digest *digest, void *service);
bool saves_use_checkpoint(struct service *service, const struct run *run, int64_t id); /* 0: any */
int saves_next_id(struct service *service, uid_t uid, const char *run, int64_t *id,
		  struct error *err);

/* ---- Between the save's own files ---- */

bool save_is_of_run(const struct save *save, uid_t uid, const char *run);

/* Fills in what the request says. */
int save_parse(struct save *save, const json_t *checkpoint, struct error *err);

/* Gives the save its id and step, its claim and its space, and puts it on the service's list. */
int save_admit(struct save *save, const char *writer, struct error *err);

/* Gives the save its lineage, and its step if it has none. `run` is zeroed for a new one. Needs the
 * service's lock. */
int save_trace(struct save *save, const struct run *run, struct error *err);

/* Fills in `nan_counts` and `health_facts`. */
int save_judge_health(struct save *save, struct error *err);

void save_fail(struct save *save, const struct error *err);
void save_turn(struct task *task, struct worker *worker);

/* Publishes and indexes packs, and frees their writers. */
int save_seal(struct save *save, struct pack_writer **writers, size_t count, struct error *err);

/* Once every chunk is in a pack. */
int save_commit(struct save *save, struct error *err);

/* If this part of this UUID is stored, sets the save's result, id and step; else ERROR_NOT_FOUND.
 */
int save_find_stored(struct save *save, struct error *err);
