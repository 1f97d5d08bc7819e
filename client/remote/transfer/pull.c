/* Pulls a checkpoint: each part is an ordinary save, under the id and UUID that it had. */
#include "client/lib/save/save.h"
#include "client/remote/lookup.h"
#include "client/remote/tags.h"
#include "client/remote/transfer/fetch.h"
#include "client/remote/transfer/transfer.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/name.h"
#include "proto/rules/annotation.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

struct pull {
	const struct transfer_order *order;
	ckpt_client *client;
	struct remote_run run;
	json_t *commit, *checkpoint; /* on the remote */
	json_t *description;	     /* for the saves */
	json_t *local;		     /* what the store has of it, or NULL */
	uint64_t done_bytes;
	bool was_local;
	bool rotten; /* the remote's bytes have failed their check */
	json_t *passed_over;

	struct fetch fetch;
	struct part_object part;
	struct span left; /* fetched, and not yet handed over */
};

static int stream_fill(void *context, uint64_t offset, uint8_t *out, uint64_t size,
		       struct error *err)
{
	struct pull *pull = context;
	int rc = 0;
	if (offset == 0) {
		struct stream_read all = { .size_bytes = pull->part.stream_bytes };
		pull->left.size = 0;
		rc = fetch_begin(&pull->fetch, &pull->part, &all, 1, err);
	}
	for (uint64_t done = 0, at; rc == 0 && done < size;) {
		if (pull->left.size == 0 &&
		    (rc = fetch_next(&pull->fetch, &at, &pull->left, err)) < 0)
			break;
		size_t taken = MIN(size - done, pull->left.size);
		memcpy(out + done, pull->left.bytes, taken);
		pull->left = (struct span){ pull->left.bytes + taken, pull->left.size - taken };
		done += taken;
	}
	const struct progress *progress = &pull->order->progress;
	if (rc == 0 && progress->report)
		progress->report(progress->context, pull->done_bytes + offset + size,
				 (uint64_t)field_integer(pull->checkpoint, "logical_bytes"));
	return rc;
}

static int part_pull(struct pull *pull, uint32_t rank, struct error *err)
{
	const json_t *named = json_array_get(json_object_get(pull->commit, "parts"), rank);
	pull->part = (struct part_object){ 0 };
	part_name_parse(field_text(named, "name"), &pull->part.name);
	struct layout layout = { 0 };
	struct save_input input = {
		.layout = &layout, .fill = stream_fill, .context = pull, .one_shot = true
	};
	int rc = json_object_set_new(pull->description, "rank", json_integer(rank)) < 0
			 ? error_memory(err)
			 : part_object_read_header(&pull->run, &pull->part, err);
	if (rc == 0 && (rc = fetch_layout(&pull->run, &pull->part, &layout, NULL, err)) == 0)
		rc = save_start(pull->client, pull->description, &input, pull->run.remote->deadline,
				NULL, err);
	pull->rotten = rc == ERROR_DAMAGED;
	pull->done_bytes += layout.stream_bytes;
	pull->fetch.downloaded_bytes += part_object_head_bytes(&pull->part);
	fetch_end(&pull->fetch);
	layout_free(&layout);
	part_object_free(&pull->part);
	return rc;
}

static int local_look(struct pull *pull, struct error *err)
{
	struct id_name name = id_name(field_integer(pull->checkpoint, "id"));
	const char *which = name.text;
	struct source_ref ref = { .run = pull->run.name, .which = which };
	struct channel channel;
	channel_open(&channel, pull->client);
	int rc = pin_open(&channel, &ref, pull->run.remote->deadline, err);
	json_decref(pull->local);
	pull->local = json_incref(channel.pinned);
	channel_close(&channel);
	if (rc < 0)
		return rc == ERROR_NOT_FOUND ? 0 : rc;
	if (strcmp(field_text(pull->local, "uuid"), field_text(pull->checkpoint, "uuid")) != 0)
		return error_set(
			err, ERROR_CONFLICT,
			"%s@%s in the store belongs to another checkpoint, of step %lld: two "
			"histories share the run's name; pull into another store, or remove "
			"that one",
			pull->run.name, which, field_integer(pull->local, "step"));
	if (field_flag(pull->local, "damaged"))
		return error_set(err, ERROR_DAMAGED,
				 "the store's own copy is damaged; run `ckpt rm %s@%s --local`, "
				 "and pull again",
				 pull->run.name, which);
	return 0;
}

static int description_make(struct pull *pull, struct error *err)
{
	json_t *tags = json_copy(json_object_get(pull->checkpoint, "tags"));
	pull->description = json_copy(pull->checkpoint);
	if (json_object_set_new(pull->description, "tags", tags) < 0)
		return error_memory(err);
	/* With no lineage at all, the daemon would take the copy for a new save and give it one. */
	if (json_object_update_missing_new(pull->description, json_pack("{s:{}}", "lineage")) < 0)
		return error_memory(err);
	/* The daemon would make it the run's, and a remote must not choose what a store deletes. */
	json_object_del(pull->description, "policy");
	for (size_t i = 0; i < pull->order->tag_count; i++) {
		int rc = tag_check(pull->order->tags[i], err);
		if (rc < 0)
			return rc;
		if (json_array_append_new(tags, json_string(pull->order->tags[i])) < 0)
			return error_memory(err);
	}
	return 0;
}

/* Takes `fields`. */
static int local_change(const struct pull *pull, const char *op, json_t *fields, struct error *err)
{
	struct id_name name = id_name(field_integer(pull->checkpoint, "id"));
	const char *which = name.text;
	json_t *request = json_pack("{s:s,s:s,s:s,s:b}", "op", op, "run", pull->run.name, "which",
				    which, "local", true);
	if (json_object_update_new(request, fields) < 0) {
		json_decref(request);
		return error_memory(err);
	}
	return client_call(pull->client, request, pull->run.remote->deadline, NULL, err);
}

/* What no save has brought: tags and annotations for parts that were there, and the word that the
 * rest exists. */
static int local_amend(const struct pull *pull, struct error *err)
{
	size_t index;
	json_t *tag;
	int rc = 0;
	json_array_foreach(json_object_get(pull->description, "tags"), index, tag)
		if (rc == 0 && json_is_string(tag) &&
		    tags_find(pull->local, json_string_value(tag)) < 0)
			rc = local_change(pull, "tag", json_pack("{s:O}", "tag", tag), err);
	json_t *later = json_object();
	if (rc == 0 && annotations_lag(pull->local, pull->checkpoint) &&
	    (rc = annotations_merge(later, pull->checkpoint, err)) == 0)
		rc = local_change(pull, "annotate", json_incref(later), err);
	json_decref(later);
	if (rc < 0 || field_flag(pull->local, "complete"))
		return rc;
	return local_change(pull, "complete",
			    json_pack("{s:I,s:s,s:b}", "id", field_integer(pull->checkpoint, "id"),
				      "uuid", field_text(pull->checkpoint, "uuid"), "nan",
				      field_integer(pull->checkpoint, "nan_count") > 0),
			    err);
}

static int local_check_kept(const struct pull *pull, uint32_t rank, struct error *err)
{
	if (checkpoint_has_part(pull->local, rank))
		return 0;
	return error_set(
		err, pull->order->restores ? -ECANCELED : ERROR_BUSY,
		"the policy of run \"%s\" deleted step %lld as soon as it arrived; pull it "
		"with --tag to keep it",
		pull->run.name, field_integer(pull->checkpoint, "step"));
}

/* A pull is how one gets back what thinning took, and it skips the parts that are there. */
static int local_check_whole(const struct pull *pull, struct error *err)
{
	if (!field_flag(pull->local, "thinned") || field_flag(pull->checkpoint, "thinned"))
		return 0;
	return error_set(err, ERROR_BUSY,
			 "the store's copy of %s@%lld is thinned, and the remote's is not; run "
			 "`ckpt rm %s@id:%lld --local`, and pull it with --tag to keep it whole",
			 pull->run.name, field_integer(pull->local, "step"), pull->run.name,
			 field_integer(pull->local, "id"));
}

static int checkpoint_pull(struct pull *pull, struct error *err)
{
	const struct transfer_order *order = pull->order;
	int rc;
	pull->checkpoint = json_object_get(pull->commit, "checkpoint");
	if ((rc = transfer_check(order, pull->checkpoint, err)) < 0 ||
	    (rc = description_make(pull, err)) < 0 || (rc = local_look(pull, err)) < 0)
		return rc;

	pull->was_local = pull->local;
	uint32_t ranks = (uint32_t)field_integer(pull->checkpoint, "ranks");
	for (uint32_t rank = 0; rc == 0 && rank < ranks; rank++)
		if (transfer_wants(order, rank) && !checkpoint_has_part(pull->local, rank) &&
		    (rc = part_pull(pull, rank, err)) == 0 && (rc = local_look(pull, err)) == 0)
			rc = local_check_kept(pull, rank, err);
	if (rc == 0 && (rc = local_amend(pull, err)) == 0 && (rc = local_look(pull, err)) == 0)
		rc = local_check_kept(pull, order->options.one_rank ? order->options.rank : 0, err);
	return rc < 0 ? rc : local_check_whole(pull, err);
}

/* Takes back the parts that did arrive, and turns to the checkpoint before. `err` has the damage.
 */
static int pull_go_back(struct pull *pull, struct error *err)
{
	struct error damage = *err;
	error_format_prefix(&damage, "%s@%lld", pull->run.name,
			    field_integer(pull->checkpoint, "step"));
	int rc = pull->local && !pull->was_local
			 ? local_change(pull, "remove", json_pack("{s:b}", "force", true), err)
			 : 0;
	if (rc < 0 && rc != ERROR_NOT_FOUND)
		return rc;
	json_t *before;
	rc = lookup_healthy_before(&pull->run, checkpoint_place(pull->checkpoint), &before, err);
	if (rc == ERROR_NOT_FOUND)
		return error_set(err, ERROR_DAMAGED, "no checkpoint is sound; the oldest, %s",
				 damage.message);
	if (rc < 0)
		return rc;
	json_decref(pull->commit);
	json_decref(pull->description);
	pull->commit = before;
	pull->description = NULL;
	pull->rotten = false;
	pull->done_bytes = 0;
	return json_array_append_new(pull->passed_over, json_text(damage.message)) < 0
		       ? error_memory(err)
		       : 0;
}

/* A remote does not remember damage, so "healthy" is known only by reading. Ranks that each pull
 * their own part would not go back together. */
static int pull_run(struct pull *pull, struct error *err)
{
	const struct transfer_order *order = pull->order;
	const char *which = order->ref.which;
	bool may_go_back = which && strcmp(which, "healthy") == 0 && !order->options.one_rank &&
			   !order->options.uuid;
	pull->commit = json_incref(order->restores);
	int rc = pull->commit ? 0 : lookup_commit(&pull->run, which, false, &pull->commit, err);
	while (rc == 0 && (rc = checkpoint_pull(pull, err)) < 0 && pull->rotten && may_go_back)
		rc = pull_go_back(pull, err);
	return rc;
}

int pull_checkpoint(ckpt_client *client, const struct transfer_order *order, json_t **result,
		    struct error *err)
{
	struct pull pull = { .order = order, .client = client, .passed_over = json_array() };
	struct remote *remote = NULL;
	int rc;
	if ((rc = remote_open(order->ref.remote, client_deadline(client, order->options.timeout_ms),
			      &remote, err)) == 0 &&
	    (rc = remote_run_init(&pull.run, remote, order->ref.run, err)) == 0) {
		fetch_open(&pull.fetch, client, &pull.run);
		pull.fetch.uses_store = true;
		rc = pull_run(&pull, err);
		if (rc == 0)
			rc = transfer_result(pull.local, pull.fetch.downloaded_bytes, result, err);
		if (rc == 0)
			json_object_set(*result, "passed_over", pull.passed_over);
		fetch_close(&pull.fetch);
	}
	json_decref(pull.commit);
	json_decref(pull.description);
	json_decref(pull.local);
	json_decref(pull.passed_over);
	remote_close(remote);
	return rc;
}
