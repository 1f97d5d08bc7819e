/* The files of a store: layouts and manifests, packs, and commit, run and damage files. */
#include "daemon/store/commit.h"
#include "daemon/store/damage_file.h"
#include "daemon/store/manifest.h"
#include "daemon/store/pack.h"
#include "daemon/store/run_file.h"
#include "proto/key.h"
#include "tests/fuzz/scratch.h"
#include "tests/fuzz/target.h"
#include "tests/unit/formats/sample.h"

#include <string.h>

#define MANIFEST_MAGIC "CKPTMNFT"
#define MANIFEST_HEAD_BYTES (STAMP_BYTES + 5 * 8)
#define MANIFEST_BLOCK_BYTES (16 + MANIFEST_BLOCK_CHUNKS * sizeof(struct manifest_chunk))
#define CLAIMED_BYTES_MAX MIB /* a larger layout costs ASan too long to allocate */

/* Makes the last `width` of `size` bytes the checksum of the others, if the file has them. */
static void repair(struct buffer *file, size_t at, size_t size, size_t width)
{
	if (at > file->size || size > file->size - at || size < width ||
	    file->data[at + size - width] == CHECKSUM_LEFT_WRONG)
		return;

	uint64_t checksum = checksum_of(file->data + at, size - width);
	memcpy(file->data + at + size - width, &checksum, width);
}

/* ---- Layouts and manifests ---- */

static int check_node(const struct key_visit *visit, void *context)
{
	const struct layout *layout = context;
	const struct tensor *tensor = visit->node->tensor;
	uint64_t from, to;

	REQUIRE(visit->depth <= TREE_DEPTH_MAX);
	for (uint32_t i = 0; visit->node->kind == NODE_TENSOR && i < tensor->piece_count; i++)
		REQUIRE(piece_span(tensor, &tensor->pieces[i], &from, &to) &&
			to <= layout->blobs[tensor->pieces[i].blob].size_bytes);
	return 0;
}

/* What was decoded encodes, and from then on keeps its bytes. */
static void check_layout(struct layout *layout)
{
	struct buffer first = { 0 }, second = { 0 };
	struct layout again = { 0 };
	struct error err;

	REQUIRE(!layout->root || key_walk(layout->root, check_node, layout) == 0);
	REQUIRE_THAT(layout_encode(layout, &first, &err) == 0 &&
			     layout_decode(first.data, first.size, true, &again, &err) == 0 &&
			     layout_encode(&again, &second, &err) == 0,
		     "%s", err.message);
	REQUIRE(first.size == second.size && memcmp(first.data, second.data, first.size) == 0);
	if (layout->stream_bytes > 0)
		layout_blame(layout, layout->stream_bytes / 2,
			     &(struct error){ ERROR_DAMAGED, "" });
	REQUIRE(layout_drop_unused(layout, NULL, &err) == 0);
	layout_free(&again);
	layout_free(layout);
	buffer_free(&first);
	buffer_free(&second);
}

static int check_chunk(const struct chunk_place *chunk, void *manifest, struct error *err)
{
	struct chunk_place found;

	REQUIRE(chunk->start < chunk->end && chunk->end - chunk->start <= CHUNK_BYTES_MAX);
	if (chunk->index % 16 == 0 &&
	    described(manifest_chunk_holding(manifest, chunk->end - 1, &found, err), err) == 0)
		REQUIRE(found.start < chunk->end && chunk->end <= found.end);
	return 0;
}

static void repair_manifest(struct buffer *file)
{
	struct cursor in = cursor_over(file->data, file->size);

	cursor_take(&in, STAMP_BYTES);

	size_t packed_bytes = cursor_u32(&in) + (size_t)8;
	repair(file, 0, STAMP_BYTES, 8);
	repair(file, 0, MANIFEST_HEAD_BYTES, 8);
	repair(file, MANIFEST_HEAD_BYTES, packed_bytes, 8);
	for (size_t at = MANIFEST_HEAD_BYTES + packed_bytes; at < file->size;
	     at += MANIFEST_BLOCK_BYTES)
		repair(file, at,
		       file->size - at < MANIFEST_BLOCK_BYTES ? file->size - at
							      : MANIFEST_BLOCK_BYTES,
		       8);
}

static void run_manifest(const uint8_t *bytes, size_t size)
{
	struct buffer file = { 0 };
	struct manifest *manifest;
	struct layout layout = { 0 };
	uint64_t *nan_counts;
	struct error err;

	buffer_put(&file, bytes, size);
	repair_manifest(&file);
	scratch_store_put(STORE_KEY(SECTION_MANIFESTS, 1), &file);
	buffer_free(&file);
	if (described(manifest_open(scratch_store(), 1, &manifest, &err), &err) < 0)
		return;
	if (manifest->layout_bytes < CLAIMED_BYTES_MAX &&
	    described(manifest_read_layout(manifest, true, &layout, &nan_counts, &err), &err) == 0)
		check_layout(&layout);
	described(manifest_each_chunk(manifest, check_chunk, manifest, &err), &err);
	manifest_close(manifest);
}

static void run_layout(const uint8_t *bytes, size_t size)
{
	struct layout layout = { 0 };
	struct error err;

	if (size >= 8 && memcmp(bytes, MANIFEST_MAGIC, 8) == 0)
		run_manifest(bytes, size);
	else if (described(layout_decode(bytes, size, true, &layout, &err), &err) == 0)
		check_layout(&layout);
}

static void seed_manifest(const struct buffer *layout, uint32_t blob_count, size_t chunk_count)
{
	static const uint64_t nan_counts[SAMPLE_FILES_MAX];
	struct manifest_chunk chunks[2 * MANIFEST_BLOCK_CHUNKS] = { 0 };
	struct manifest_draft contents = { layout->data, layout->size, nan_counts,
					   blob_count,	 chunks,       chunk_count };
	struct buffer file = { 0 };
	struct draft draft;
	struct error err;

	for (size_t i = 0; i < chunk_count; i++)
		chunks[i].end = 4 * (i + 1);
	REQUIRE(manifest_write(scratch_store(), &contents, &draft, &err) == 0);
	REQUIRE(draft_publish(scratch_store(), &draft, STORE_KEY(SECTION_MANIFESTS, 1), &err) == 0);
	scratch_store_get(STORE_KEY(SECTION_MANIFESTS, 1), &file);
	seed_take(&file);
}

static void seed_tree(const char *path)
{
	struct sample *sample = sample_load(path);
	const struct reading *reading = sample_read(sample);
	struct layout layout = { .blob_count = reading->blob_count,
				 .blobs = reading->blobs,
				 .root = reading->documents->root };
	struct buffer bytes = { 0 };
	struct error err;

	REQUIRE(layout_encode(&layout, &bytes, &err) == 0);
	seed_take(&bytes);
	sample_free(sample);
}

static void seed_layout(void)
{
	struct blob blobs[] = { { "", 1, 8, "", 0 }, { "float32", 4, 512, "w", 0 } };
	struct extent extents[] = { { 0, 0, 8 }, { 1, 4, 508 } };
	struct file files[] = { { "a", FILE_FOLDER, 0755, 0, 0, NULL },
				{ "a/b", FILE_REGULAR, 0644, 516, 2, extents } };
	struct layout folder = { { 0 }, LAYOUT_FOLDER, 2, blobs, 2, files, NULL, 0 };
	struct buffer bytes = { 0 };
	struct error err;

	REQUIRE(layout_encode(&folder, &bytes, &err) == 0);
	seed_manifest(&bytes, 2, 2);
	seed_manifest(&bytes, 2, MANIFEST_BLOCK_CHUNKS + 2);
	seed_take(&bytes);
	seed_tree("torch/views.pt");
	seed_tree("torch/scheduler_bound_method.pt");
	seed_tree("jax/orbax_zarr3");
	seed_tree("tiny/pickle/builtins4.pickle");
}

/* ---- Packs ---- */

static _Alignas(FS_BLOCK_BYTES) uint8_t block[PACK_BLOCK_BYTES];

static void repair_pack(struct buffer *file)
{
	for (size_t at = 0; at + 8 <= file->size; at++)
		if (memcmp(file->data + at, "REC", 3) == 0) {
			repair(file, at, record_header_bytes(codec_needs_base(file->data[at + 3])),
			       4);
		} else if (memcmp(file->data + at, PACK_MAGIC, 8) == 0) {
			repair(file, at, STAMP_BYTES, 8);
			repair(file, at, PACK_MARKER_BYTES, 8);
		}
}

static void check_records(const struct pack_contents *contents, const struct buffer *file)
{
	struct pack_reader reader = { .store = scratch_store(), .block = block };
	uint64_t end = PACK_MARKER_BYTES;
	struct error err;

	for (size_t i = 0; i < BUFFER_COUNT(&contents->records, struct record); i++) {
		const struct record *listed = &BUFFER_ITEMS(&contents->records, struct record)[i];
		struct record record;
		const uint8_t *body;

		REQUIRE(listed->offset >= end);
		end = listed->offset + record_bytes(listed);
		REQUIRE(end <= file->size);
		if (described(pack_read_record(&reader, 1, listed->offset, record_bytes(listed),
					       &record, &body, &err),
			      &err) == 0)
			REQUIRE(memcmp(body, file->data + end - record.body_bytes,
				       record.body_bytes) == 0);
		else
			REQUIRE(contents->whole); /* a scan lists only the headers that it read */
	}
	pack_reader_rest(&reader);
}

static void run_pack(const uint8_t *bytes, size_t size)
{
	struct buffer file = { 0 };
	struct pack_contents contents;
	struct error err;

	buffer_put(&file, bytes, size);
	repair_pack(&file);
	scratch_store_put(STORE_KEY(SECTION_PACKS, 1), &file);
	if (described(pack_read_contents(scratch_store(), 1, &contents, &err), &err) == 0)
		check_records(&contents, &file);
	buffer_free(&contents.records);
	buffer_free(&file);
}

static void seed_pack_of(uint32_t count)
{
	struct pack_writer *writer;
	struct buffer file = { 0 };
	struct error err;

	REQUIRE(pack_writer_new(scratch_store(), 1000, &writer, &err) == 0);
	pack_lend(writer, block);
	for (uint32_t i = 0; i < count; i++) {
		struct record record = { i % CODEC_KINDS, 100, 10 * i,
					 .digest = digest_of(&i, sizeof(i)) };

		memset(pack_next_body(writer, codec_needs_base(record.codec)), 'x',
		       record.body_bytes);
		REQUIRE(pack_add(writer, record, &err) == 0);
	}
	REQUIRE(pack_take_back(writer, &err) == 0 && pack_publish(&writer, 1, &err) == 0);
	scratch_store_get(STORE_KEY(SECTION_PACKS, writer->contents.number), &file);
	pack_writer_free(writer);
	seed_take(&file);
}

static void seed_pack(void)
{
	seed_pack_of(0);
	seed_pack_of(1);
	seed_pack_of(CODEC_KINDS);
}

/* ---- Commit, run and damage files ---- */

/* An input is a file's first copy, whose length is repaired too. If that is damaged, the second
 * copy is the same. */
static void put_json_file(struct store_key key, const uint8_t *bytes, size_t size)
{
	struct buffer file = { 0 };

	for (size_t at = 0; at < 2 * size; at += size) {
		uint32_t text_bytes = (uint32_t)(size - STAMP_BYTES - 4 - 8);

		buffer_put(&file, bytes, size);
		if (size >= STAMP_BYTES + 4 + 8 && bytes[STAMP_BYTES] != CHECKSUM_LEFT_WRONG)
			memcpy(file.data + at + STAMP_BYTES, &text_bytes, 4);
		repair(&file, at, STAMP_BYTES, 8);
		repair(&file, at, size, 8);
	}
	scratch_store_put(key, &file);
	buffer_free(&file);
}

/* What was read can be written, as a tag or a thinning would, and read again. */
static void check_commit(struct commit *commit)
{
	struct commit again = { 0 };
	struct error err;

	for (uint32_t i = 0; i < commit_part_count(commit); i++)
		REQUIRE(commit_find_part(commit, commit_part_at(commit, i)->rank) ==
			commit_part_at(commit, i));
	REQUIRE_THAT(commit_write(scratch_store(), commit, &err) == 0 &&
			     commit_read(scratch_store(), 1, 1, &again, &err) == 0,
		     "%s", err.message);
	REQUIRE(commit_logical_bytes(&again) == commit_logical_bytes(commit) &&
		commit_is_healthy(&again) == commit_is_healthy(commit) &&
		commit_is_thinned(&again) == commit_is_thinned(commit));
	commit_free(&again);
	commit_free(commit);
}

static void run_commit(const uint8_t *bytes, size_t size)
{
	struct commit commit = { 0 };
	struct run run = { 0 };
	struct buffer offsets = { 0 };
	struct error err;

	if (size >= 8 && memcmp(bytes, "CKPT_RUN", 8) == 0) {
		put_json_file(STORE_KEY(SECTION_RUNS, 1), bytes, size);
		if (described(run_file_read(scratch_store(), 1, &run, &err), &err) == 0)
			REQUIRE(run_file_write(scratch_store(), &run, &err) == 0);
		run_free(&run);
	} else if (size >= 8 && memcmp(bytes, "CKPTDMGE", 8) == 0) {
		put_json_file(STORE_KEY(SECTION_DAMAGE, 1), bytes, size);
		described(damage_file_read(scratch_store(), 1, &offsets, &err), &err);
		buffer_free(&offsets);
	} else {
		put_json_file(commit_key(1, 1), bytes, size);
		if (described(commit_read(scratch_store(), 1, 1, &commit, &err), &err) == 0)
			check_commit(&commit);
	}
}

static void seed_json_file(int rc, struct store_key key)
{
	struct buffer file = { 0 };

	REQUIRE(rc == 0);
	scratch_store_get(key, &file);
	file.size /= 2;
	seed_take(&file);
}

static void seed_commit(void)
{
	struct store *store = scratch_store();
	struct run run = { 1, 1000, "gpt", 7,
			   json_pack("{s:i,s:[{s:s,s:s,s:i}],s:[{s:s,s:i}]}", "keep_last", 3,
				     "keep_best", "metric", "loss", "mode", "min", "count", 1,
				     "thin", "glob", "opt.*", "keep", 2) };
	struct buffer offsets = { 0 };
	struct commit commit;
	struct error err;

	REQUIRE(commit_init(&commit, 1, 1, &err) == 0);
	commit.ranks = 3;
	strcpy(commit.uuid, "01234567-89ab-cdef-0123-456789abcdef");
	json_object_set_new(commit.facts, "run", json_string("gpt"));
	json_object_set_new(commit.thin_globs, "opt.*", json_true());
	for (uint32_t rank = 0; rank < 2; rank++)
		REQUIRE(commit_add_part(&commit, (struct commit_part){ rank, 5, 99, rank }, &err) ==
			0);
	buffer_u64(&offsets, PACK_MARKER_BYTES);
	seed_json_file(commit_write(store, &commit, &err), commit_key(1, 1));
	seed_json_file(run_file_write(store, &run, &err), STORE_KEY(SECTION_RUNS, 1));
	seed_json_file(damage_file_write(store, 1, &offsets, &err), STORE_KEY(SECTION_DAMAGE, 1));
	commit_free(&commit);
	run_free(&run);
	buffer_free(&offsets);
}

const struct target commit_target = { "commit", seed_commit, run_commit };
const struct target layout_target = { "layout", seed_layout, run_layout };
const struct target pack_target = { "pack", seed_pack, run_pack };
