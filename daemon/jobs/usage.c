/* Counts bytes against the index's reference counts. */
#include "daemon/jobs/usage.h"

void tally_free(struct tally *tally)
{
	digest_map_free(&tally->dropped);
}

static int tally_chunk(const struct chunk_place *place, void *context, struct error *err)
{
	struct tally *tally = context;
	struct indexed_chunk chunk;
	int rc = index_chunk_get(tally->service->index, tally->uid, &place->digest, &chunk, err);
	if (rc < 0)
		return rc == ERROR_NOT_FOUND ? 0 : rc;

	bool first = true;
	uint32_t only = 0, *dropped = &only;
	if (chunk.references > 1 &&
	    !(dropped = digest_map_add(&tally->dropped, &place->digest, &first)))
		return error_memory(err);
	tally->held_bytes += first ? chunk.footprint : 0;
	tally->freed_bytes += ++*dropped == chunk.references ? chunk.footprint : 0;
	return 0;
}

/* Visits the chunks in a range of the stream, which begins and ends where chunks do. */
static int each_in_range(struct manifest *manifest, uint64_t from, uint64_t to,
			 int (*visit)(const struct chunk_place *, void *, struct error *),
			 void *context, struct error *err)
{
	int rc = 0;
	for (struct chunk_place chunk = { .end = from }; rc == 0 && chunk.end < to;) {
		rc = manifest_chunk_holding(manifest, chunk.end, &chunk, err);
		if (rc == 0)
			rc = visit(&chunk, context, err);
	}
	return rc;
}

int tally_range(struct tally *tally, struct manifest *manifest, uint64_t from, uint64_t to,
		struct error *err)
{
	return each_in_range(manifest, from, to, tally_chunk, tally, err);
}

static int tally_part(struct tally *tally, const struct commit_part *part, struct error *err)
{
	struct manifest *manifest = NULL;
	int rc = manifest_open(&tally->service->store, part->manifest, &manifest, err);
	if (rc == 0) {
		tally->held_bytes += manifest->file_bytes;
		tally->freed_bytes += manifest->file_bytes;
		rc = manifest_each_chunk(manifest, tally_chunk, tally, err);
	}
	manifest_close(manifest);
	return store_is_unreadable(rc) ? 0 : rc;
}

int tally_checkpoint(struct tally *tally, uint64_t run, int64_t id, struct error *err)
{
	struct commit commit = { 0 };
	int rc = index_checkpoint_get(tally->service->index, run, id, &commit, err);
	for (size_t i = 0; rc == 0 && i < commit_part_count(&commit); i++)
		rc = tally_part(tally, commit_part_at(&commit, i), err);
	commit_free(&commit);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

int usage_of_run(struct service *service, const struct run *run, struct run_totals *totals,
		 struct error *err)
{
	int rc = index_run_totals(service->index, run->number, totals, err);
	if (rc < 0 || totals->stored_bytes >= 0)
		return rc;

	struct buffer ids = { 0 };
	struct tally tally = { .service = service, .uid = run->uid };
	rc = index_checkpoint_ids(service->index, run->number, 0, INT32_MAX, &ids, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&ids, int64_t); i++)
		rc = tally_checkpoint(&tally, run->number, BUFFER_ITEMS(&ids, int64_t)[i], err);
	totals->stored_bytes = (int64_t)tally.held_bytes;
	tally_free(&tally);
	buffer_free(&ids);
	return rc < 0 ? rc : index_run_measured(service->index, run->number, totals, err);
}

struct blob_usage {
	struct tally tally;
	struct buffer digests;
};

static int add_to_blob(const struct chunk_place *chunk, void *context, struct error *err)
{
	struct blob_usage *usage = context;
	buffer_put(&usage->digests, &chunk->digest, DIGEST_BYTES);
	return usage->digests.failed ? error_memory(err) : tally_chunk(chunk, &usage->tally, err);
}

int usage_of_blobs(struct service *service, uid_t uid, struct manifest *manifest,
		   struct buffer *out, struct error *err)
{
	struct layout layout = { 0 };
	struct blob_usage usage = { .tally = { .service = service, .uid = uid } };
	int rc = manifest_read_layout(manifest, false, &layout, NULL, err);
	for (uint32_t i = 0; rc == 0 && i < layout.blob_count; i++) {
		const struct blob *blob = &layout.blobs[i];
		usage.tally.held_bytes = usage.tally.freed_bytes = usage.digests.size = 0;
		rc = each_in_range(manifest, blob->stream_offset,
				   blob->stream_offset + blob->size_bytes, add_to_blob, &usage,
				   err);

		struct digest digest = digest_of(buffer_text(&usage.digests), usage.digests.size);
		buffer_put(out, &digest, DIGEST_BYTES);
		buffer_u64(out, usage.tally.held_bytes);
		buffer_u64(out, usage.tally.freed_bytes);
	}
	buffer_free(&usage.digests);
	tally_free(&usage.tally);
	layout_free(&layout);
	return rc == 0 && out->failed ? error_memory(err) : rc;
}
