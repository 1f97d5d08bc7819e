/* The SQLite index of a store. It only repeats what files say, so every change is made in a file
 * first. When SQLite fails, a call makes a new index, has it filled from the files, and tries
 * again; each call is therefore one bounded transaction that may be repeated. Any thread but the
 * event loop's may call. A lookup that finds nothing gives ERROR_NOT_FOUND. */
#pragma once

#include "daemon/store/commit.h"
#include "daemon/store/manifest.h"
#include "daemon/store/pack.h"
#include "daemon/store/run_file.h"
#include "proto/rules/retention.h"

struct index;

/* Not even a new index would do. It is not -EIO, which would put the blame on a store's file. */
#define ERROR_INDEX (-ENOTRECOVERABLE)

#define UID_ANY ((uid_t)-1)

/* `fill` brings the index up to date with the files. It is called with the lock held whenever the
 * index has been made anew, but not by index_open. With no room on the disk, the index is kept in
 * memory. */
int index_open(int store_fd, int (*fill)(void *context, struct error *err), void *context,
	       struct index **index, struct error *err);
void index_close(struct index *index);

/* Throws the index away and fills a new one. */
int index_rebuild(struct index *index, const char *reason, struct error *err);
/* Moves on whenever the index is made anew. Needs the lock. */
uint64_t index_generation(const struct index *index);
bool index_is_in_memory(struct index *index);
uint64_t index_disk_bytes(struct index *index);

/* Gives unused pages and the write-ahead log back to the disk. */
int index_shrink(struct index *index, struct error *err);

/* Every call takes this lock itself. Hold it around several to make them one step. */
void index_lock(struct index *index);
void index_unlock(struct index *index);

/* Between these, a thread's calls share their commits, which makes many small ones far cheaper. A
 * crash may lose any of them until the end. Batches can nest. */
struct index_batch {
	bool large; /* takes more memory and commits more seldom; hold the lock throughout */
	struct index_batch *outer;
};

void index_batch_begin(struct index *index, struct index_batch *batch);

/* Commits whatever `rc`, the result of the calls between, and gives the first failure. */
int index_batch_end(struct index *index, struct index_batch *batch, int rc, struct error *err);

/* Between these, new chunks' keys wait in memory, to be written in order. A crash meanwhile leaves
 * an index that must be rebuilt, which the caller has to note beforehand. Hold the lock
 * throughout. The second gives the first failure, as index_batch_end does. */
void index_keys_hold(struct index *index);
int index_keys_release(struct index *index, int rc, struct error *err);

/* The one number that the index keeps for its caller; it is 0 in a new index. */
int index_get_seal(struct index *index, int64_t *seal, struct error *err);
int index_set_seal(struct index *index, int64_t seal, struct error *err);

/* A file that the index repeats, and its fs_status mark at that time. */
struct indexed_file {
	struct store_key key;
	int64_t mark;
};

/* Here and below, a list that is asked for replaces what its buffer held. */

/* Lists the indexed files of one section of the store, in the order of store_list. */
int index_files(struct index *index, enum section section, struct buffer *files, struct error *err);
int index_highest_number(struct index *index, uint64_t *number, struct error *err);

/* ---- Runs ---- */

int index_run_put(struct index *index, const struct run *run, int64_t mark, struct error *err);
int index_run_remove(struct index *index, uint64_t number, struct error *err);
int index_run_get(struct index *index, uint64_t number, struct run *run, struct error *err);
int index_run_find(struct index *index, uid_t uid, const char *name, struct run *run,
		   struct error *err);

/* u64 numbers in rising order. `uid` may be UID_ANY, and `name` NULL for any. */
int index_run_numbers(struct index *index, uid_t uid, const char *name, uint64_t after,
		      struct buffer *numbers, struct error *err);

/* Notes an id that a failed save used up. */
int index_run_pass_id(struct index *index, uid_t uid, const char *name, int64_t id,
		      struct error *err);

/* Says whether a scheduler's job of this user has been noted before, and with `note` notes it. Only
 * the most recent jobs are remembered, and a new index knows none. */
int index_job_meet(struct index *index, uid_t uid, const char *job, bool note, bool *known,
		   struct error *err);

struct run_totals {
	int64_t checkpoints;
	int64_t logical_bytes;
	int64_t stored_bytes; /* of its manifests, and once each of the chunks that they name */
};

int index_run_totals(struct index *index, uint64_t run, struct run_totals *totals,
		     struct error *err);

/* ---- Checkpoints ---- */

struct run_health {
	int64_t damaged; /* checkpoints */
	bool diverged;	 /* is the checkpoint `newest_id` */
};

int index_run_health(struct index *index, uint64_t run, int64_t newest_id,
		     struct run_health *health, struct error *err);

/* Each also notes which manifests are now cited; index_manifests_unsettled tells what to count. */
int index_checkpoint_put(struct index *index, const struct commit *commit, int64_t mark,
			 struct error *err);
int index_checkpoint_remove(struct index *index, uint64_t run, int64_t id, struct error *err);

int index_checkpoint_get(struct index *index, uint64_t run, int64_t id, struct commit *commit,
			 struct error *err);

struct checkpoint_query {
	enum {
		QUERY_LATEST,  /* the newest complete one on the line */
		QUERY_HEALTHY, /* the newest complete and healthy one on the line */
		QUERY_STEP, /* the newest of a step; complete, and on the line, if there is such */
		QUERY_IDS,  /* the newest in a range of ids, complete or not */
		QUERY_TAG,  /* the one that was tagged last */
		QUERY_UUID,
	} by;
	bool unthinned;
	int64_t step;
	const char *text;
	int64_t first_id, last_id;
};

int index_checkpoint_find(struct index *index, uint64_t run, struct checkpoint_query query,
			  int64_t *id, struct error *err);

/* Up to `limit` int64 ids above `after`, rising. With a negative limit, the newest, in the run's
 * order. */
int index_checkpoint_ids(struct index *index, uint64_t run, int64_t after, int limit,
			 struct buffer *ids, struct error *err);

/* A struct retention_item for each checkpoint, in the run's order, without `in_use`. */
int index_retention_items(struct index *index, const struct run *run, bool with_metrics,
			  struct buffer *items, struct error *err);
void retention_items_free(struct buffer *items);

/* Up to `limit` of a run's tags, in order, each ending in a NUL. */
int index_tag_names(struct index *index, uint64_t run, int limit, struct buffer *names,
		    struct error *err);

/* A number higher than that of any checkpoint of the run with this tag. */
int index_next_tag_number(struct index *index, uint64_t run, const char *tag, int64_t *number,
			  struct error *err);

/* ---- Manifests, and the references that they hold ---- */

struct indexed_manifest {
	uint64_t number;
	uid_t uid;
	bool cited;	  /* by a commit file */
	uint64_t counted; /* how many of its first chunks have a reference from it */
	uint64_t run;
};

/* Those whose references are not all counted, or not all released; cited ones first. */
int index_manifests_unsettled(struct index *index, struct buffer *manifests, struct error *err);

/* The cited ones of an owner or of UID_ANY; perhaps only those known to be damaged. */
int index_manifests_cited(struct index *index, uid_t uid, bool only_damaged,
			  struct buffer *manifests, struct error *err);

/* Adds a reference to each of the next `count` chunks of a cited manifest, or takes one from each
 * of the last counted chunks of another, and moves `counted`. ERROR_NOT_FOUND,
 * with nothing done, if the index no longer agrees with `manifest`. */
int index_manifest_count(struct index *index, struct indexed_manifest *manifest,
			 const struct manifest *file, const struct digest *chunks, size_t count,
			 struct error *err);
int index_manifest_set_damaged(struct index *index, uint64_t number, bool damaged,
			       struct error *err);

/* Only once it is not cited and holds no reference. */
int index_manifest_remove(struct index *index, uint64_t number, struct error *err);

/* A checkpoint whose references are not all known, so that nothing can be proved dead. */
int index_find_uncounted(struct index *index, uint64_t *run, int64_t *id, struct error *err);

/* ---- Chunks and packs ---- */

/* A chunk has one row, for the record that is to be read. Others are dead bytes in their packs. */
struct indexed_chunk {
	struct digest digest;
	int64_t references;
	uint64_t pack; /* 0 if no record of it is known */
	uint64_t offset;
	uint32_t record_bytes;
	uint32_t footprint;
	bool damaged;
	bool has_base;
	struct digest base;
	int64_t pack_mark;
	uint32_t tried; /* stands for the chunk on which it would not shrink, or 0 */
};

int index_chunk_get(struct index *index, uid_t uid, const struct digest *digest,
		    struct indexed_chunk *chunk, struct error *err);

enum adoption {
	ADOPT_NEVER,
	ADOPT_IF_BETTER, /* the chunk has no record, or this is whole and that is not, or damaged */
	ADOPT_ALWAYS,
};

/* Notes a pack, and makes records of it the ones to read. `adoptions` has one entry a record; NULL
 * means ADOPT_IF_BETTER for all. A pack may be added again to adopt more. */
int index_pack_add(struct index *index, const struct pack_contents *contents,
		   struct fs_status status, const enum adoption *adoptions, struct error *err);

/* ERROR_BUSY if it holds a record that is to be read. */
int index_pack_remove(struct index *index, uint64_t number, struct error *err);

struct indexed_pack {
	uint64_t number;
	uint64_t file_bytes;
	uint64_t live_bytes;
	uint64_t dead_bytes;
};

/* Lists the packs with dead bytes, those with the fewest live bytes first. While any chunk lacks a
 * record, it leaves out the packs that cannot be read in full. */
int index_packs_with_dead_bytes(struct index *index, struct buffer *packs, struct error *err);

/* Forgets some chunks that have no reference, are no base and are not pinned. Start with a zeroed
 * `sweep`, and call until `done`. */
struct sweep {
	bool (*is_pinned)(uid_t uid, const struct digest *digest, void *context);
	void *context;
	uint64_t generation; /* of the index that showed it to be safe; another is left alone */
	bool done;

	bool was_undone;
	struct sweep_progress {
		uint64_t generation;
		int64_t after_row;
		bool freed_a_base;
		bool rows_done;
	} progress;
};

int index_sweep(struct index *index, struct sweep *sweep, struct error *err);

/* Marks the chunk if this is the record that it is read from. */
int index_chunk_set_damaged(struct index *index, uid_t uid, const struct indexed_chunk *chunk,
			    bool damaged, struct error *err);

/* The u64 offsets of a pack's marked records. */
int index_pack_damage(struct index *index, uint64_t pack, struct buffer *offsets,
		      struct error *err);

/* Whether any chunk of the owner, or of UID_ANY, is marked or has no record. */
int index_has_damage(struct index *index, uid_t uid, bool *any, struct error *err);

/* ---- Compaction ---- */

#define HISTORY_INDEPENDENT 2 /* so many of a run's newest complete checkpoints have no deltas */
#define HISTORY_REACH 8	      /* a chunk waits for a base up to so many checkpoints ahead */

struct brief_chunk {
	struct digest digest;
	uid_t uid;
	uint32_t footprint;
	int64_t references;
};

/* Those whose base it is. */
int index_chunk_dependants(struct index *index, uid_t uid, const struct digest *digest,
			   struct buffer *chunks, struct error *err);

/* Bases with no reference that do not rest on another such, by owner and place. */
int index_unused_bases(struct index *index, struct buffer *chunks, struct error *err);

/* The int64 owners who use a chunk whose record, and so whose base, may lie in what could not be
 * read of a pack. `any_unlisted` says that some pack could not be read at all. */
int index_owners_with_unknown_bases(struct index *index, bool any_unlisted, struct buffer *owners,
				    struct error *err);

int index_chunk_set_tried(struct index *index, uid_t uid, const struct digest *digest,
			  uint32_t tried, struct error *err);

/* What has happened to a run since compaction last dealt with it. */
struct run_news {
	uint64_t run;
	int64_t changes;
	int64_t exposures; /* removals that brought an older checkpoint among the newest */
};

int index_runs_with_news(struct index *index, struct buffer *runs, struct error *err);

/* Clears each count that has not moved since. */
int index_run_news_handled(struct index *index, struct run_news handled, struct error *err);

/* A checkpoint is new again whenever its commit file changes. */
enum stage {
	STAGE_NEW,
	STAGE_WAITING, /* its roundings have been looked for; some chunks may yet get a base */
	STAGE_SETTLED,
};

struct staged_checkpoint {
	int64_t id;
	int64_t mark;
	enum stage stage;
};

/* In the run's order. */
int index_checkpoint_stages(struct index *index, uint64_t run, struct buffer *stages,
			    struct error *err);

/* Sets a checkpoint's stage of compaction, unless its commit file has changed since the mark in
 * `staged` was taken. A mark of 0 stands for any. */
int index_checkpoint_set_stage(struct index *index, uint64_t run,
			       const struct staged_checkpoint *staged, struct error *err);

/* The int64 ids, in the run's order, of the `count` newest complete checkpoints and any after the
 * first. */
int index_newest_ids(struct index *index, uint64_t run, int count, struct buffer *ids,
		     struct error *err);

/* ---- Totals, of one owner or of UID_ANY ---- */

/* Of packs and manifests. */
int index_stored_bytes(struct index *index, uid_t uid, uint64_t *bytes, struct error *err);

struct store_totals {
	int64_t runs, checkpoints, damaged;
	int64_t logical_bytes, reclaimable_bytes;
};

int index_store_totals(struct index *index, uid_t uid, struct store_totals *totals,
		       struct error *err);

/* ---- Owners ---- */

/* Free space that is kept for one owner's next saves. What the owner writes comes off `held_bytes`,
 * which may go below 0, and what the owner frees is added, up to `wanted_bytes`. */
struct headroom {
	uid_t uid;
	int64_t held_bytes, wanted_bytes;
};

/* Those that hold anything. */
int index_headrooms(struct index *index, struct buffer *headrooms, struct error *err);
int index_headroom_set(struct index *index, struct headroom headroom, struct error *err);

struct indexed_owner {
	struct headroom headroom;
	int64_t runs, checkpoints, logical_bytes, stored_bytes;

	/* One checkpoint of each run that saved in the last day, and one more of the largest that
	 * saved in the last week. */
	int64_t next_saves_bytes;
};

/* That owner, or with UID_ANY all, those who store least first. */
int index_owners(struct index *index, uid_t uid, double now_s, struct buffer *owners,
		 struct error *err);
