/* ckpt push --all. It pins one checkpoint at a time, and deletes nothing on the remote. */
#include "client/cli/drain/drain.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/lib/read/pin.h"
#include "client/remote/lookup.h"
#include "client/remote/tags.h"
#include "proto/name.h"

#include <sys/param.h>

/* One run on its way. */
struct departure {
	struct drain *drain;
	const char *owner;
	struct remote_run there;
	struct transfer_order order;
	json_t *copies; /* what the remote had at the start, by UUID */
	json_t *listing;
};

/* A tag is all that may keep a checkpoint from a prune of the remote, so it has to be there too. */
static bool is_copied(const struct departure *self, const json_t *checkpoint)
{
	const json_t *copy = json_object_get(self->copies, field_text(checkpoint, "uuid")), *tag;
	bool is_same =
		copy && !field_flag(copy, "damaged") &&
		json_equal(json_object_get(copy, "metrics"),
			   json_object_get(checkpoint, "metrics")) &&
		json_equal(json_object_get(copy, "meta"), json_object_get(checkpoint, "meta"));
	size_t index;
	json_array_foreach(json_object_get(checkpoint, "tags"), index, tag)
		is_same &= tags_find(copy, json_string_value(tag)) >= 0;
	return is_same;
}

/* Asks the daemon what each tag names that several checkpoints have. */
static int tagged_note(struct departure *self, struct error *err)
{
	ckpt_client *client = self->drain->call->client;
	json_t *seen = json_object(), *tagged = json_object_get(self->listing, "tagged"), *tags,
	       *tag;
	struct source_ref ref = { .run = self->there.name, .owner = self->order.ref.owner };
	const char *uuid;
	size_t index;
	int rc = 0;
	json_object_foreach(json_object_get(self->listing, "checkpoints"), uuid, tags)
		json_array_foreach(tags, index, tag) {
			ref.which = json_string_value(tag);
			bool is_repeated = json_object_get(seen, ref.which);
			json_object_set(seen, ref.which, json_true());
			if (rc < 0 || !is_repeated || json_object_get(tagged, ref.which))
				continue;
			struct channel channel;
			channel_open(&channel, client);
			if ((rc = pin_open(&channel, &ref, client_deadline(client, 0), err)) == 0)
				json_object_set(tagged, ref.which,
						json_object_get(channel.pinned, "id"));
			rc = rc == ERROR_NOT_FOUND ? 0 : rc;
			channel_close(&channel);
		}
	json_decref(seen);
	return rc;
}

static int checkpoint_push(struct departure *self, const json_t *checkpoint, bool is_newest,
			   struct error *err)
{
	struct id_name name = id_name(field_integer(checkpoint, "id"));
	json_t *pushed = NULL;
	int rc = 0;

	/* The newest is always pushed, since its commit carries the run's policy. If a running job
	 * has replaced it meanwhile, its successor goes instead. */
	struct transfer_order order = self->order;
	order.ref.which = name.text;
	if (is_newest || !is_copied(self, checkpoint))
		rc = drain_transfer(self->drain, self->drain->call->client, &order, &pushed, err);
	order.ref.which = "latest";
	if (rc == ERROR_NOT_FOUND && is_newest)
		rc = drain_transfer(self->drain, self->drain->call->client, &order, &pushed, err);
	checkpoint = pushed ? pushed : checkpoint;
	if (rc == 0 && json_object_set(json_object_get(self->listing, "checkpoints"),
				       field_text(checkpoint, "uuid"),
				       json_object_get(checkpoint, "tags")) < 0)
		rc = error_memory(err);
	json_decref(pushed);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

/* The oldest goes first, so that each can share with the one before it. */
static int checkpoints_push(struct departure *self, const json_t *checkpoints, struct error *err)
{
	struct drain *drain = self->drain;
	size_t end = json_array_size(checkpoints), failures = json_array_size(drain->failures);
	while (end > 0 && !field_flag(json_array_get(checkpoints, end - 1), "complete"))
		end--;
	for (size_t i = 0; i < end; i++) {
		const json_t *each = json_array_get(checkpoints, i);
		int rc = field_flag(each, "complete")
				 ? checkpoint_push(self, each, i + 1 == end, err)
				 : 0;

		/* Two histories must not be mixed, even where their ids differ. */
		if (rc == ERROR_CONFLICT || remote_is_down(rc))
			return rc;
		if ((rc = drain_go_on(drain, self->owner, self->there.name, rc, err)) < 0)
			return rc;
	}

	/* After a failure the last listing stands. It may name an earlier copy of what failed. */
	size_t count = json_object_size(json_object_get(self->listing, "checkpoints"));
	drain_count_run(drain, self->owner, self->there.name, count);
	if (count == 0 || json_array_size(drain->failures) > failures)
		return 0;

	/* A copy that the store lacks was deleted here, unless another node saved it. */
	const char *uuid, *host = field_text(json_array_get(checkpoints, end - 1), "host");
	json_t *copy;
	json_object_foreach(self->copies, uuid, copy)
		if (!json_object_get(json_object_get(self->listing, "checkpoints"), uuid) &&
		    strcmp(field_text(copy, "host"), host) == 0)
			json_object_set(json_object_get(self->listing, "deleted"), uuid,
					json_true());
	int rc = tagged_note(self, err);
	return rc < 0 ? rc : listing_write(&self->there, self->listing, err);
}

/* Between two backups, a run may replace all its checkpoints. The listing then keeps the earlier
 * ones out of a restore. */
static bool has_gone_past(const json_t *stored, const json_t *copies)
{
	long long lowest_id = INT64_MAX, highest_copy_id = 0;
	size_t index;
	json_t *each;
	json_array_foreach(stored, index, each)
		lowest_id = MIN(lowest_id, field_integer(each, "id"));
	json_array_foreach(copies, index, each)
		highest_copy_id = MAX(highest_copy_id, field_integer(each, "id"));
	return lowest_id > highest_copy_id;
}

static int run_push(struct drain *drain, const json_t *run, struct error *err)
{
	struct invocation *call = drain->call;
	const char *name = field_text(run, "run"), *owner = field_text(run, "owner");
	char uid[24];
	snprintf(uid, sizeof(uid), "%lld", field_integer(run, "uid"));
	bool is_own = strcmp(owner, field_text(drain->status, "user")) == 0;
	const char *address = is_own ? drain->address : drain_owner_address(drain, owner);
	struct departure self = {
		drain,
		owner,
		.order = { .ref = { .run = name, .remote = address, .owner = uid },
			   .parts = true,
			   .commit = true },
	};
	struct remote *remote = NULL;
	json_t *checkpoints = NULL, *policy = NULL, *copies = NULL;
	int rc = address ? request_checkpoints(call, run, &checkpoints, err) : error_memory(err);
	if (rc < 0 ||
	    (rc = request_call(call,
			       json_pack("{ssssss}", "op", "policy", "run", name, "owner", uid),
			       &policy, err)) < 0 ||
	    (rc = remote_open(address, client_deadline(call->client, 0), &remote, err)) < 0 ||
	    (rc = remote_run_init(&self.there, remote, name, err)) < 0 ||
	    ((rc = lookup_checkpoints(&self.there, &copies, err)) < 0 && rc != ERROR_NOT_FOUND) ||
	    (!has_gone_past(checkpoints, copies) &&
	     (rc = drain_check_same_run(checkpoints, copies, err)) < 0))
		goto out;

	/* An operator's default is about this node's disk, and does not travel. */
	bool has_policy = strcmp(field_text(policy, "source"), "run") == 0;
	self.copies = checkpoints_by_uuid(copies);
	self.listing = json_pack("{sO?s{}s{}s{}}", "policy",
				 has_policy ? json_object_get(policy, "policy") : NULL,
				 "checkpoints", "tagged", "deleted");
	rc = self.listing ? checkpoints_push(&self, checkpoints, err) : error_memory(err);
out:
	json_decref(self.copies);
	json_decref(self.listing);
	json_decref(checkpoints);
	json_decref(policy);
	json_decref(copies);
	remote_close(remote);
	return drain_go_on(drain, owner, name, rc == ERROR_NOT_FOUND ? 0 : rc, err);
}

/* A user's folder is a remote of its own, and a remote makes only the last name of its path. A
 * passing object has REMOTE itself made, as durably and privately as a push makes it. */
static int folder_make(struct drain *drain, struct error *err)
{
	struct remote *remote = NULL;
	json_t *empty = json_object();
	int rc = remote_open(drain->address, client_deadline(drain->call->client, 0), &remote, err);
	if (rc == 0 && remote_is_missing(remote) &&
	    (rc = document_write(remote, "made", "CKPTLIST", empty, 0, err)) == 0 &&
	    (rc = remote->ops->remove(remote, "made", err)) == 0)
		print_diagnostic("note: made the folder %s, which did not exist", drain->address);
	json_decref(empty);
	remote_close(remote);
	return rc;
}

int drain_push(struct invocation *call, struct error *err)
{
	if (options_exclusive(call, "all", "force", err) < 0 ||
	    options_exclusive(call, "all", "no-commit", err) < 0)
		return error_code(err);
	struct drain drain;
	json_t *runs = NULL;
	int rc;
	if ((rc = drain_begin(&drain, call, err)) == 0 &&
	    (rc = request_runs(call, &runs, err)) == 0)
		rc = folder_make(&drain, err);
	for (size_t i = 0; rc == 0 && i < json_array_size(runs); i++)
		rc = run_push(&drain, json_array_get(runs, i), err);
	json_decref(runs);
	return drain_end(&drain, rc, err);
}
