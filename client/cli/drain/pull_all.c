/* ckpt pull --all. It deletes nothing, and changes neither the policy nor the tags of a run that
 * the store had before. */
#include "client/cli/drain/drain.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/remote/survey.h"
#include "proto/frame.h"
#include "proto/name.h"

/* One run on its way. */
struct arrival {
	struct drain *drain;
	ckpt_client *client; /* acts as the run's owner */
	const char *owner;
	const struct remote_run *there;
	const struct survey *survey;
	json_t *listing; /* or NULL */
	json_t *stored; /* the store's CHECKPOINTs of the run, in order; NULL if it lacks the run */
};

/* The policy of a run that is being restored. It keeps everything, whatever the node's default,
 * and after an interruption it tells the next restore that the run is unfinished. */
static json_t *restoring_policy(void)
{
	return json_pack("{s[{sssi}]}", "thin", "glob", "ckpt pull --all is unfinished", "keep",
			 INT32_MAX);
}

/* Takes `fields`. */
static int run_call(const struct arrival *self, const char *op, json_t *fields, json_t **reply,
		    struct error *err)
{
	json_t *request = json_pack("{ssss}", "op", op, "run", self->there->name);
	if (json_object_update_new(request, fields) < 0) {
		json_decref(request);
		return error_memory(err);
	}
	return client_call(self->client, request, client_deadline(self->client, 0), reply, err);
}

/* Sets `is_restoring` if the store lacks the run, or has only what an earlier restore left. */
static int run_prepare(struct arrival *self, bool *is_restoring, struct error *err)
{
	json_t *restoring = restoring_policy(), *reply = NULL;
	int rc = client_collect(self->client,
				json_pack("{ssss}", "op", "list", "run", self->there->name),
				client_deadline(self->client, 0), &self->stored, err);
	if (rc == 0 || rc == ERROR_NOT_FOUND)
		rc = run_call(self, "policy",
			      json_pack("{sO*}", "policy", rc < 0 ? restoring : NULL), &reply, err);
	*is_restoring = json_equal(json_object_get(reply, "policy"), restoring);
	json_decref(reply);
	json_decref(restoring);
	return rc;
}

static bool is_whole(const json_t *checkpoint)
{
	return field_flag(checkpoint, "complete") &&
	       (long long)json_array_size(json_object_get(checkpoint, "parts")) ==
		       field_integer(checkpoint, "ranks");
}

/* With `tags`, the checkpoint gets those in place of all that it has ever been pushed with. */
static int checkpoint_pull(const struct arrival *self, size_t index, json_t *tags,
			   struct error *err)
{
	json_t *checkpoint = survey_checkpoint(self->survey, index);
	struct id_name name = id_name(field_integer(checkpoint, "id"));
	struct transfer_order order = {
		.ref = { .run = self->there->name,
			 .which = name.text,
			 .remote = self->there->remote->address },
	};
	if (json_is_array(tags) && json_object_set(checkpoint, "tags", tags) < 0)
		return error_memory(err);

	/* The pull explains what is wrong with a damaged one, when it looks that up itself. */
	if (!field_flag(checkpoint, "damaged") && field_flag(checkpoint, "complete"))
		order.restores = json_array_get(self->survey->commits, index);
	return drain_transfer(self->drain, self->client, &order, NULL, err);
}

static int run_finish(const struct arrival *self, bool is_listed, struct error *err)
{
	const char *tag;
	json_t *id;
	int rc = 0;
	json_object_foreach(json_object_get(self->listing, "tagged"), tag, id)
		if (is_listed && (rc == 0 || rc == ERROR_NOT_FOUND))
			rc = run_call(self, "tag",
				      json_pack("{ssss}", "tag", tag, "which",
						id_name(json_integer_value(id)).text),
				      NULL, err);
	if (rc < 0 && rc != ERROR_NOT_FOUND)
		return rc;
	json_t *policy =
		is_listed ? json_object_get(self->listing, "policy") : survey_policy(self->survey);
	return run_call(self, "policy", json_pack("{sO?}", "policy", policy), NULL, err);
}

/* The newest goes first, so that a job that resumes too early still gets the right step. What is
 * newer than all that the listing names is from a later push that was interrupted, or from another
 * node, and comes too. */
static int checkpoints_pull(struct arrival *self, bool is_restoring, struct error *err)
{
	const json_t *listed = json_object_get(self->listing, "checkpoints");
	json_t *by_uuid = checkpoints_by_uuid(self->stored), *copies = survey_listed(self->survey);
	int rc = drain_check_same_run(self->stored, copies, err);
	size_t count = 0, met = 0, newer = 0;
	for (size_t i = self->survey->count; rc == 0 && i-- > 0;) {
		const json_t *each = survey_checkpoint(self->survey, i);
		const char *uuid = field_text(each, "uuid"); /* "" if its commit cannot be read */
		json_t *tags = json_object_get(listed, uuid);
		bool is_newer = !tags && met == 0 && field_flag(each, "complete") &&
				!field_flag(json_object_get(self->listing, "deleted"), uuid);
		met += tags != NULL;
		newer += is_newer;
		if (!tags && !is_newer && *uuid)
			continue;
		if (!is_whole(json_object_get(by_uuid, uuid)))
			rc = checkpoint_pull(self, i, tags, err);
		count += rc == 0;

		/* A run that has gone on here has a policy that may not want an old checkpoint. */
		if (rc == -ECANCELED)
			rc = 0;
		else if (rc == ERROR_DAMAGED || rc == ERROR_NOT_FOUND)
			rc = drain_go_on(self->drain, self->owner, self->there->name, rc, err);
	}
	json_decref(by_uuid);
	json_decref(copies);
	if (rc == 0 && met < json_object_size(listed))
		print_diagnostic("warning: run \"%s\" of %s: %zu of its checkpoints have been "
				 "deleted from the remote",
				 self->there->name, self->owner, json_object_size(listed) - met);
	drain_count_run(self->drain, self->owner, self->there->name, count);
	return rc == 0 && is_restoring ? run_finish(self, newer == 0, err) : rc;
}

/* One folder of the remote. */
struct visit {
	struct drain *drain;
	const char *owner; /* NULL for the top folder, where each run's commits say whose it is */
	bool has_users;	   /* the remote has users' folders */
	bool has_found;	   /* a run for the caller to pull */
};

static int owner_check_known(struct drain *drain, const char *owner, struct error *err)
{
	return request_call(drain->call,
			    json_pack("{ssso}", "op", "status", "owner", json_text(owner)), NULL,
			    err);
}

/* Whose a run in the top folder becomes, or NULL if it is not to be pulled. A user's own backup is
 * theirs under any name, as with a plain pull, unless an operator restores it for a known user. */
static const char *owner_choose(const struct visit *visit, const struct survey *survey)
{
	const json_t *status = visit->drain->status;
	const char *pusher = "", *user = field_text(status, "user");
	for (size_t i = survey->count; !*pusher && i-- > 0;)
		pusher = field_text(survey_checkpoint(survey, i), "owner");
	if (!field_flag(status, "is_operator"))
		return !visit->has_users || strcmp(pusher, user) == 0 ? user : NULL;
	if (field_present(status, "owner"))
		return strcmp(pusher, field_text(status, "owner")) == 0 ? pusher : NULL;
	return owner_check_known(visit->drain, pusher, &(struct error){ 0 }) == ERROR_INVALID
		       ? user
		       : pusher;
}

static int run_pull(const struct remote_run *there, struct survey *survey, void *context,
		    struct error *err)
{
	struct visit *visit = context;
	struct drain *drain = visit->drain;
	struct arrival self = { .drain = drain,
				.owner = visit->owner ? visit->owner : owner_choose(visit, survey),
				.there = there,
				.survey = survey };
	if (!self.owner)
		return 0;
	visit->has_found = true;
	bool is_restoring;
	int rc;
	if ((rc = client_open_as(drain->call->client, self.owner, &self.client, err)) == 0 &&
	    (rc = listing_read(there, &self.listing, err)) == 0 &&
	    (rc = run_prepare(&self, &is_restoring, err)) == 0)
		rc = checkpoints_pull(&self, is_restoring, err);
	json_decref(self.listing);
	json_decref(self.stored);
	ckpt_client_close(self.client);
	return drain_go_on(drain, self.owner, there->name, rc, err);
}

static int owner_pull(struct visit *visit, struct error *err)
{
	struct drain *drain = visit->drain;
	const char *address = drain_owner_address(drain, visit->owner);
	struct remote *remote = NULL;
	int rc = address ? owner_check_known(drain, visit->owner, err) : error_memory(err);
	if (rc == 0 &&
	    (rc = remote_open(address, client_deadline(drain->call->client, 0), &remote, err)) == 0)
		rc = survey_each_run(remote, false, run_pull, visit, err);
	remote_close(remote);
	visit->has_found = true;
	return remote_is_down(rc) ? rc : drain_go_on(drain, visit->owner, NULL, rc, err);
}

int drain_pull(struct invocation *call, struct error *err)
{
	if (options_exclusive(call, "all", "tag", err) < 0 ||
	    options_exclusive(call, "all", "follow", err) < 0)
		return error_code(err);
	struct drain drain;
	struct visit visit = { .drain = &drain };
	struct remote *remote = NULL;
	json_t *folders = NULL, *unused;
	int rc;
	if ((rc = drain_begin(&drain, call, err)) == 0 &&
	    (rc = remote_open(drain.address, client_deadline(call->client, 0), &remote, err)) == 0)
		rc = remote_list(remote, LIST_FOLDERS, "", "~", &folders, err);
	const char *folder, *only = field_text(drain.status, "owner");
	json_object_foreach(folders, folder, unused) {
		visit.owner = drain_folder_owner(&drain, folder);
		if (rc == 0 && !visit.owner)
			rc = error_memory(err);
		else if (rc == 0 && (!*only || strcmp(visit.owner, only) == 0))
			rc = owner_pull(&visit, err);
		visit.has_users = true;
	}
	visit.owner = NULL;
	if (rc == 0)
		rc = survey_each_run(remote, false, run_pull, &visit, err);
	if (rc == 0 && remote_is_missing(remote))
		rc = error_set(err, ERROR_NOT_FOUND,
			       "%s has no runs, since that folder does not exist", drain.address);
	else if (rc == 0 && !visit.has_found)
		rc = error_set(err, ERROR_NOT_FOUND, "%s has no runs%s%s", drain.address,
			       *only ? " of " : "", only);
	json_decref(folders);
	remote_close(remote);
	return drain_end(&drain, rc, err);
}
