/* Reads a checkpoint's parts straight from a remote, without storing them. If the local store has
 * some of the parts, those are read from the daemon and only the rest from the remote. */
#include "client/lib/core/process.h"
#include "client/remote/attempt.h"
#include "client/remote/lookup.h"
#include "client/remote/transfer/fetch.h"
#include "proto/field.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

struct remote_parts {
	struct parts parts;
	struct parts *local; /* or NULL */
	ckpt_client *client; /* the reader's own, since the caller may close theirs first */
	uint64_t generation;
	char run_name[RUN_NAME_BYTES_MAX + 1];
	struct remote_run run;
	struct part_object *objects; /* by rank */
	struct fetch fetch;
};

static bool is_local(const struct remote_parts *reader, uint32_t rank)
{
	return reader->local && checkpoint_has_part(reader->local->info, rank);
}

static bool is_fetched(const struct remote_parts *reader, uint32_t rank)
{
	return parts_include(&reader->parts, rank) && !is_local(reader, rank);
}

static int generation_check(const struct remote_parts *reader, struct error *err)
{
	if (reader->generation == process_generation())
		return 0;
	return error_set(err, ERROR_INVALID,
			 "this checkpoint was opened before a fork; open it again here");
}

static int remote_parts_layout(struct parts *parts, uint32_t rank, struct layout *layout,
			       struct buffer *nan_counts, struct error *err)
{
	struct remote_parts *reader = (struct remote_parts *)parts;
	if (is_local(reader, rank))
		return reader->local->ops->layout(reader->local, rank, layout, nan_counts, err);
	return fetch_layout(&reader->run, &reader->objects[rank], layout, nan_counts, err);
}

/* A blob's digest is the digest of its chunks' digests, as in a store. Its own bytes
 * are those that are not in a source. */
static int facts_sum(const struct part_object *part, const struct layout *layout,
		     struct blob_facts *facts, struct error *err)
{
	struct buffer digests = { 0 };
	struct chunk_mark chunk = { 0 };
	for (uint32_t i = 0; i < layout->blob_count; i++) {
		const struct blob *blob = &layout->blobs[i];
		struct chunk_mark first = chunk;
		for (digests.size = 0; chunk.plain_at < blob->stream_offset + blob->size_bytes;
		     chunk = part_object_next(part, chunk))
			buffer_put(&digests, part_object_entry(part, chunk.index)->digest,
				   SHA256_BYTES);
		struct sha256 digest = sha256_of(digests.data, digests.size);
		memcpy(facts[i].digest, &digest, sizeof(digest));
		facts[i].own_bytes = chunk.record_at - first.record_at;
		facts[i].stored_bytes =
			facts[i].own_bytes + chunk.linked_bytes - first.linked_bytes;
	}
	int rc = digests.failed ? error_memory(err) : 0;
	buffer_free(&digests);
	return rc;
}

static int remote_parts_usage(struct parts *parts, uint32_t rank, struct blob_facts *facts,
			      uint32_t count, struct error *err)
{
	struct remote_parts *reader = (struct remote_parts *)parts;
	if (is_local(reader, rank))
		return reader->local->ops->usage(reader->local, rank, facts, count, err);
	struct part_object *part = &reader->objects[rank];
	struct layout layout = { 0 };
	int rc;
	if ((rc = generation_check(reader, err)) == 0 &&
	    (rc = fetch_layout(&reader->run, part, &layout, NULL, err)) == 0 &&
	    (rc = part_object_read_chunks(&reader->run, part, err)) == 0)
		rc = facts_sum(part, &layout, facts, err);
	layout_free(&layout);
	return rc;
}

/* Copies the span into the reads that overlap it, and gives how many leading reads are now done. */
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

static int remote_parts_read(struct parts *parts, uint32_t rank, const struct stream_read *reads,
			     size_t count, struct error *err)
{
	struct remote_parts *reader = (struct remote_parts *)parts;
	if (is_local(reader, rank)) {
		uint64_t before = reader->local->bytes_read;
		int rc = reader->local->ops->read(reader->local, rank, reads, count, err);
		parts->bytes_read += reader->local->bytes_read - before;
		return rc;
	}
	int rc = generation_check(reader, err);
	if (rc < 0)
		return rc;
	rc = fetch_begin(&reader->fetch, &reader->objects[rank], reads, count, err);
	struct span span;
	uint64_t offset;
	for (size_t done = 0;
	     rc == 0 && (rc = fetch_next(&reader->fetch, &offset, &span, err)) == 0 && span.size;) {
		done += span_deliver(span, offset, reads + done, count - done);
		parts->bytes_read += span.size;
	}
	fetch_end(&reader->fetch);
	return rc;
}

static void remote_parts_close(struct parts *parts)
{
	struct remote_parts *reader = (struct remote_parts *)parts;
	if (reader->local)
		reader->local->ops->close(reader->local);

	/* A child that closed its parent's TLS connections would end them for the parent too. */
	if (reader->generation == process_generation()) {
		fetch_close(&reader->fetch);
		remote_close(reader->run.remote);
	}
	for (uint32_t rank = 0; reader->objects && rank < parts->count; rank++)
		part_object_free(&reader->objects[rank]);
	free(reader->objects);
	ckpt_client_close(reader->client);
	json_decref(parts->info);
	free(reader);
}

static const struct parts_ops remote_parts_ops = {
	.layout = remote_parts_layout,
	.usage = remote_parts_usage,
	.read = remote_parts_read,
	.close = remote_parts_close,
};

static int objects_make(struct remote_parts *reader, const struct source_ref *ref, json_t *info,
			struct error *err)
{
	reader->parts.info = json_incref(info);
	reader->parts.count = (uint32_t)field_integer(info, "ranks");
	parts_choose(&reader->parts, ref);
	reader->objects = calloc(reader->parts.count, sizeof(*reader->objects));
	return reader->objects ? 0 : error_memory(err);
}

static int names_from_commit(struct remote_parts *reader, const struct source_ref *ref,
			     struct error *err)
{
	json_t *commit;
	int rc = lookup_commit(&reader->run, ref->which, ref->unthinned, &commit, err);
	if (rc < 0)
		return rc;
	rc = objects_make(reader, ref, json_object_get(commit, "checkpoint"), err);
	const json_t *named = json_object_get(commit, "parts");
	for (uint32_t rank = 0; rc == 0 && rank < reader->parts.count; rank++)
		part_name_parse(field_text(json_array_get(named, rank), "name"),
				&reader->objects[rank].name);
	json_decref(commit);
	return rc;
}

static int names_from_listing(struct remote_parts *reader, const struct source_ref *ref,
			      struct error *err)
{
	json_t *info = reader->local->info;
	struct attempt attempt;
	int rc = attempt_open(&attempt, &reader->run, info, err);
	if (rc == 0)
		rc = objects_make(reader, ref, info, err);
	for (uint32_t rank = 0; rc == 0 && rank < reader->parts.count; rank++) {
		reader->objects[rank].name = attempt.arrivals[rank].name;
		if (is_fetched(reader, rank) && !attempt.arrivals[rank].name.serial)
			rc = error_set(err, ERROR_PART_MISSING,
				       "%s@%lld lacks the part of rank %" PRIu32 ", of %" PRIu32
				       ": it is neither on this node nor in %s",
				       reader->run.name, field_integer(info, "step"), rank,
				       reader->parts.count, reader->run.remote->address);
	}
	attempt_close(&attempt);
	return rc;
}

static int head_read(void *context, uint32_t thread, size_t rank, struct error *err)
{
	(void)thread;
	struct remote_parts *reader = context;
	if (!is_fetched(reader, (uint32_t)rank))
		return 0;
	int rc = part_object_read_header(&reader->run, &reader->objects[rank], err);
	return rc < 0 ? rc : part_object_read_contents(&reader->run, &reader->objects[rank], err);
}

static int remote_parts_open(struct remote_parts *reader, ckpt_client *client,
			     const struct source_ref *ref, struct deadline deadline,
			     struct error *err)
{
	struct remote *remote;
	int rc;
	if ((rc = remote_run_init(&reader->run, NULL, ref->run, err)) < 0 ||
	    (rc = remote_open(ref->remote, deadline, &remote, err)) < 0)
		return rc;
	reader->run.remote = remote;
	reader->run.name = memcpy(reader->run_name, ref->run, strlen(ref->run));
	if (ckpt_client_open(client_options(client), &reader->client) < 0)
		return error_memory(err);
	fetch_open(&reader->fetch, reader->client, &reader->run);
	rc = reader->local ? names_from_listing(reader, ref, err)
			   : names_from_commit(reader, ref, err);
	if (rc < 0)
		return rc;
	return workers_run(REMOTE_SMALL_THREADS, reader->parts.count, head_read, reader, deadline,
			   err);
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
	struct remote_parts *reader = calloc(1, sizeof(*reader));
	if (!reader) {
		if (local)
			local->ops->close(local);
		return error_memory(err);
	}
	reader->parts.ops = &remote_parts_ops;
	reader->local = local;
	reader->generation = process_generation();
	rc = remote_parts_open(reader, client, ref, deadline, err);
	if (rc < 0)
		remote_parts_close(&reader->parts);
	else
		*parts = &reader->parts;
	return rc;
}
