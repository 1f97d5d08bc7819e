/* One save, as its caller and its watcher share it. Each holds a reference. */
#pragma once

#include "client/lib/save/submission.h"

struct ckpt_save {
	atomic_uint references;
	uint64_t generation;
	struct submission submission;
	const char *run; /* in the submission's description */
	int64_t id, step;
	bool is_history; /* it was imported, and is not the run's newest */

	/* Its own lock, since a handle may outlive its client. */
	pthread_mutex_t mutex;
	pthread_cond_t ended;
	atomic_bool done;
	struct error outcome;

	atomic_bool reported;
	struct ckpt_save *next_failure;
};

int save_new(const json_t *description, const struct layout *layout, ckpt_save **save,
	     struct error *err);

/* submission_stage, which also sets the id and the step. */
int save_stage(ckpt_save *save, struct channel *channel, const struct save_input *input,
	       struct deadline deadline, struct error *err);

/* Describes a wait for the save that ran out of time. */
int save_timeout(const ckpt_save *save, struct error *err);

/* Records the outcome, a code of 0 for success, and wakes those who wait. */
void save_end(ckpt_save *save, const struct error *outcome);
