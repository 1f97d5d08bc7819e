/* A client's saves in flight. It has two slots, so that a trainer can stage one step while the
 * daemon writes the last, and no more, so that the queue is bounded. */
#pragma once

#include "client/lib/transfer.h"

struct ckpt_save {
	atomic_uint references;
	uint64_t generation;
	struct transfer transfer;
	const char *run; /* in the transfer's description */
	int64_t id, step;

	/* Its own lock, since a handle may outlive its client. */
	pthread_mutex_t mutex;
	pthread_cond_t ended;
	atomic_bool done;
	struct error outcome;

	atomic_bool reported;
	struct ckpt_save *next_failure;
};

/* The most that a client's windows may take together. */
uint64_t save_staging_bytes(const ckpt_client *client);

/* transfer_stage, which also sets the id and the step. */
int save_stage(ckpt_save *save, struct channel *channel, const struct save_input *input,
	       struct deadline deadline, struct error *err);

/* Describes a wait for the save that ran out of time. */
int save_timeout(const ckpt_save *save, struct error *err);

/* Records the outcome, a code of 0 for success, and wakes those who wait. */
void save_end(ckpt_save *save, const struct error *outcome);

struct saver;

/* `inherited` is the saver of a parent process, or NULL. */
struct saver *saver_new(ckpt_client *client, struct saver *inherited);
bool saver_is_inherited(const struct saver *saver);

/* Stops watching: the daemon goes on, and each open save ends with -ECANCELED. */
void saver_free(struct saver *saver);

/* Stages the save, then watches it from another thread, which holds a reference to it. */
int saver_submit(struct saver *saver, ckpt_save *save, const struct save_input *input,
		 struct deadline deadline, struct error *err);

int saver_warm(struct saver *saver, const struct save_input *input, struct deadline deadline,
	       struct error *err);

/* Waits for the saves of `run`, or of all runs if that is NULL. Reports none of their failures. */
int saver_settle(struct saver *saver, const char *run, struct deadline deadline, struct error *err);

/* Gives the oldest failure that nobody has heard of, once. */
int saver_report(struct saver *saver, struct error *err);

/* The client's saver in this process. NULL if memory runs out. */
struct saver *client_saver(ckpt_client *client);
