/* Parts on a remote: all of a checkpoint's, or those that the store lacks. */
#include "client/lib/core/process.h"
#include "client/remote/attempt.h"
#include "client/remote/lookup.h"
#include "client/remote/transfer/fetch.h"
#include "proto/field.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

struct afar {
	struct parts parts;
	struct parts *local; /* or NULL */
	ckpt_client *client; /* its own, since the caller may close theirs first */
	uint64_t generation;
	char run_name[RUN_NAME_BYTES_MAX + 1];
	struct remote_run run;
	struct part_object *objects; /* by rank */
	struct fetch fetch;
};

static bool is_local(const struct afar *afar, uint32_t rank)
{
	return afar->local && checkpoint_has_part(afar->local->info, rank);
}

static bool is_fetched(const struct afar *afar, uint32_t rank)
{
	return parts_include(&afar->parts, rank) && !is_local(afar, rank);
}

static int generation_check(const struct afar *afar, struct error *err)
{
	if (afar->generation == process_generation())
		return 0;
	return error_set(err, ERROR_INVALID,
			 "this checkpoint was opened before a fork; open it again here");
}

static int afar_layout(struct parts *parts, uint32_t rank, struct layout *layout,
		       struct buffer *nan_counts, struct error *err)
{
	struct afar *afar = (struct afar *)parts;
	if (is_local(afar, rank))
		return afar->local->ops->layout(afar->local, rank, layout, nan_counts, err);
	return fetch_layout(&afar->run, &afar->objects[rank], layout, nan_counts, err);
}

/* A blob's digest is that of its chunks' digests, as in a store. Objects share nothing. */
static int facts_sum(const struct part_object *part, const struct layout *layout,
		     struct blob_facts *facts, struct error *err)
{
	struct buffer digests = { 0 };
	struct chunk_mark chunk = { 0 };
	for (uint32_t i = 0; i < layout->blob_count; i++) {
		const struct blob *blob = &layout->blobs[i];
		uint64_t record_at = chunk.record_at;
		for (digests.size = 0; chunk.plain_at < blob->stream_offset + blob->size_bytes;
		     chunk = part_object_next(part, chunk))
			buffer_put(&digests, part_object_entry(part, chunk.index)->digest,
				   SHA256_BYTES);
		struct sha256 digest = sha256_of(digests.data, digests.size);
		memcpy(facts[i].digest, &digest, sizeof(digest));
		facts[i].stored_bytes = facts[i].own_bytes = chunk.record_at - record_at;
	}
	int rc = digests.failed ? error_memory(err) : 0;
	buffer_free(&digests);
	return rc;
}

static int afar_usage(struct parts *parts, uint32_t rank, struct blob_facts *facts, uint32_t count,
		      struct error *err)
{
	struct afar *afar = (struct afar *)parts;
	if (is_local(afar, rank))
		return afar->local->ops->usage(afar->local, rank, facts, count, err);
	struct part_object *part = &afar->objects[rank];
	struct layout layout = { 0 };
	int rc;
	if ((rc = generation_check(afar, err)) == 0 &&
	    (rc = fetch_layout(&afar->run, part, &layout, NULL, err)) == 0 &&
	    (rc = part_object_read_chunks(&afar->run, part, err)) == 0)
		rc = facts_sum(part, &layout, facts, err);
	layout_free(&layout);
	return rc;
}

/* Gives how many of the first reads are now done. */
static size_t span_deliver(struct span span, uint64_t offset, const struct stream_read *reads,
			   size_t count)
{
	uint64_t end = offset + span.size;
	size_t done = 0;
	for (size_t i = 0; i < count && reads[i].offset < end; i++) {
		uint64_t read_end = reads[i].offset + reads[i].size_bytes;
		uint64_t from = MAX(offset, reads[i].offset), to = MIN(end, read_end);
		if (from < to)
			memcpy((uint8_t *)reads[i].out + (from - reads[i].offset),
			       span.bytes + (from - offset), to - from);
		done += done == i && read_end <= end;
	}
	return done;
}

static int afar_read(struct parts *parts, uint32_t rank, const struct stream_read *reads,
		     size_t count, struct error *err)
{
	struct afar *afar = (struct afar *)parts;
	if (is_local(afar, rank)) {
		uint64_t before = afar->local->bytes_read;
		int rc = afar->local->ops->read(afar->local, rank, reads, count, err);
		parts->bytes_read += afar->local->bytes_read - before;
		return rc;
	}
	int rc = generation_check(afar, err);
	if (rc < 0)
		return rc;
	rc = fetch_begin(&afar->fetch, &afar->objects[rank], reads, count, err);
	struct span span;
	uint64_t offset;
	for (size_t done = 0;
	     rc == 0 && (rc = fetch_next(&afar->fetch, &offset, &span, err)) == 0 && span.size;) {
		done += span_deliver(span, offset, reads + done, count - done);
		parts->bytes_read += span.size;
	}
	fetch_end(&afar->fetch);
	return rc;
}

static void afar_close(struct parts *parts)
{
	struct afar *afar = (struct afar *)parts;
	if (afar->local)
		afar->local->ops->close(afar->local);

	/* A child that closed its parent's TLS connections would end them for the parent too. */
	if (afar->generation == process_generation()) {
		fetch_close(&afar->fetch);
		remote_close(afar->run.remote);
	}
	for (uint32_t rank = 0; afar->objects && rank < parts->count; rank++)
		part_object_free(&afar->objects[rank]);
	free(afar->objects);
	ckpt_client_close(afar->client);
	json_decref(parts->info);
	free(afar);
}

static const struct parts_ops afar_ops = {
	.layout = afar_layout,
	.usage = afar_usage,
	.read = afar_read,
	.close = afar_close,
};

static int objects_make(struct afar *afar, const struct source_ref *ref, json_t *info,
			struct error *err)
{
	afar->parts.info = json_incref(info);
	afar->parts.count = (uint32_t)field_integer(info, "ranks");
	parts_choose(&afar->parts, ref);
	afar->objects = calloc(afar->parts.count, sizeof(*afar->objects));
	return afar->objects ? 0 : error_memory(err);
}

static int names_from_commit(struct afar *afar, const struct source_ref *ref, struct error *err)
{
	json_t *commit;
	int rc = lookup_commit(&afar->run, ref->which, ref->unthinned, &commit, err);
	if (rc < 0)
		return rc;
	rc = objects_make(afar, ref, json_object_get(commit, "checkpoint"), err);
	const json_t *named = json_object_get(commit, "parts");
	for (uint32_t rank = 0; rc == 0 && rank < afar->parts.count; rank++)
		part_name_parse(field_text(json_array_get(named, rank), "name"),
				&afar->objects[rank].name);
	json_decref(commit);
	return rc;
}

static int names_from_listing(struct afar *afar, const struct source_ref *ref, struct error *err)
{
	json_t *info = afar->local->info;
	struct attempt attempt;
	int rc = attempt_open(&attempt, &afar->run, info, err);
	if (rc == 0)
		rc = objects_make(afar, ref, info, err);
	for (uint32_t rank = 0; rc == 0 && rank < afar->parts.count; rank++) {
		afar->objects[rank].name = attempt.arrivals[rank].name;
		if (is_fetched(afar, rank) && !attempt.arrivals[rank].name.serial)
			rc = error_set(err, ERROR_PART_MISSING,
				       "%s@%lld lacks the part of rank %" PRIu32 ", of %" PRIu32
				       ": it is neither on this node nor in %s",
				       afar->run.name, field_integer(info, "step"), rank,
				       afar->parts.count, afar->run.remote->address);
	}
	attempt_close(&attempt);
	return rc;
}

static int head_read(void *context, uint32_t thread, size_t rank, struct error *err)
{
	(void)thread;
	struct afar *afar = context;
	if (!is_fetched(afar, (uint32_t)rank))
		return 0;
	int rc = part_object_read_header(&afar->run, &afar->objects[rank], err);
	return rc < 0 ? rc : part_object_read_contents(&afar->run, &afar->objects[rank], err);
}

static int afar_open(struct afar *afar, ckpt_client *client, const struct source_ref *ref,
		     struct deadline deadline, struct error *err)
{
	struct remote *remote;
	int rc;
	if ((rc = remote_run_init(&afar->run, NULL, ref->run, err)) < 0 ||
	    (rc = remote_open(ref->remote, deadline, &remote, err)) < 0)
		return rc;
	afar->run.remote = remote;
	afar->run.name = memcpy(afar->run_name, ref->run, strlen(ref->run));
	if (ckpt_client_open(client_options(client), &afar->client) < 0)
		return error_memory(err);
	fetch_open(&afar->fetch, afar->client, &afar->run);
	rc = afar->local ? names_from_listing(afar, ref, err) : names_from_commit(afar, ref, err);
	if (rc < 0)
		return rc;
	return workers_run(REMOTE_SMALL_THREADS, afar->parts.count, head_read, afar, deadline, err);
}

int parts_open_remote(ckpt_client *client, const struct source_ref *ref, struct deadline deadline,
		      struct parts **parts, struct error *err)
{
	struct parts *local = NULL;
	int rc = ref->remote_only ? 0 : parts_open_daemon(client, ref, deadline, &local, err);
	if (rc < 0)
		return rc;
	if (local && parts_first_absent(local) == local->count) {
		*parts = local;
		return 0;
	}
	struct afar *afar = calloc(1, sizeof(*afar));
	if (!afar) {
		if (local)
			local->ops->close(local);
		return error_memory(err);
	}
	afar->parts.ops = &afar_ops;
	afar->local = local;
	afar->generation = process_generation();
	rc = afar_open(afar, client, ref, deadline, err);
	if (rc < 0)
		afar_close(&afar->parts);
	else
		*parts = &afar->parts;
	return rc;
}
