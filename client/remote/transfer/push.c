/* Pushes a checkpoint. The size of every record is learnt first, so a part's object is an array of
 * bytes that any thread can produce any range of, as often as a backend needs, in constant memory.
 */
#include "client/lib/read/pin.h"
#include "client/remote/attempt.h"
#include "client/remote/marks.h"
#include "client/remote/part_object.h"
#include "client/remote/revise.h"
#include "client/remote/survey.h"
#include "client/remote/tags.h"
#include "client/remote/transfer/share.h"
#include "client/remote/transfer/transfer.h"
#include "proto/field.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#define PUSH_TRIES 5

/* With more, a commit could be too large if it named each rank's sources. */
#define SHARING_RANKS_MAX 8192

/* Beside a trainer, the most that a thread does between two chances to pause: about one chunk. */
#define STEP_BYTES (512 * KIB)

/* One uploading thread's source of records, and the range of them that it has at hand. */
struct feeder {
	struct records records;
	struct buffer bases;
	const uint8_t *bytes;
	uint64_t from, to;
};

struct push {
	const struct transfer_order *order;
	struct deadline deadline;
	struct channel control; /* holds the pin throughout */
	struct remote_run run;
	struct feeder feeders[REMOTE_THREADS];
	uint64_t step_bytes;
	bool makes_folder;
	json_t *policy;
	json_t *uploaded; /* the names of the parts that this push has made */

	json_t *newest;		 /* the CHECKPOINT with the remote's highest id, or NULL */
	struct attempt previous; /* opened on that, if the parts may share with it */
	struct channel base_pin;

	struct part_object part; /* that is being sent */
	struct buffer header;

	pthread_mutex_t mutex; /* guards the counts, and the making of windows */
	uint64_t sent_bytes, expected_bytes;
};

static int chunks_fetch(struct push *push, struct error *err)
{
	struct buffer *chunks = &push->part.chunks;
	for (uint64_t have = 0, total = 1; have < total;) {
		json_t *reply;
		int rc = channel_call(&push->control,
				      json_pack("{s:s,s:i,s:I}", "op", "chunks", "rank",
						(int)push->part.name.rank, "first",
						(json_int_t)have),
				      push->deadline, &reply, chunks, err);
		if (rc < 0)
			return rc;
		total = (uint64_t)field_integer(reply, "chunks");
		json_decref(reply);
		if (have < total && BUFFER_COUNT(chunks, struct chunk_entry) == have)
			return error_set(err, -EPROTO, "the daemon lists no chunks");
		have = BUFFER_COUNT(chunks, struct chunk_entry);
	}
	return 0;
}

static int head_make(struct push *push, struct error *err)
{
	struct part_object *part = &push->part;
	json_t *reply;
	int rc = channel_call(&push->control,
			      json_pack("{s:s,s:i}", "op", "layout", "rank", (int)part->name.rank),
			      push->deadline, &reply, &part->contents, err);
	if (rc < 0)
		return rc;
	part->layout_bytes = (uint64_t)field_integer(reply, "layout_bytes");
	json_decref(reply);
	struct sharer sharer = { &push->order->ref, &push->previous, &push->feeders[0].records,
				 &push->base_pin };
	if ((rc = chunks_fetch(push, err)) < 0 ||
	    (rc = part_object_seal(part, &push->header, err)) < 0 ||
	    (rc = share_part(&sharer, part, err)) < 0)
		return rc;
	return part->source_count ? part_object_seal(part, &push->header, err) : 0;
}

/* As many of the records in [from, to) as a window has room for. */
static int feeder_load(struct feeder *feeder, const struct part_object *part, uint64_t from,
		       uint64_t to, struct error *err)
{
	struct chunk_mark first = part_object_find_record(part, from), end = first;
	feeder->bases.size = 0;
	while (end.record_at < to && end.index - first.index < CHUNK_ENTRIES_MAX &&
	       part_object_next(part, end).record_at - first.record_at <= RECORDS_WINDOW_BYTES) {
		struct chunk_link chain[CHUNK_CHAIN_MAX] = { 0 };
		part_object_chain(part, end, chain);
		buffer_put(&feeder->bases, chain[1].digest, SHA256_BYTES);
		end = part_object_next(part, end);
	}
	if (feeder->bases.failed)
		return error_memory(err);
	struct chunk_run run = {
		.first = first.index,
		.entries = part_object_entry(part, first.index),
		.count = end.index - first.index,
		.record_bytes = end.record_at - first.record_at,
		.bases = feeder->bases.data,
	};
	int rc = records_get(&feeder->records, part->name.rank, &run, &feeder->bytes, err);
	feeder->from = first.record_at;
	feeder->to = rc < 0 ? 0 : end.record_at;
	return rc;
}

/* One at a time, since faulting a window in cannot be paused. */
static int feeder_prepare(struct push *push, struct feeder *feeder, struct error *err)
{
	if (feeder->records.channel.window.bytes)
		return 0;
	uint8_t *room;
	pthread_mutex_lock(&push->mutex);
	int rc = records_room(&feeder->records, &room, err);
	pthread_mutex_unlock(&push->mutex);
	return rc;
}

static int object_view(void *context, uint32_t thread, uint64_t offset, uint64_t most,
		       struct span *span, struct error *err)
{
	struct push *push = context;
	const struct buffer *head[] = { &push->header, &push->part.contents, &push->part.chunks,
					&push->part.links };
	for (size_t i = 0; i < sizeof(head) / sizeof(*head); offset -= head[i++]->size)
		if (offset < head[i]->size) {
			*span = (struct span){ head[i]->data + offset,
					       MIN(most, head[i]->size - offset) };
			return 0;
		}

	struct feeder *feeder = &push->feeders[thread];
	if (feeder_prepare(push, feeder, err) < 0)
		return error_code(err);
	if (offset < feeder->from || offset >= feeder->to) {
		if (feeder_load(feeder, &push->part, offset, offset + most, err) < 0)
			return error_code(err);
	}
	most = MIN(most, push->step_bytes);
	*span = (struct span){ feeder->bytes + (offset - feeder->from),
			       MIN(most, feeder->to - offset) };
	return 0;
}

static void object_sent(void *context, uint64_t size_bytes)
{
	struct push *push = context;
	const struct progress *progress = &push->order->progress;
	pthread_mutex_lock(&push->mutex);
	push->sent_bytes += size_bytes;
	if (progress->report)
		progress->report(progress->context, push->sent_bytes, push->expected_bytes);
	pthread_mutex_unlock(&push->mutex);
}

/* `parts_left`, this one among them, are taken to be alike. */
static int part_upload(struct push *push, struct attempt *attempt, uint32_t rank,
		       uint32_t parts_left, struct error *err)
{
	struct part_object *part = &push->part;
	*part = (struct part_object){ .ranks = attempt->ranks };
	for (size_t i = 0; i < REMOTE_THREADS; i++)
		push->feeders[i].to = 0;
	int rc;
	if ((rc = attempt_name_part(attempt, rank, &part->name, err)) == 0 &&
	    (rc = head_make(push, err)) == 0) {
		struct upload upload = {
			.size_bytes = part_object_bytes(part),
			.step_bytes = push->step_bytes,
			.view = object_view,
			.sent = object_sent,
			.context = push,
		};
		struct object_key name = part_name_text(&part->name);
		push->expected_bytes = push->sent_bytes + parts_left * upload.size_bytes;
		rc = push->run.remote->ops->put(
			push->run.remote, object_key(&push->run, SECTION_OF_PARTS, name.text).text,
			&upload, err);
		attempt->arrivals[rank].name = part->name;
		attempt->arrivals[rank].is_committed = false;
		attempt->arrivals[rank].size_bytes = upload.size_bytes;
		json_object_set_new(push->uploaded, name.text, json_true());
	}
	part_object_free(part);
	buffer_free(&push->header);
	return rc;
}

static bool needs_upload(const struct push *push, const struct attempt *attempt, uint32_t rank)
{
	const struct part_name *name = &attempt->arrivals[rank].name;
	const json_t *named = json_array_get(json_object_get(attempt->commit, "parts"), rank);
	bool replaces =
		push->order->force || (push->order->unshares && field_present(named, "sources"));
	return push->order->parts && transfer_wants(push->order, rank) &&
	       checkpoint_has_part(push->control.pinned, rank) &&
	       (!name->serial ||
		(replaces && !json_object_get(push->uploaded, part_name_text(name).text)));
}

/* The remote keeps its own tags too, since one may be all that keeps the checkpoint there. */
static int commit_with_tags(const struct push *push, struct attempt *attempt,
			    const json_t *checkpoint, struct error *err)
{
	const json_t *before = json_object_get(attempt->commit, "checkpoint");
	json_t *merged = json_deep_copy(checkpoint), *tag;
	int rc = merged ? 0 : error_memory(err);
	size_t index;
	json_array_foreach(json_object_get(before, "tags"), index, tag)
		if (rc == 0 && json_is_string(tag))
			rc = tags_change(merged, json_string_value(tag), false, err);
	if (rc == 0)
		rc = attempt_commit(attempt, merged, push->policy, err);
	json_decref(merged);
	return rc;
}

static int push_once(struct push *push, struct attempt *attempt, bool is_first_try,
		     struct error *err)
{
	const json_t *checkpoint = push->control.pinned;
	int rc = attempt_open(attempt, &push->run, checkpoint, err);
	uint32_t left = 0, count;
	for (uint32_t rank = 0; rc == 0 && rank < attempt->ranks; rank++)
		left += needs_upload(push, attempt, rank);
	count = left;

	/* Only a checkpoint that becomes the newest shares, since a prune leaves the newest alone.
	 * A second try is whole, so that nothing but the remote can make it fail again. */
	attempt_close(&push->previous);
	if (rc == 0 && count > 0 && is_first_try && !push->order->force && push->newest &&
	    field_integer(push->newest, "id") < attempt->id &&
	    attempt->ranks <= SHARING_RANKS_MAX &&
	    (rc = attempt_open(&push->previous, &push->run, push->newest, err)) == ERROR_CONFLICT)
		rc = 0;
	for (uint32_t rank = 0; rc == 0 && rank < attempt->ranks; rank++)
		if (needs_upload(push, attempt, rank))
			rc = part_upload(push, attempt, rank, left--, err);
	if (rc < 0)
		return rc;
	if (!push->order->commit)
		return count > 0 ? 0 : attempt_settle(attempt, err);

	/* Of nodes that push at once, the last to finish must see the parts of the others. */
	if (count > 0 && count < attempt->ranks) {
		attempt_close(attempt);
		rc = attempt_open(attempt, &push->run, checkpoint, err);
	}
	return rc < 0 ? rc : commit_with_tags(push, attempt, checkpoint, err);
}

/* An operator's default is about this node's disk, and does not travel. */
static int policy_fetch(struct push *push, struct error *err)
{
	const struct source_ref *ref = &push->order->ref;
	json_t *reply;
	int rc = channel_call(
		&push->control,
		json_pack("{s:s,s:s,s:s*}", "op", "policy", "run", ref->run, "owner", ref->owner),
		push->deadline, &reply, NULL, err);
	if (rc < 0)
		return rc;
	if (strcmp(field_text(reply, "source"), "run") == 0)
		push->policy = json_incref(json_object_get(reply, "policy"));
	json_decref(reply);
	return 0;
}

/* Two users' runs of one name must not become one. A store that has the remote's newest checkpoint
 * has pulled it, and so continues that run on purpose. */
static int check_owner(struct push *push, struct error *err)
{
	const struct source_ref *ref = &push->order->ref;
	const json_t *own = push->control.pinned;
	json_t *there = push->newest, *listed = NULL, *each;
	int rc = push->order->is_mirroring ? 0
					   : owner_check(there, field_text(own, "owner"),
							 json_object_get(own, "lineage"), err);
	if (rc == ERROR_CONFLICT)
		client_collect(push->control.client,
			       json_pack("{s:s,s:s,s:s*}", "op", "list", "run", ref->run, "owner",
					 ref->owner),
			       push->deadline, &listed, &(struct error){ 0 });
	size_t index;
	json_array_foreach(listed, index, each)
		rc = json_equal(json_object_get(each, "uuid"), json_object_get(there, "uuid")) ? 0
											       : rc;
	json_decref(listed);
	return rc;
}

static int push_begin(struct push *push, struct remote *remote, struct error *err)
{
	const struct transfer_order *order = push->order;
	int rc;
	if ((rc = remote_run_init(&push->run, remote, order->ref.run, err)) < 0 ||
	    (rc = pin_open(&push->control, &order->ref, push->deadline, err)) < 0 ||
	    (rc = transfer_check(order, push->control.pinned, err)) < 0 ||
	    (rc = survey_newest(&push->run, &push->newest, err)) < 0 ||
	    (rc = check_owner(push, err)) < 0 ||
	    (!order->is_mirroring && (rc = marks_clear(&push->run, push->control.pinned, err)) < 0))
		return rc;
	if (order->parts && order->options.one_rank &&
	    !checkpoint_has_part(push->control.pinned, order->options.rank))
		return error_set(err, ERROR_PART_MISSING,
				 "%s@%lld: the part of rank %" PRIu32 " is not on this node",
				 order->ref.run, field_integer(push->control.pinned, "step"),
				 order->options.rank);
	for (size_t i = 0; i < REMOTE_THREADS; i++)
		records_open(&push->feeders[i].records, push->control.client, push->control.pinned,
			     push->deadline);
	push->makes_folder = remote_is_missing(remote);
	push->uploaded = json_object();
	if (!push->uploaded)
		return error_memory(err);
	return order->commit ? policy_fetch(push, err) : 0;
}

static int push_run(struct push *push, json_t **result, struct error *err)
{
	int rc = -ESTALE;
	for (int tries = 0; rc == -ESTALE && tries < PUSH_TRIES; tries++) {
		struct attempt attempt;
		rc = push_once(push, &attempt, tries == 0, err);
		if (rc == 0)
			rc = transfer_result(push->control.pinned, push->sent_bytes, result, err);
		attempt_close(&attempt);
	}
	if (rc == 0)
		json_object_set_new(*result, "made_folder", json_boolean(push->makes_folder));
	if (rc == -ESTALE)
		return error_prefix(err, "gave up after %d tries", PUSH_TRIES);
	return rc;
}

int push_checkpoint(ckpt_client *client, const struct transfer_order *order, json_t **result,
		    struct error *err)
{
	struct deadline deadline = client_deadline(client, order->options.timeout_ms);
	struct push push = {
		.order = order,
		.deadline = deadline,
		.step_bytes = order->is_mirroring ? STEP_BYTES : RECORDS_WINDOW_BYTES,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
	};
	channel_open(&push.control, client);
	channel_open(&push.base_pin, client);
	struct remote *remote = NULL;
	int rc;
	if ((rc = remote_open(order->ref.remote, deadline, &remote, err)) == 0 &&
	    (rc = push_begin(&push, remote, err)) == 0)
		rc = push_run(&push, result, err);
	for (size_t i = 0; i < REMOTE_THREADS; i++) {
		records_close(&push.feeders[i].records);
		buffer_free(&push.feeders[i].bases);
	}
	attempt_close(&push.previous);
	json_decref(push.newest);
	channel_close(&push.base_pin);
	channel_close(&push.control);
	json_decref(push.policy);
	json_decref(push.uploaded);
	remote_close(remote);
	return rc;
}
