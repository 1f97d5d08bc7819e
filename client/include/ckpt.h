/* libckpt: save and restore checkpoints through ckptd.
 *
 * Link with `pkg-config --libs ckpt`. Saving and restoring trees needs libckpt alone. For files and
 * remotes it loads libckpt-extra from beside itself, and gives CKPT_UNSUPPORTED if it cannot.
 *
 * Functions that return int give 0 or a negative errno, and ckpt_last_error() says what failed.
 * The library never prints, exits or installs a signal handler. A client and its saves may be
 * used from many threads; a state or an open checkpoint, from one at a time. After fork(), a
 * child may go on using a client, which connects anew, but not its parent's saves or open
 * checkpoints.
 *
 * A struct that starts with `size` may grow in later versions: set `size` to its sizeof and zero
 * what you do not use. A `timeout_ms` field of 0 means no limit. */
#ifndef CKPT_H
#define CKPT_H

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CKPT_NOT_FOUND (-ESRCH) /* no such run, checkpoint or key */
#define CKPT_INVALID (-EINVAL)
#define CKPT_UNSUPPORTED (-ENOTSUP)
#define CKPT_STORE_FULL (-ENOSPC)
#define CKPT_DAMAGED (-EBADMSG)
#define CKPT_BUSY (-EBUSY)
#define CKPT_TIMEOUT (-ETIMEDOUT)
#define CKPT_DENIED (-EPERM)
#define CKPT_CONFLICT (-EEXIST)		 /* with another history or project of that run */
#define CKPT_PART_MISSING (-ENODATA)	 /* a rank's part is not where it was looked for */
#define CKPT_NO_REMOTE (-ENXIO)		 /* no such bucket, or no folder to hold the remote */
#define CKPT_UNREACHABLE (-EHOSTUNREACH) /* a remote does not answer, or keeps failing */

#define CKPT_FOREVER (-1)   /* as a timeout_ms argument; there, 0 polls */
#define CKPT_NEXT_STEP (-1) /* as a step: the newest checkpoint's plus one */

typedef struct ckpt_client ckpt_client;
typedef struct ckpt_state ckpt_state;
typedef struct ckpt_node ckpt_node;
typedef struct ckpt_save ckpt_save;
typedef struct ckpt_lineage ckpt_lineage;
typedef struct ckpt_list ckpt_list;
typedef struct ckpt_checkpoint ckpt_checkpoint;

const char *ckpt_version(void);

/* The calling thread's last failure. */
const char *ckpt_last_error(void);

/* For Ctrl-C. While the calling thread waits in this library, `check` is called about ten times a
 * second; it must not call the library. Once it gives true, the thread's calls end as if they had
 * timed out, until the next ckpt_set_interrupt. NULL removes the check. Gives whether the
 * previous one gave true. */
bool ckpt_set_interrupt(bool (*check)(void));

/* ---- Clients ---- */

struct ckpt_client_options {
	size_t size;
	const char
		*socket; /* with neither socket nor store: CKPT_SOCKET, CKPT_STORE, the default */
	const char *store;
	const char *daemon_program; /* default: ckptd beside this program or library, or on PATH */
	uint64_t staging_bytes;	    /* the most shared memory to use; 0: what the daemon grants */
	uint32_t copy_threads;	    /* 0: by the number of cores */
	bool inline_frames;	    /* send bytes through the socket, not through shared memory */
	int64_t timeout_ms;	    /* for calls that take none of their own */
	const char *mirror;	    /* see "The mirror" below. NULL: CKPT_MIRROR; "": none */
};

/* `options` may be NULL. The daemon is reached, or started, at the first call that needs it. */
int ckpt_client_open(const struct ckpt_client_options *options, ckpt_client **client);

/* Does not wait: the daemon finishes staged saves, but only ckpt_client_wait hears how. */
void ckpt_client_close(ckpt_client *client);

/* Waits for every save of this client, and gives the first failure not yet reported. */
int ckpt_client_settle(ckpt_client *client, int64_t timeout_ms);

/* That, and then ckpt_mirror_wait. */
int ckpt_client_wait(ckpt_client *client, int64_t timeout_ms);

/* Whether the run's policy could be applied after this client's last durable save. CKPT_INVALID if
 * a rule names a metric or a pattern that the run lacks, and CKPT_STORE_FULL if its cap is not met.
 * Waits for nothing. */
int ckpt_client_check_policy(ckpt_client *client);

/* ---- Building a state ---- */

enum ckpt_kind {
	CKPT_NONE = 0,
	CKPT_BOOL = 1,
	CKPT_INT = 2,
	CKPT_BIGINT = 3, /* decimal text */
	CKPT_FLOAT = 4,
	CKPT_COMPLEX = 5,
	CKPT_STRING = 6,
	CKPT_BYTES = 7,
	CKPT_TENSOR = 8,
	CKPT_LIST = 9,
	CKPT_TUPLE = 10,
	CKPT_SET = 11,
	CKPT_DICT = 12,
	CKPT_OBJECT = 13, /* named fields of a class */
	CKPT_CODE = 14,	  /* only read: a callable that a pickle names */
	CKPT_CYCLE = 15,  /* only read: where a pickled object contains itself */
};

/* An array in the caller's memory, to save or to restore into. */
struct ckpt_tensor {
	size_t size;
	const char *dtype;     /* "float32", "bfloat16", ..., or a name of your own */
	uint32_t element_size; /* needed only for a name of your own */
	uint32_t dims;
	const int64_t *shape;
	const int64_t *strides; /* in bytes, of any sign; NULL: row-major */
	void *data;		/* the element at index 0, ..., 0 */

	/* If the array is one box of a larger tensor: where it starts, and (to save) the shape of
	 * the whole. */
	const int64_t *start;
	const int64_t *global_shape;

	/* If `data` is CUDA device memory, which must be row-major. Copies are ordered after the
	 * work already in `cuda_stream`. */
	bool cuda;
	void *cuda_stream;
};

/* A state is a tree that points at the caller's arrays; its root starts as an empty dict. It can
 * be saved many times. A failure while building is kept in the state: constructors then give
 * NULL, every function takes NULL nodes, and ckpt_save_start reports the cause. */
ckpt_state *ckpt_state_new(void);
void ckpt_state_free(ckpt_state *state);

/* These add a named entry to `parent`, a dict or an object; NULL means the root. */
ckpt_node *ckpt_add_dict(ckpt_state *state, ckpt_node *parent, const char *name);
ckpt_node *ckpt_add_tensor(ckpt_state *state, ckpt_node *parent, const char *name,
			   const struct ckpt_tensor *tensor);
ckpt_node *ckpt_add_int(ckpt_state *state, ckpt_node *parent, const char *name, int64_t value);
ckpt_node *ckpt_add_float(ckpt_state *state, ckpt_node *parent, const char *name, double value);
ckpt_node *ckpt_add_string(ckpt_state *state, ckpt_node *parent, const char *name,
			   const char *value);

/* For trees of any shape: make nodes, then attach each once. `type` is the name of the class
 * that the value came from, or NULL. */
ckpt_node *ckpt_new_node(ckpt_state *state, enum ckpt_kind kind, const char *type); /* empty */
ckpt_node *ckpt_new_int(ckpt_state *state, enum ckpt_kind kind, const char *type, int64_t value);
ckpt_node *ckpt_new_float(ckpt_state *state, enum ckpt_kind kind, const char *type, double real,
			  double imaginary);
ckpt_node *ckpt_new_text(ckpt_state *state, enum ckpt_kind kind, const char *type,
			 const void *bytes, size_t size);
ckpt_node *ckpt_new_tensor(ckpt_state *state, const char *type, const struct ckpt_tensor *tensor);

/* A second name for a tensor node's elements: stored once, and restored as a tie. */
ckpt_node *ckpt_new_tie(ckpt_state *state, const char *type, const ckpt_node *tensor);

/* Gives a tensor node, which is a shard, a further box of the same whole. */
void ckpt_add_shard(ckpt_state *state, ckpt_node *tensor, const struct ckpt_tensor *shard);

/* `key` is NULL under a list, tuple or set, and a node of any kind but a tensor otherwise. */
void ckpt_attach(ckpt_state *state, ckpt_node *parent, ckpt_node *key, ckpt_node *child);

/* Notes are facts about a node that are no part of the state, such as a tensor's device. */
void ckpt_attach_note(ckpt_state *state, ckpt_node *node, const char *name, ckpt_node *value);
void ckpt_state_set_root(ckpt_state *state, ckpt_node *root);

/* ---- Saving ---- */

struct ckpt_metric {
	const char *name;
	double value;
};

struct ckpt_pair {
	const char *name;
	const char *value;
};

/* Memory, on the host or a device, that will not change for a while. Row-major arrays within it may
 * be copied after ckpt_save_start has returned, which then sets `is_copied_late`. */
struct ckpt_range {
	const void *data;
	uint64_t size_bytes;
	bool is_copied_late;
};

/* If the save starts with any range copied late, `copied` is called once, on another thread, when
 * the arrays may change again. Until then this struct and its ranges must last, and the save is
 * lost if the process dies. It gives -1, or to fail the save the index of a range that changed. */
struct ckpt_overlap {
	struct ckpt_range *ranges; /* by address, and apart */
	size_t range_count;
	int64_t (*copied)(void *context);
	void *context;
};

struct ckpt_save_options {
	size_t size;
	const struct ckpt_metric *metrics;
	size_t metric_count;
	const struct ckpt_pair *meta;
	size_t meta_count;
	const struct ckpt_pair *versions; /* of the frameworks that made the state */
	size_t version_count;
	const char *const *tags;
	size_t tag_count;
	const struct ckpt_pair *policy; /* {"keep-last", "3"}, ...; replaces the run's, if any */
	size_t policy_count;
	int64_t timeout_ms; /* until the state is staged */
	int64_t after_id;   /* the id that the daemon gives is above this one */

	/* For one part of many, from the ranks' proposals. With `ranks` 0 there is one part. */
	uint32_t rank, ranks;
	int64_t id;
	const char *uuid;
	const char *writer; /* processes that share it hold the run together */

	bool restart; /* unless it has saved already, abandon the run's line and begin anew */
	bool adopt;   /* take over a run that another project began */
	ckpt_lineage *lineage; /* NULL: the client's own */
	uint64_t stores; /* stands for the stores that the ranks save to; kept in the origin */
	const struct ckpt_overlap *overlap; /* NULL: all is copied before the call returns */
};

/* Checks policy rules as a save will, so that a typo shows before the training. Needs no daemon. */
int ckpt_check_policy(const struct ckpt_pair *policy, size_t policy_count);

/* Copies the state to the daemon. On return the arrays may change and the process may die: the
 * checkpoint will be finished. The client holds `run` until it closes, and a writer in another
 * process gets CKPT_BUSY. A save below the run's newest step by a client that has read nothing of
 * the run, or by another project, is CKPT_CONFLICT. If an earlier save failed unreported, this
 * reports it and saves nothing. `options` and `save` may be NULL. */
int ckpt_save_start(ckpt_client *client, const char *run, int64_t step, ckpt_state *state,
		    const struct ckpt_save_options *options, ckpt_save **save);

/* 0 once the checkpoint is durable. After CKPT_TIMEOUT the save goes on. */
int ckpt_save_wait(ckpt_save *save, int64_t timeout_ms);
int64_t ckpt_save_id(const ckpt_save *save);
void ckpt_save_free(ckpt_save *save);

/* Prepares staging memory for `state`, so that the first save is as fast as later ones. */
int ckpt_warm(ckpt_client *client, ckpt_state *state);

/* Likewise in the background, for a state of that size, as after a resume. It cannot fail. */
void ckpt_warm_ahead(ckpt_client *client, uint64_t size_bytes);

/* The daemon keeps a dead client's newest save in memory for a few minutes, for its restart. This
 * says that there will be none. ckpt_client_close does so too. */
void ckpt_client_finish(ckpt_client *client);

/* Stores a file, or a folder's contents, and returns when it is durable. With CKPT_NEXT_STEP, a
 * name such as "checkpoint-500" gives the step. `id` may be NULL. */
int ckpt_put(ckpt_client *client, const char *run, int64_t step, const char *path,
	     const struct ckpt_save_options *options, int64_t *id);

/* ---- Lineage ----
 *
 * A checkpoint continues what its writer last restored or saved. A client notes that by itself, so
 * this section is for bindings, whose runs outlive a client and whose program is a script. */

struct ckpt_lineage_options {
	size_t size;
	const char *script;  /* the entry script; or NULL */
	const char *program; /* without one, an installed program that many projects may share; or
				NULL */
	bool by_folder;	     /* the run's name stands for a path below the working folder */
};

/* Describes the program and its working folder as they are now. */
int ckpt_lineage_new(const char *run, const struct ckpt_lineage_options *options,
		     ckpt_lineage **lineage);
void ckpt_lineage_free(ckpt_lineage *lineage);

enum ckpt_event {
	CKPT_RESUMED =
		0, /* the state is now that checkpoint's; with NULL, it came from outside the run */
	CKPT_LOADED = 1, /* likewise, unless the next save goes on from where the writer was */
	CKPT_FOUND_NOTHING = 2,	  /* the run looked new, so the program may start at step 0 */
	CKPT_FOUND_ELSEWHERE = 3, /* the newest that the other ranks' stores have */
};

/* `json` is that of a ckpt_info. */
int ckpt_lineage_note(ckpt_lineage *lineage, enum ckpt_event event, const char *json);

/* Gives CKPT_CONFLICT now if the next save would: after CKPT_FOUND_NOTHING, where there are signs
 * of earlier work, and after CKPT_RESUMED, if the checkpoint is another project's. */
int ckpt_lineage_check(ckpt_client *client, ckpt_lineage *lineage);

/* Whether the scheduler has requeued this job since it saved that checkpoint. If it is the run's
 * newest, the job has already begun again, and must not `restart` a second time. */
bool ckpt_saved_by_this_job(const char *json);

/* ---- Many ranks ----
 *
 * Each rank saves one part, to its own node's daemon. The ranks exchange proposals by their own
 * means, and all save with the highest `id`, and with rank 0's `uuid` and `writer`. Once every
 * part is durable, one rank for each daemon calls ckpt_complete. */

struct ckpt_proposal {
	size_t size;
	int64_t id;	 /* the lowest that this daemon has not given out */
	uint64_t daemon; /* equal for ranks that save to the same store */
	char uuid[40];	 /* new in each proposal, so that attempts never mix */
	char writer[40]; /* names this process */
	uint64_t store;	 /* as `daemon`, but stays the same when that or its host restarts */
};

/* Set proposal->size first. Waits for no save. */
int ckpt_propose(ckpt_client *client, const char *run, int64_t timeout_ms,
		 struct ckpt_proposal *proposal);

/* Of a durable save: whether its part, or another that its store had by then, has diverged. */
bool ckpt_save_has_nan(const ckpt_save *save);

/* Tells the daemon that every part is durable somewhere, which lets retention advance. `nan` says
 * that one of them has diverged. CKPT_CONFLICT if the id has another UUID there. */
int ckpt_complete(ckpt_client *client, const char *run, int64_t id, const char *uuid, bool nan,
		  int64_t timeout_ms);

/* A 64-bit digest of the elements of each tensor node, which are in host memory. It is for
 * comparing ranks, and may change between releases. */
int ckpt_digest(ckpt_client *client, const ckpt_state *state, const ckpt_node *const *tensors,
		size_t count, uint64_t *digests);

/* Leaves the elements of a tensor node, and of its ties, to another rank that saves them under the
 * same key. Its dtype and shape stay in this part. */
void ckpt_omit(ckpt_state *state, ckpt_node *tensor);

/* A node with a note of this name belongs to its rank alone. Where the parts are joined, it becomes
 * a dict by rank of the type below; or, if the note is the string "first", the lowest rank's. */
#define CKPT_PER_RANK_NOTE "per_rank"
#define CKPT_PER_RANK_TYPE "ckptd.PerRank"

/* ---- Listing and keeping ---- */

/* Owned by the library, which may add fields at its end. */
struct ckpt_info {
	int64_t id;
	int64_t step;
	double time; /* seconds since 1970 */
	bool complete, healthy, thinned;
	uint64_t logical_bytes;
	const struct ckpt_metric *metrics;
	size_t metric_count;
	const char *const *tags;
	size_t tag_count;
	const char *json; /* all of it and more, as `ckpt ls RUN --json` has it */
	const char *uuid;
	uint32_t ranks;
	const uint32_t *parts; /* the ranks whose parts are here, rising */
	size_t part_count;
	bool abandoned; /* a rollback or a restart has left it behind */
	bool damaged;
};

/* Oldest first, once the run's staged saves have ended. */
int ckpt_list_open(ckpt_client *client, const char *run, ckpt_list **list);
size_t ckpt_list_count(const ckpt_list *list);
const struct ckpt_info *ckpt_list_get(const ckpt_list *list, size_t index);
void ckpt_list_close(ckpt_list *list);

/* `which` is a step, "latest" (or NULL), "healthy", "best", "id:N" or a tag. */
int ckpt_tag(ckpt_client *client, const char *run, const char *which, const char *tag);
int ckpt_untag(ckpt_client *client, const char *run, const char *which, const char *tag);

/* Gives a stored checkpoint the metrics and the metadata of `options`. */
int ckpt_annotate(ckpt_client *client, const char *run, const char *which,
		  const struct ckpt_save_options *options);

/* A checkpoint that is tagged or being read needs `force`. */
int ckpt_remove(ckpt_client *client, const char *run, const char *which, bool force);

/* ---- Restoring ---- */

struct ckpt_open_options {
	size_t size;
	bool unthinned;	    /* "latest" and "healthy" pass over thinned checkpoints */
	int64_t timeout_ms; /* for opening and all reads together */

	/* Parts that the store lacks are read from this remote, committed there or not; it is not
	 * touched if the store has them all. CKPT_PART_MISSING if a part is in neither. */
	const char *remote;

	/* `which` is looked up on `remote`, and every part is read from there. The daemon only
	 * decodes, and stores nothing. */
	bool remote_only;

	/* Uses only the parts that the store has, and that of `rank`. A box that they do not cover
	 * is CKPT_PART_MISSING when it is read. */
	bool partial;

	/* If the checkpoint has `ranks` parts, the tree is the one that `rank` saved, with the
	 * other parts' elements of its tensors. Otherwise the parts are joined. */
	uint32_t rank, ranks;

	/* With a mirror: the rule that "best" follows, as "keep-best" takes it. NULL: the run's. */
	const char *keep_best;
};

/* Waits for the run's staged saves, then opens a checkpoint, which retention leaves alone until
 * it is closed. One that was put as files has the tree that they hold: that of the only file with
 * one, or else a dict of trees by file name. */
int ckpt_open(ckpt_client *client, const char *run, const char *which,
	      const struct ckpt_open_options *options, ckpt_checkpoint **checkpoint);
void ckpt_close(ckpt_checkpoint *checkpoint);
const struct ckpt_info *ckpt_checkpoint_info(const ckpt_checkpoint *checkpoint);

/* Nodes live until the checkpoint is closed. `key` is dotted or a JSON array; NULL: the root. */
int ckpt_find(ckpt_checkpoint *checkpoint, const char *key, const ckpt_node **node);

struct ckpt_node_info {
	size_t size;
	enum ckpt_kind kind;
	const char *type;		     /* or NULL */
	const ckpt_node *key, *next, *notes; /* its key, next sibling and dict of notes, or NULL */
	const ckpt_node *first;		     /* child */
	size_t child_count;
	int64_t integer;
	double real, imaginary;
	const char *text; /* with a NUL after text_size bytes */
	size_t text_size;
	const char *dtype;
	uint32_t element_size;
	uint32_t dims;
	const int64_t *shape;
	int64_t tie;	    /* tensors with one value other than 0 are the very same elements */
	uint64_t nan_count; /* of the NaNs and infinities that mean divergence */
};

/* Set info->size first. */
void ckpt_describe(const ckpt_checkpoint *checkpoint, const ckpt_node *node,
		   struct ckpt_node_info *info);

/* Restores tensors into the caller's arrays, in parallel, reading only the chunks that they need.
 * Each array has its node's dtype, and its shape unless `start` picks a box. A mismatch is
 * CKPT_INVALID before anything is written. */
int ckpt_read_many(ckpt_checkpoint *checkpoint, const ckpt_node *const *nodes,
		   const struct ckpt_tensor *arrays, size_t count);

/* Fails as ckpt_read_many would before it writes, and reads nothing. */
int ckpt_check_many(ckpt_checkpoint *checkpoint, const ckpt_node *const *nodes,
		    const struct ckpt_tensor *arrays, size_t count);

int ckpt_read_tensor(ckpt_checkpoint *checkpoint, const char *key, const struct ckpt_tensor *array);
int ckpt_read_int(ckpt_checkpoint *checkpoint, const char *key, int64_t *value);
int ckpt_read_float(ckpt_checkpoint *checkpoint, const char *key, double *value);
int ckpt_read_string(ckpt_checkpoint *checkpoint, const char *key, const char **value);

struct ckpt_get_options {
	size_t size;
	const char *const *only; /* patterns of files, or of a tree's keys */
	size_t only_count;
	bool overwrite;
};

/* Writes the files that were put under `folder`; a tree, as safetensors and JSON. */
int ckpt_get(ckpt_checkpoint *checkpoint, const char *folder,
	     const struct ckpt_get_options *options);

/* ---- Inspecting ----
 *
 * A `src` is as in ckpt(1): "RUN", "RUN@WHICH", or the path of a file or a folder, which is read in
 * place. The caller passes `json` to free(). */

/* As ckpt_open, but the mirror is not asked. On disk, the checkpoint's info is all zeros. */
int ckpt_open_source(ckpt_client *client, const char *src, ckpt_checkpoint **checkpoint);

/* Gives {source, keys: [{key, text, bytes}], problems}, and reads no tensor. In a folder a key is
 * relative to its file, and has the file's name in front only if another file has that key too. */
int ckpt_keys(ckpt_checkpoint *checkpoint, char **json);

/* As ckpt_find, for such a key or one above it. `tree` is the root of the file that has it. */
int ckpt_lookup(ckpt_checkpoint *checkpoint, const char *key, const ckpt_node **node,
		const ckpt_node **tree);

/* Gives what `ckpt COMMAND SRC... --json` prints, for "ls" of no source, "du" of one or none,
 * "doctor" of one and "diff" of two. */
int ckpt_inspect(ckpt_client *client, const char *command, const char *const *sources, size_t count,
		 char **json);

/* ---- Patterns and renames ----
 *
 * For bindings, which walk trees of their own. These need no client and never wait. */

/* CKPT_INVALID, naming the cause, if the pattern is malformed. */
int ckpt_check_pattern(const char *pattern);

/* 1 if a pattern matches the dotted key or a key above it, and otherwise 0. `seen` has a byte for
 * each pattern: zero them before a tree's first key. A byte is not 0 once its pattern has matched.
 * CKPT_INVALID once a pattern proves ambiguous, as "w[0]" does among the keys w[0] and w0. */
int ckpt_match_key(const char *const *patterns, size_t count, const char *key, uint8_t *seen);

/* Applies the rules {OLD, NEW} to a dotted key, in order, and sets used[i] if rule i matched. Gives
 * the number of components in `renamed`, which may be 0. origins[n] is the index of the component
 * of `key` whose place component n takes. `renamed` and `origins` each have room for `capacity`
 * items: -ERANGE if that is too few. CKPT_INVALID if a rule is malformed. */
int ckpt_rename_key(const struct ckpt_pair *rules, size_t count, const char *key, bool *used,
		    char *renamed, uint32_t *origins, size_t capacity);

/* ---- The mirror ----
 *
 * A mirror is a remote that holds a copy of what a run's policy keeps. If a client has one, a
 * process of its own copies each save, tag and removal there, and goes on when the client has gone.
 * Opening, listing, tagging and removing then see the store and the mirror as one. A client whose
 * mirror is "" changes only the store, even if the run has a mirror. */

struct ckpt_mirror_options {
	size_t size;
	int64_t id; /* if above 0, it is enough that this checkpoint or a later one is copied */
	bool whole; /* CKPT_PART_MISSING unless the other nodes' parts are there too */
	bool only_changes; /* it is enough that the tags and removals have been sent */
};

/* 0 once the mirror has all that it should of this store, if this client has saved, resumed, tagged
 * or removed anything; at once if it has no mirror. CKPT_CONFLICT if a later job has gone on with
 * the run. After CKPT_TIMEOUT the copying goes on, and after a failure the next call tries again.
 */
int ckpt_mirror_wait(ckpt_client *client, const struct ckpt_mirror_options *options,
		     int64_t timeout_ms);

/* Gives 0, or once each thing that the user should hear of though no call has failed, with its text
 * in ckpt_last_error: that copies are failing, that the mirror's folder does not exist
 * (CKPT_NO_REMOTE), or that a lost checkpoint was passed over (CKPT_PART_MISSING). */
int ckpt_mirror_notice(ckpt_client *client);

/* Ranks that resume together each call ckpt_look, exchange the results, and call ckpt_choose with
 * all of them in the order of the ranks. One rank for each store looks at that, and rank 0 at the
 * mirror too. Both calls give JSON, which the caller passes to free(). */
#define CKPT_LOOK_STORE 1
#define CKPT_LOOK_MIRROR 2
#define CKPT_LOOK_TO_RESUME 4

int ckpt_look(ckpt_client *client, const char *run, uint32_t places, int64_t timeout_ms,
	      char **json);

struct ckpt_choose_options {
	size_t size;
	const char *which;     /* NULL: only list */
	const char *keep_best; /* as in struct ckpt_open_options */
	bool resuming;	       /* pass over what is thinned, and finish an earlier job's copies */
	uint32_t rank;
	uint64_t stores;	   /* as in struct ckpt_save_options */
	const char *const *spoilt; /* UUIDs that "healthy" is to pass over */
	size_t spoilt_count;
};

/* Gives {checkpoints, newest, fresh, chosen}; docs/c-api.md has their fields. */
int ckpt_choose(ckpt_client *client, const char *run, const char *const *looks, size_t count,
		const struct ckpt_choose_options *options, char **json);

/* ---- Following a run ---- */

typedef struct ckpt_follower ckpt_follower;

/* Reaches nothing yet, and the run need not exist. The client must outlive the follower. */
int ckpt_follow_open(ckpt_client *client, const char *run, ckpt_follower **follower);

/* Gives the run's newest checkpoint at the first call, and then each later one in turn, from the
 * store or the mirror. Sets `info` to NULL if none has come in time; a negative timeout has no end.
 * Until the next call, `info` is valid and retention leaves the checkpoint alone. After
 * CKPT_UNREACHABLE, which says that the mirror has been down until the timeout, call it again. */
int ckpt_follow_next(ckpt_follower *follower, int64_t timeout_ms, const struct ckpt_info **info);
void ckpt_follow_close(ckpt_follower *follower);

/* ---- Remotes ----
 *
 * A `remote` is "s3://BUCKET/PREFIX" or a folder, which is made at the first push if its parent
 * exists. A checkpoint is on a remote once all its parts are, and then its commit object. It keeps
 * its id and UUID, and parts with different UUIDs never mix.
 *
 * These calls block until done, hold no state between them, and may run on many threads, processes
 * and nodes at once. They retry what may
 * pass, and end at their timeout or by ckpt_set_interrupt. CKPT_NOT_FOUND always means that the
 * place answered and lacks the run or the checkpoint; a failing remote is CKPT_UNREACHABLE,
 * CKPT_NO_REMOTE or CKPT_DENIED. Opening does not pin a remote checkpoint: reading one that is
 * pruned meanwhile gives -ESTALE. */

struct ckpt_remote_options {
	size_t size;
	int64_t timeout_ms;

	/* For ckpt_push_parts, ckpt_push and ckpt_pull: only this rank's part. */
	bool one_rank;
	uint32_t rank;

	/* For calls that take `which`: CKPT_CONFLICT unless it names this UUID. May be NULL. */
	const char *uuid;
};

/* Uploads the parts that the store has of a checkpoint, which need not be complete if `which` is
 * "id:N". Waits for the run's staged saves first, and pins the checkpoint meanwhile. Parts that
 * the remote has are skipped. CKPT_CONFLICT if the remote has committed the id with another UUID;
 * CKPT_PART_MISSING if the store lacks `rank`. `options` may be NULL, here and below. */
int ckpt_push_parts(ckpt_client *client, const char *run, const char *which, const char *remote,
		    const struct ckpt_remote_options *options);

/* Writes the commit object, from the store's description of the checkpoint and the run's policy;
 * sizes and health are summed over the remote's parts. The store needs only one of the parts.
 * CKPT_PART_MISSING, naming the ranks, unless the remote has them all: that also happens if a
 * prune swept them because a newer checkpoint was committed first. Again, it updates the tags. */
int ckpt_push_commit(ckpt_client *client, const char *run, const char *which, const char *remote,
		     const struct ckpt_remote_options *options);

/* Both, under one pin; it uploads again what a prune sweeps meanwhile. */
int ckpt_push(ckpt_client *client, const char *run, const char *which, const char *remote,
	      const struct ckpt_remote_options *options);

/* Copies the remote's checkpoint `which` into the store, and returns when it is durable. Parts
 * that the store has are skipped. CKPT_CONFLICT if the store has the id with another UUID. For
 * all ranks' parts, "healthy" goes back past bytes that fail their check. `id` may be NULL. */
int ckpt_pull(ckpt_client *client, const char *run, const char *which, const char *remote,
	      const struct ckpt_remote_options *options, int64_t *id);

/* The run's committed checkpoints, oldest first; CKPT_NOT_FOUND if it has none. Needs no daemon.
 * `json` is as in a store, with "uuid" and "ranks". If the newest has lost a part, it is listed as
 * "damaged" and not healthy, and cannot be opened. */
int ckpt_remote_list(const char *remote, const char *run, const struct ckpt_remote_options *options,
		     ckpt_list **list);

/* Deletes what `policy` does not keep, and sweeps unfinished pushes that are older than the newest
 * checkpoint. `policy` is as in ckpt_save_options, but nothing is thinned; with no rules it is the
 * policy that the newest checkpoint was pushed with. A rule that cannot be applied is CKPT_INVALID,
 * and a cap that is not met CKPT_STORE_FULL. Needs no daemon. CKPT_NOT_FOUND if the remote
 * has nothing of the run. */
int ckpt_remote_prune(const char *remote, const char *run, const struct ckpt_pair *policy,
		      size_t policy_count, const struct ckpt_remote_options *options);

/* As ckpt_tag, ckpt_untag and ckpt_remove, on the remote alone. They need no daemon. A push of that
 * checkpoint that is under way, or comes later, undoes them, so change the store's copy first. */
int ckpt_remote_tag(const char *remote, const char *run, const char *which, const char *tag,
		    const struct ckpt_remote_options *options);
int ckpt_remote_untag(const char *remote, const char *run, const char *which, const char *tag,
		      const struct ckpt_remote_options *options);
int ckpt_remote_remove(const char *remote, const char *run, const char *which, bool force,
		       const struct ckpt_remote_options *options);

#ifdef __cplusplus
}
#endif

#endif
