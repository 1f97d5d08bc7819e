/* Makes, ends and waits for one save. */
#include "client/lib/save/save_handle.h"

#include "client/lib/core/process.h"
#include "proto/field.h"

#include <stdlib.h>

int save_new(const json_t *description, const struct layout *layout, ckpt_save **save,
	     struct error *err)
{
	ckpt_save *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	made->references = 1;
	made->generation = process_generation();
	pthread_mutex_init(&made->mutex, NULL);
	pthread_cond_init(&made->ended, NULL);

	int rc = submission_open(&made->submission, description, layout, err);
	if (rc < 0) {
		ckpt_save_free(made);
		return rc;
	}
	made->run = json_string_value(json_object_get(made->submission.description, "run"));
	*save = made;
	return 0;
}

void ckpt_save_free(ckpt_save *save)
{
	if (!save || save->generation != process_generation() || --save->references > 0)
		return;
	submission_close(&save->submission);
	pthread_cond_destroy(&save->ended);
	pthread_mutex_destroy(&save->mutex);
	free(save);
}

int save_stage(ckpt_save *save, struct channel *channel, const struct save_input *input,
	       struct deadline deadline, struct error *err)
{
	int rc = submission_stage(&save->submission, channel, input, deadline, err);
	save->id = json_integer_value(json_object_get(save->submission.description, "id"));
	save->step = json_integer_value(json_object_get(save->submission.description, "step"));
	save->is_history =
		field_present(json_object_get(save->submission.description, "lineage"), "position");
	return rc;
}

void save_end(ckpt_save *save, const struct error *outcome)
{
	buffer_free(&save->submission.layout);
	pthread_mutex_lock(&save->mutex);
	save->outcome = *outcome;
	save->done = true;
	pthread_cond_broadcast(&save->ended);
	pthread_mutex_unlock(&save->mutex);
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
	return save->done ? save->submission.result : NULL;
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
