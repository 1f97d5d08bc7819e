/* The handle of one save, and the calls that start it and wait for it. */
#include "client/lib/process.h"
#include "client/lib/saver.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <sys/param.h>

/* Enough to keep every worker fed, and little to fault in. */
#define ONE_SHOT_RING_BYTES (64 * MIB)

static int save_new(const json_t *description, const struct layout *layout, ckpt_save **save,
		    struct error *err)
{
	ckpt_save *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	made->references = 1;
	made->generation = process_generation();
	pthread_mutex_init(&made->mutex, NULL);
	pthread_cond_init(&made->ended, NULL);

	int rc = transfer_open(&made->transfer, description, layout, err);
	if (rc < 0) {
		ckpt_save_free(made);
		return rc;
	}
	made->run = json_string_value(json_object_get(made->transfer.description, "run"));
	*save = made;
	return 0;
}

void ckpt_save_free(ckpt_save *save)
{
	if (!save || save->generation != process_generation() || --save->references > 0)
		return;
	transfer_close(&save->transfer);
	pthread_cond_destroy(&save->ended);
	pthread_mutex_destroy(&save->mutex);
	free(save);
}

uint64_t save_staging_bytes(const ckpt_client *client)
{
	uint64_t limit_bytes = client_options(client)->staging_bytes;
	return limit_bytes ? limit_bytes : UINT64_MAX;
}

int save_stage(ckpt_save *save, struct channel *channel, const struct save_input *input,
	       struct deadline deadline, struct error *err)
{
	int rc = transfer_stage(&save->transfer, channel, input, deadline, err);
	save->id = json_integer_value(json_object_get(save->transfer.description, "id"));
	save->step = json_integer_value(json_object_get(save->transfer.description, "step"));
	return rc;
}

void save_end(ckpt_save *save, const struct error *outcome)
{
	buffer_free(&save->transfer.layout);
	pthread_mutex_lock(&save->mutex);
	save->outcome = *outcome;
	save->done = true;
	pthread_cond_broadcast(&save->ended);
	pthread_mutex_unlock(&save->mutex);
}

static int save_at_once(ckpt_client *client, ckpt_save *save, const struct save_input *input,
			struct deadline deadline, struct error *err)
{
	struct channel channel;
	channel_open(&channel, client);
	save->transfer.guest = true;
	save->transfer.limit_bytes = MIN(ONE_SHOT_RING_BYTES, save_staging_bytes(client));
	int rc = save_stage(save, &channel, input, deadline, err);
	channel_close(&channel);
	if (rc == 0)
		save_end(save, &(struct error){ 0 });
	return rc;
}

int save_start(ckpt_client *client, const json_t *description, const struct save_input *input,
	       struct deadline deadline, ckpt_save **save, struct error *err)
{
	struct saver *saver = client_saver(client);
	ckpt_save *made = NULL;
	int rc = saver ? save_new(description, input->layout, &made, err) : error_memory(err);
	if (rc < 0)
		return rc;
	if (input->one_shot)
		rc = save_at_once(client, made, input, deadline, err);
	else
		rc = saver_submit(saver, made, input, deadline, err);
	if (rc == 0 && save)
		*save = made;
	else
		ckpt_save_free(made);
	return rc;
}

int save_warm(ckpt_client *client, const struct save_input *input, struct deadline deadline,
	      struct error *err)
{
	struct saver *saver = client_saver(client);
	return saver ? saver_warm(saver, input, deadline, err) : error_memory(err);
}

int save_settle(ckpt_client *client, const char *run, struct deadline deadline, struct error *err)
{
	struct saver *saver = client_saver(client);
	return saver ? saver_settle(saver, run, deadline, err) : error_memory(err);
}

int save_timeout(const ckpt_save *save, struct error *err)
{
	return error_set(
		err, ERROR_TIMEOUT,
		"timed out waiting for step %lld of run \"%s\" to become durable; the save "
		"goes on, and `ckpt status` shows how far it is",
		(long long)save->step, save->run);
}

const json_t *save_result(const ckpt_save *save)
{
	return save->done ? save->transfer.result : NULL;
}

int64_t ckpt_save_id(const ckpt_save *save)
{
	return save ? save->id : -1;
}

int ckpt_save_wait(ckpt_save *save, int64_t timeout_ms)
{
	struct error *err = api_error();
	if (!save)
		return error_set(err, ERROR_INVALID, "ckpt_save_wait: `save` is NULL");
	if (save->generation != process_generation())
		return error_set(
			err, ERROR_INVALID,
			"this save was started before a fork; only the parent can wait for it");

	struct deadline deadline = deadline_in(timeout_ms);
	pthread_mutex_lock(&save->mutex);
	while (!save->done && deadline_wait(deadline, &save->ended, &save->mutex))
		continue;
	pthread_mutex_unlock(&save->mutex);
	if (!save->done)
		return save_timeout(save, err);
	if (save->outcome.code == 0)
		return 0;
	save->reported = true;
	*err = save->outcome;
	return error_code(err);
}

int ckpt_client_wait(ckpt_client *client, int64_t timeout_ms)
{
	struct error *err = api_error();
	if (!client)
		return error_set(err, ERROR_INVALID, "ckpt_client_wait: `client` is NULL");
	int rc = save_settle(client, NULL, deadline_in(timeout_ms), err);
	return rc < 0 ? rc : saver_report(client_saver(client), err);
}
