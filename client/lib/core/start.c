#include "client/lib/core/start.h"

#include "client/lib/core/origin.h"
#include "client/lib/core/whereabouts.h"
#include "proto/field.h"
#include "proto/frame.h"

static int job_meet(ckpt_client *client, bool note, bool *known, struct error *err)
{
	json_t *reply = NULL;
	int rc = origin_job() ? client_call(client,
					    json_pack("{s:s,s:o,s:b}", "op", "job", "job",
						      json_text(origin_job()), "note", note),
					    client_deadline(client, 0), &reply, err)
			      : 0;
	*known = field_flag(reply, "known");
	json_decref(reply);
	return rc;
}

void start_note_job(ckpt_client *client)
{
	struct error ignored;
	bool known;
	job_meet(client, true, &known, &ignored);
}

/* A client that names no store takes the system service as soon as that is installed. */
static int check_hidden_store(ckpt_client *client, const char *run, struct error *err)
{
	struct ckpt_client_options options = { .size = sizeof(options),
					       .store = client_hidden_store(client),
					       .daemon_program =
						       client_options(client)->daemon_program };
	if (!options.store)
		return 0;
	ckpt_client *other = NULL;
	json_t *page = NULL;
	int rc = ckpt_client_open(&options, &other);
	if (rc < 0)
		*err = *api_error();
	else
		rc = client_call(other, json_pack("{s:s,s:s}", "op", "list", "run", run),
				 client_deadline(client, 0), &page, err);
	bool has_run = json_array_size(json_object_get(page, "items")) > 0;
	json_decref(page);
	ckpt_client_close(other);
	if (has_run)
		return error_set(
			err, ERROR_CONFLICT,
			"the system service has no run \"%s\", but your own store %s has. To go "
			"on there, set CKPT_STORE to that folder; to move the run, `ckpt push` "
			"it from there and `ckpt pull` it; to begin again, pass restart=True",
			run, options.store);
	if (rc < 0 && rc != ERROR_NOT_FOUND)
		return error_prefix(
			err,
			"cannot tell whether run \"%s\" is in your own store %s; move that "
			"folder away, or pass restart=True to start at step 0",
			run, options.store);
	return 0;
}

int start_check(ckpt_client *client, const char *run, struct error *err)
{
	if (client_check_lasting(client, err) < 0)
		return error_code(err);
	bool known = true;
	int rc = origin_is_requeued() && !client_mirror(client)
			 ? job_meet(client, false, &known, err)
			 : 0;
	if (rc < 0 && rc != ERROR_UNSUPPORTED)
		return rc;
	if (!known)
		return error_set(
			err, ERROR_CONFLICT,
			"Slurm has requeued this job, and run \"%s\" has no checkpoint on this "
			"node, where the job has not run before. Run it on the node that has "
			"them, or begin again with restart=True. Set CKPT_MIRROR, and a job "
			"resumes on any node",
			run);
	if (!client_mirror(client) && whereabouts_check(client, run, err) < 0)
		return error_code(err);
	start_note_job(client);
	return check_hidden_store(client, run, err);
}
