/* Starts a save, through the client's saver or at once, and waits for a client's saves. */
#include "client/lib/core/extra.h"
#include "client/lib/core/lineage.h"
#include "client/lib/save/saver.h"
#include "proto/field.h"
#include "proto/limits.h"

#include <sys/param.h>

/* The largest window that save_at_once asks for. It is large enough to keep the daemon's workers
 * busy, and no larger, since the window is used once and the first touch of each page is slow. */
#define ONE_SHOT_RING_BYTES (64 * MIB)

static int save_at_once(ckpt_client *client, ckpt_save *save, const struct save_input *input,
			struct deadline deadline, struct error *err)
{
	struct channel channel;
	channel_open(&channel, client);
	save->submission.guest = true;
	save->submission.limit_bytes = MIN(ONE_SHOT_RING_BYTES, client_staging_bytes(client));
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

	/* A description that has a lineage is that of a copy, as in a pull, and of no new save. */
	const struct extra *mirror = NULL;
	if (rc == 0 && !field_present(description, "lineage") &&
	    (rc = client_check_lasting(client, err)) == 0)
		rc = extra_for_mirror(client, &mirror, err);
	if (rc == 0 && mirror)
		rc = mirror->mirror_before_save(client, made->run, made->submission.description,
						input->one_shot, err);
	if (rc == 0 && input->one_shot)
		rc = save_at_once(client, made, input, deadline, err);
	else if (rc == 0)
		rc = saver_submit(saver, made, input, deadline, err);
	if (rc == 0 && input->one_shot)
		saver_note_result(saver, made);
	lineage_note_save(input->lineage, rc == 0 ? made : NULL);
	if (rc == 0 && mirror)
		mirror->mirror_after_save(client, made->run, made->id, input->one_shot);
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

int64_t save_highest_open_id(ckpt_client *client, const char *run)
{
	struct saver *saver = client_saver(client);
	return saver ? saver_highest_open_id(saver, run) : 0;
}

int ckpt_client_settle(ckpt_client *client, int64_t timeout_ms)
{
	struct error *err = api_error();
	if (!client)
		return error_set(err, ERROR_INVALID, "the client is NULL");
	int rc = save_settle(client, NULL, deadline_in(timeout_ms), err);
	return rc < 0 ? rc : saver_report(client_saver(client), err);
}

int ckpt_mirror_wait(ckpt_client *client, const struct ckpt_mirror_options *options,
		     int64_t timeout_ms)
{
	const struct extra *mirror = NULL;
	int rc = client ? extra_for_mirror(client, &mirror, api_error())
			: error_set(api_error(), ERROR_INVALID, "the client is NULL");
	return mirror ? mirror->mirror_wait(client, options, timeout_ms) : rc;
}

int ckpt_mirror_notice(ckpt_client *client)
{
	const struct extra *mirror = NULL;
	if (client)
		extra_for_mirror(client, &mirror, api_error());
	return mirror ? mirror->mirror_notice(client) : 0;
}

int ckpt_client_wait(ckpt_client *client, int64_t timeout_ms)
{
	int64_t began_ms = clock_monotonic_ms();
	int rc = ckpt_client_settle(client, timeout_ms);
	int64_t left_ms =
		timeout_ms < 0 ? -1 : MAX(0, timeout_ms - (clock_monotonic_ms() - began_ms));
	return rc < 0 ? rc : ckpt_mirror_wait(client, NULL, left_ms);
}

int ckpt_client_check_policy(ckpt_client *client)
{
	struct error *err = api_error();
	if (!client)
		return error_set(err, ERROR_INVALID, "ckpt_client_check_policy: `client` is NULL");
	struct saver *saver = client_saver(client);
	return saver ? saver_report_prune(saver, err) : error_memory(err);
}
