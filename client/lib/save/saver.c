/* The saver has two slots, each a channel and a watcher thread. A caller claims a free slot, stages
 * a save through its channel, and hands the slot to the watcher. The watcher waits until the save
 * is durable or has failed, sends it again if the daemon restarts, and then frees the slot. */
#include "client/lib/save/saver.h"

#include "client/lib/core/process.h"
#include "client/tensor/parallel.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define SLOT_COUNT 2

struct slot {
	struct saver *saver;
	struct channel channel; /* belongs to whoever made the slot busy */
	bool busy;
	ckpt_save *watched;
	uint64_t warm_bytes;  /* above 0 while the watcher makes the window for such a stream */
	uint64_t share_bytes; /* of the client's staging limit */
	bool has_watcher;
	pthread_t watcher;
};

struct saver {
	uint64_t generation;
	struct saver
		*inherited; /* the parent's; never touched, as a fork may copy it in any state */
	uint64_t staging_bytes;

	pthread_mutex_t mutex;
	pthread_cond_t changed;
	struct slot slots[SLOT_COUNT];
	ckpt_save *failures; /* oldest first */
	struct error prune;  /* how the prune after the last save went; code 0 for success */
	bool closing;
};

struct saver *saver_new(ckpt_client *client, struct saver *inherited)
{
	struct saver *saver = calloc(1, sizeof(*saver));
	if (!saver)
		return NULL;
	saver->generation = process_generation();
	saver->inherited = inherited;
	saver->staging_bytes = client_staging_bytes(client);
	pthread_mutex_init(&saver->mutex, NULL);
	pthread_cond_init(&saver->changed, NULL);
	for (int i = 0; i < SLOT_COUNT; i++) {
		saver->slots[i].saver = saver;
		channel_open(&saver->slots[i].channel, client);
	}
	return saver;
}

bool saver_is_inherited(const struct saver *saver)
{
	return saver->generation != process_generation();
}

static void saver_finish(struct saver *saver)
{
	pthread_mutex_lock(&saver->mutex);
	for (int i = 0; i < SLOT_COUNT; i++)
		if (!saver->slots[i].busy)
			submission_finish(&saver->slots[i].channel);
	pthread_mutex_unlock(&saver->mutex);
}

void saver_free(struct saver *saver)
{
	if (!saver || saver_is_inherited(saver))
		return;
	saver_finish(saver);
	pthread_mutex_lock(&saver->mutex);
	saver->closing = true;
	pthread_cond_broadcast(&saver->changed);
	pthread_mutex_unlock(&saver->mutex);

	for (int i = 0; i < SLOT_COUNT; i++)
		channel_interrupt(&saver->slots[i].channel);
	for (int i = 0; i < SLOT_COUNT; i++) {
		if (saver->slots[i].has_watcher)
			pthread_join(saver->slots[i].watcher, NULL);
		channel_close(&saver->slots[i].channel);
	}
	for (ckpt_save *save = saver->failures, *next; save; save = next) {
		next = save->next_failure;
		ckpt_save_free(save);
	}
	pthread_cond_destroy(&saver->changed);
	pthread_mutex_destroy(&saver->mutex);
	free(saver);
}

static void explain_failure(const struct saver *saver, const ckpt_save *save, struct error *err)
{
	if (saver->closing) {
		error_format(err, -ECANCELED,
			     "the client was closed before step %lld of run \"%s\" was known to be "
			     "durable",
			     (long long)save->step, save->run);
		return;
	}

	/* To a caller, CKPT_TIMEOUT means that the save goes on. */
	if (err->code == ERROR_TIMEOUT)
		err->code = -EIO;
	error_format_prefix(err, "step %lld of run \"%s\" was not saved", (long long)save->step,
			    save->run);
}

static void note_result(struct saver *saver, const ckpt_save *save)
{
	saver->prune.code = frame_error_decode(json_object_get(save->submission.result, "prune"),
					       &saver->prune);
}

void saver_note_result(struct saver *saver, const ckpt_save *save)
{
	pthread_mutex_lock(&saver->mutex);
	note_result(saver, save);
	pthread_mutex_unlock(&saver->mutex);
}

int saver_report_prune(struct saver *saver, struct error *err)
{
	pthread_mutex_lock(&saver->mutex);
	int rc = saver->prune.code;
	if (rc < 0)
		*err = saver->prune;
	pthread_mutex_unlock(&saver->mutex);
	return rc;
}

/* Ends the watched save. The saver's lock is held, so whoever wakes up finds the slot free. */
static void conclude(struct slot *slot, struct error *outcome)
{
	ckpt_save *save = slot->watched;
	if (outcome->code < 0)
		explain_failure(slot->saver, save, outcome);
	else
		note_result(slot->saver, save);
	save_end(save, outcome);

	if (outcome->code < 0) {
		ckpt_save **end = &slot->saver->failures;
		while (*end)
			end = &(*end)->next_failure;
		*end = save;
	} else {
		ckpt_save_free(save);
	}
	slot->watched = NULL;
	slot->busy = false;
	pthread_cond_broadcast(&slot->saver->changed);
}

/* Hands the slot to its watcher, or frees the slot if `save` is NULL. */
static void slot_pass(struct slot *slot, ckpt_save *save)
{
	pthread_mutex_lock(&slot->saver->mutex);
	if (save)
		save->references++;
	if (!slot->channel.window.bytes)
		slot->share_bytes = 0;
	slot->watched = save;
	slot->warm_bytes = 0;
	slot->busy = save != NULL;
	pthread_cond_broadcast(&slot->saver->changed);
	pthread_mutex_unlock(&slot->saver->mutex);
}

static void *watch(void *context)
{
	struct slot *slot = context;
	struct saver *saver = slot->saver;
	pthread_mutex_lock(&saver->mutex);
	while (slot->watched || !saver->closing) {
		if (slot->warm_bytes) {
			uint64_t limit_bytes = slot->share_bytes;
			pthread_mutex_unlock(&saver->mutex);
			if (submission_warm(&slot->channel, slot->warm_bytes, limit_bytes,
					    DEADLINE_NEVER, &(struct error){ 0 }) < 0)
				channel_disconnect(&slot->channel);
			slot_pass(slot, NULL);
			pthread_mutex_lock(&saver->mutex);
			continue;
		}
		if (!slot->watched) {
			pthread_cond_wait(&saver->changed, &saver->mutex);
			continue;
		}
		struct submission *submission = &slot->watched->submission;
		pthread_mutex_unlock(&saver->mutex);
		struct error outcome = { 0 };
		outcome.code = submission_await(submission, &slot->channel, &outcome);
		pthread_mutex_lock(&saver->mutex);
		conclude(slot, &outcome);
	}
	pthread_mutex_unlock(&saver->mutex);
	return NULL;
}

static int take_failure(struct saver *saver, struct error *err)
{
	int rc = 0;
	while (rc == 0 && saver->failures) {
		ckpt_save *save = saver->failures;
		saver->failures = save->next_failure;
		if (!atomic_exchange(&save->reported, true)) {
			*err = save->outcome;
			rc = error_code(err);
		}
		ckpt_save_free(save);
	}
	return rc;
}

int saver_report(struct saver *saver, struct error *err)
{
	pthread_mutex_lock(&saver->mutex);
	int rc = take_failure(saver, err);
	pthread_mutex_unlock(&saver->mutex);
	return rc;
}

/* The two windows together stay within the client's limit, and the first can always have half. */
static uint64_t slot_limit(const struct saver *saver, const struct slot *slot)
{
	const struct slot *first = &saver->slots[0], *second = &saver->slots[1];
	uint64_t total = saver->staging_bytes;
	if (slot == first)
		return MAX(total - second->share_bytes, WINDOW_BYTES_MIN);
	return MIN(total / 2, total - first->share_bytes);
}

static struct slot *choose_slot(struct saver *saver, uint64_t stream_bytes, bool first_only)
{
	struct slot *first = &saver->slots[0], *second = &saver->slots[1];
	if (!first->busy)
		return first;
	if (first_only || first->warm_bytes || second->busy ||
	    stream_bytes >= slot_limit(saver, second))
		return NULL;
	return second;
}

struct claim {
	const char *run; /* or NULL */
	uint64_t stream_bytes;
	bool first_only;
	bool reports; /* if an earlier save failed, give its error instead of a slot */
	struct slot *slot;
	uint64_t limit_bytes;
	int64_t after_id;
};

/* A restarted daemon has forgotten the ids of saves that are yet to be sent again. */
static int64_t highest_open_id(const struct saver *saver, const char *run)
{
	int64_t id = 0;
	for (int i = 0; run && i < SLOT_COUNT; i++) {
		const ckpt_save *save = saver->slots[i].watched;
		if (save && strcmp(save->run, run) == 0)
			id = MAX(id, save->id);
	}
	return id;
}

int64_t saver_highest_open_id(struct saver *saver, const char *run)
{
	pthread_mutex_lock(&saver->mutex);
	int64_t id = highest_open_id(saver, run);
	pthread_mutex_unlock(&saver->mutex);
	return id;
}

static int slot_occupy(struct slot *slot, struct claim *claim, struct error *err)
{
	int rc = slot->has_watcher ? 0 : thread_start(&slot->watcher, watch, slot);
	if (rc < 0)
		return error_errno(err, -ENOMEM, "start a thread to watch the save");
	slot->has_watcher = slot->busy = true;
	claim->after_id = highest_open_id(slot->saver, claim->run);
	claim->limit_bytes = slot_limit(slot->saver, slot);
	slot->share_bytes = MAX(slot->share_bytes,
				submission_window_bytes(claim->stream_bytes, claim->limit_bytes));
	return 0;
}

static int slot_claim(struct saver *saver, struct claim *claim, struct deadline deadline,
		      struct error *err)
{
	int rc;
	pthread_mutex_lock(&saver->mutex);
	for (bool in_time = true;;
	     in_time = deadline_wait(deadline, &saver->changed, &saver->mutex)) {
		rc = claim->reports ? take_failure(saver, err) : 0;
		claim->slot = choose_slot(saver, claim->stream_bytes, claim->first_only);
		if (rc == 0 && claim->slot)
			rc = slot_occupy(claim->slot, claim, err);
		else if (rc == 0 && !in_time)
			rc = error_set(err, ERROR_TIMEOUT,
				       "timed out waiting for an earlier save to become durable; "
				       "`ckpt status` shows how far it is");
		if (rc < 0 || claim->slot)
			break;
	}
	pthread_mutex_unlock(&saver->mutex);
	return rc;
}

int saver_submit(struct saver *saver, ckpt_save *save, const struct save_input *input,
		 struct deadline deadline, struct error *err)
{
	struct submission *submission = &save->submission;
	struct claim claim = { .run = save->run,
			       .stream_bytes = submission->stream_bytes,
			       .reports = true };
	int64_t after_id = field_integer(submission->description, "after_id");
	for (;; claim.first_only = true) {
		int rc = slot_claim(saver, &claim, deadline, err);
		if (rc < 0)
			return rc;

		/* The second slot takes only a stream that fits its window whole. A ring would wait
		 * for the same disk as the save in flight and could not be sent again, so it is
		 * better to wait for the first slot. */
		struct channel *channel = &claim.slot->channel;
		submission->whole = claim.slot != &saver->slots[0];
		submission->limit_bytes = claim.limit_bytes;
		json_object_set_new(submission->description, "after_id",
				    json_integer(MAX(claim.after_id, after_id)));
		rc = save_stage(save, channel, input, deadline, err);
		bool refused = rc == -EAGAIN && submission->whole;
		if (refused) {
			channel_disconnect(channel);
			window_close(&channel->window);
		}
		slot_pass(claim.slot, rc == 0 ? save : NULL);
		if (!refused)
			return rc;
	}
}

int saver_warm(struct saver *saver, const struct save_input *input, struct deadline deadline,
	       struct error *err)
{
	struct claim claim = { .stream_bytes = input->layout->stream_bytes, .first_only = true };
	int rc = slot_claim(saver, &claim, deadline, err);
	if (rc < 0)
		return rc;
	struct channel *channel = &claim.slot->channel;
	rc = submission_warm(channel, claim.stream_bytes, claim.limit_bytes, deadline, err);
	if (rc == 0)
		window_pin(&channel->window, input->device_pointer);
	else
		channel_disconnect(channel);
	slot_pass(claim.slot, NULL);
	return rc;
}

void ckpt_warm_ahead(ckpt_client *client, uint64_t size_bytes)
{
	struct saver *saver = client ? client_saver(client) : NULL;
	if (!saver || size_bytes < WINDOW_BYTES_MIN)
		return;
	struct claim claim = { .stream_bytes = size_bytes };
	struct slot *first = &saver->slots[0];
	pthread_mutex_lock(&saver->mutex);
	if (!first->busy && slot_occupy(first, &claim, &(struct error){ 0 }) == 0)
		first->warm_bytes = size_bytes;
	pthread_cond_broadcast(&saver->changed);
	pthread_mutex_unlock(&saver->mutex);
}

void ckpt_client_finish(ckpt_client *client)
{
	struct saver *saver = client ? client_saver(client) : NULL;
	if (saver)
		saver_finish(saver);
}

static const ckpt_save *find_watched(const struct saver *saver, const char *run)
{
	for (int i = 0; i < SLOT_COUNT; i++) {
		const ckpt_save *save = saver->slots[i].watched;
		if (save && (!run || strcmp(save->run, run) == 0))
			return save;
	}
	return NULL;
}

int saver_settle(struct saver *saver, const char *run, struct deadline deadline, struct error *err)
{
	pthread_mutex_lock(&saver->mutex);
	while (find_watched(saver, run) && deadline_wait(deadline, &saver->changed, &saver->mutex))
		continue;
	const ckpt_save *open = find_watched(saver, run);
	int rc = open ? save_timeout(open, err) : 0;
	pthread_mutex_unlock(&saver->mutex);
	return rc;
}
