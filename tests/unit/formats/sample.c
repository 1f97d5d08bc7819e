/* It aborts where a test would call Check, because the fuzzer uses it too, and because each
 * passing ck_assert costs a write. */
#include "tests/unit/formats/sample.h"
#include "client/formats/archive/members.h"
#include "proto/key.h"
#include "proto/limits.h"
#include "tests/unit/require.h"

#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* The build gives the full path. */
#ifndef SAMPLES_FOLDER
#define SAMPLES_FOLDER "tests/data/samples"
#endif

#define READ_BYTES_MAX 65536

json_t *sample_expectations(void)
{
	json_t *expected = json_load_file(SAMPLES_FOLDER "/expected.json", 0, NULL);
	json_t *others = json_load_file(SAMPLES_FOLDER "/other/expected.json", 0, NULL), *tensors;
	const char *name;
	char path[256];

	REQUIRE(expected && others);
	json_object_foreach(others, name, tensors) {
		(void)snprintf(path, sizeof(path), "other/%s", name);
		json_object_set(expected, path, tensors);
	}
	json_decref(others);
	return expected;
}

struct sample_file *sample_file(struct sample *sample, const char *name)
{
	for (uint32_t i = 0; i < sample->count; i++)
		if (strcmp(sample->files[i].name, name) == 0)
			return &sample->files[i];
	REQUIRE(sample->count < SAMPLE_FILES_MAX);

	struct sample_file *file = &sample->files[sample->count++];
	*file = (struct sample_file){ 0 };
	(void)snprintf(file->name, sizeof(file->name), "%s", name);
	return file;
}

struct sample *sample_new(const char *name, const void *bytes, size_t size)
{
	struct sample *sample = calloc(1, sizeof(*sample));

	REQUIRE(sample);
	if (name)
		buffer_put(&sample_file(sample, name)->bytes, bytes, size);
	return sample;
}

static void load_file(struct sample_file *file, const char *path, size_t size)
{
	FILE *in = fopen(path, "rb");

	REQUIRE(in);
	REQUIRE(fread(buffer_extend(&file->bytes, size), 1, size, in) == size);
	(void)fclose(in);
}

struct sample *sample_load(const char *path)
{
	struct sample *sample = sample_new(NULL, NULL, 0);
	char root[FILE_NAME_BYTES_MAX];

	(void)snprintf(root, sizeof(root), SAMPLES_FOLDER "/%s", path);

	FTS *walk = fts_open((char *[]){ root, NULL }, FTS_LOGICAL, NULL);
	REQUIRE(walk);
	for (FTSENT *entry; (entry = fts_read(walk));) {
		if (entry->fts_info != FTS_F)
			continue;
		sample->is_folder = entry->fts_level > 0;
		load_file(sample_file(sample, sample->is_folder ? entry->fts_path + strlen(root) + 1
								: strrchr(root, '/') + 1),
			  entry->fts_path, (size_t)entry->fts_statp->st_size);
	}
	fts_close(walk);
	REQUIRE_THAT(sample->count > 0, "there is no sample %s", root);
	return sample;
}

void sample_free(struct sample *sample)
{
	for (uint32_t i = 0; i < sample->count; i++)
		buffer_free(&sample->files[i].bytes);
	reading_free(&sample->reading);
	free(sample);
}

void sample_remove(struct sample *sample, const char *name)
{
	struct sample_file *file = sample_file(sample, name);

	REQUIRE_THAT(file->bytes.size > 0, "there is no file %s", name);
	buffer_free(&file->bytes);
	*file = sample->files[--sample->count];
}

void sample_replace(struct sample *sample, const char *name, const char *old, const char *new)
{
	struct buffer *bytes = &sample_file(sample, name)->bytes, edited = { 0 };
	const uint8_t *found = memmem(bytes->data, bytes->size, old, strlen(old));

	REQUIRE(found);

	size_t before = (size_t)(found - bytes->data);
	buffer_put(&edited, bytes->data, before);
	buffer_put(&edited, new, strlen(new));
	buffer_put(&edited, found + strlen(old), bytes->size - before - strlen(old));
	buffer_free(bytes);
	*bytes = edited;
}

void sample_nest(struct sample *sample, const char *folder)
{
	for (uint32_t i = 0; i < sample->count; i++) {
		struct sample_file old = sample->files[i];

		(void)snprintf(sample->files[i].name, sizeof(old.name), "%s/%s", folder, old.name);
	}
	sample->is_folder = true;
}

void sample_hole(struct sample_file *file, const char *text, uint64_t size_bytes)
{
	file->hole_at = file->bytes.size;
	file->hole_bytes = size_bytes;
	file->hole_text = text;
}

static void read_with_hole(const struct sample_file *file, uint64_t offset, uint8_t *out,
			   size_t size)
{
	const char *text = file->hole_text ? file->hole_text : "";
	size_t period = *text ? strlen(text) : 1;
	size_t phase = offset > file->hole_at ? (offset - file->hole_at) % period : 0;

	for (uint64_t at = offset; at < offset + size; at++) {
		if (at < file->hole_at) {
			*out++ = file->bytes.data[at];
		} else if (at >= file->hole_at + file->hole_bytes) {
			*out++ = file->bytes.data[at - file->hole_bytes];
		} else {
			*out++ = (uint8_t)text[phase];
			phase = phase + 1 < period ? phase + 1 : 0;
		}
	}
}

static int read_range(void *context, uint32_t index, uint64_t offset, void *out, size_t size,
		      struct error *err)
{
	struct sample *sample = context;

	REQUIRE(index < sample->count && size <= sample->listing[index].size_bytes &&
		offset <= sample->listing[index].size_bytes - size);
	sample->bytes_read += size;
	if (sample->read_budget_bytes && sample->bytes_read > sample->read_budget_bytes)
		return error_set(err, -EIO, "the disk failed");

	const struct sample_file *file = &sample->files[index];
	if (file->hole_bytes > 0)
		read_with_hole(file, offset, out, size);
	else if (size > 0)
		memcpy(out, file->bytes.data + offset, size);
	return 0;
}

static int check_node(const struct key_visit *visit, void *context)
{
	const struct reading *reading = context;

	REQUIRE(visit->depth < TREE_DEPTH_MAX);
	REQUIRE(!visit->parent || node_has_keys(visit->parent->node) == (visit->node->key != NULL));
	if (visit->node->kind != NODE_TENSOR)
		return 0;

	const struct tensor *tensor = visit->node->tensor;
	REQUIRE(tensor->dtype && tensor->element_size > 0 && tensor_bytes(tensor) != UINT64_MAX);
	for (uint32_t i = 0; i < tensor->piece_count; i++) {
		const struct piece *piece = &tensor->pieces[i];
		uint64_t from, to;

		REQUIRE(piece->blob < reading->blob_count && piece_span(tensor, piece, &from, &to));
		REQUIRE(to <= reading->blobs[piece->blob].size_bytes);
	}
	return 0;
}

static void check_blob(const struct sample *sample, const struct blob *blob,
		       const struct storage *storage)
{
	REQUIRE(blob->key && blob->element_size > 0 && blob->size_bytes % blob->element_size == 0);
	const struct file_set *files = members_files(sample->reading.members, &sample->set);

	REQUIRE(storage->file < files->count);
	REQUIRE(storage->memory ||
		storage->offset + storage->stored_bytes <= files->files[storage->file].size_bytes);
	if (storage->encoding == STORAGE_RAW)
		REQUIRE(!storage->memory && storage->stored_bytes == blob->size_bytes);
}

static void check_reading(struct sample *sample)
{
	struct reading *reading = &sample->reading;

	for (uint32_t i = 0; i < reading->blob_count; i++)
		check_blob(sample, &reading->blobs[i], &reading->storages[i]);
	for (uint32_t i = 0; i < reading->document_count; i++)
		REQUIRE(key_walk(reading->documents[i].root, check_node, reading) == 0);
	for (uint32_t i = 0; i < reading->problem_count; i++) {
		const struct problem *problem = &reading->problems[i];

		REQUIRE(problem->kind && problem->key && *problem->message);
		for (const char *letter = problem->message; *letter; letter++)
			REQUIRE((uint8_t)*letter >= ' ');
	}
}

static int compare_files(const void *left, const void *right)
{
	return strcmp(((const struct sample_file *)left)->name,
		      ((const struct sample_file *)right)->name);
}

int sample_try_read(struct sample *sample, struct error *err)
{
	qsort(sample->files, sample->count, sizeof(*sample->files), compare_files);
	for (uint32_t i = 0; i < sample->count; i++) {
		const struct sample_file *file = &sample->files[i];

		sample->listing[i] =
			(struct file){ .name = file->name,
				       .size_bytes = file->bytes.size + file->hole_bytes };
	}
	sample->set = (struct file_set){ sample->is_folder, sample->count, sample->listing,
					 read_range, .context = sample };
	sample->bytes_read = 0;
	reading_free(&sample->reading);

	int rc = formats_read(&sample->set, &sample->reading, err);
	if (rc == 0)
		check_reading(sample);
	return rc;
}

const struct reading *sample_read(struct sample *sample)
{
	struct error err;

	REQUIRE_THAT(sample_try_read(sample, &err) == 0, "%s", err.message);
	return &sample->reading;
}

void sample_read_blobs(struct sample *sample)
{
	static uint8_t bytes[READ_BYTES_MAX];
	struct storage_reader *reader = storage_reader_new(&sample->set, &sample->reading);
	struct error err;

	for (uint32_t blob = 0; blob < sample->reading.blob_count; blob++) {
		uint64_t size = sample->reading.blobs[blob].size_bytes;
		int rc = storage_read(reader, blob, 0, bytes,
				      size < sizeof(bytes) ? size : sizeof(bytes), &err);

		REQUIRE_THAT(rc == 0 || rc == ERROR_DAMAGED, "%s", err.message);
	}
	storage_reader_free(reader);
	for (uint32_t i = 0; i < sample->reading.checksum_count; i++) {
		const char *key;
		int rc = checksum_verify(&sample->set, &sample->reading,
					 &sample->reading.checksums[i], &key, &err);

		REQUIRE_THAT(rc == 0 || (rc == ERROR_DAMAGED && key), "%s", err.message);
	}
}

struct node *sample_node(struct sample *sample, const char *key)
{
	const struct reading *reading = sample->set.read ? &sample->reading : sample_read(sample);
	struct node *node;
	struct error err;

	REQUIRE_THAT(reading->document_count > 0, "no document: %s",
		     reading->problem_count ? reading->problems->message : "no problem either");
	if (!*key)
		return reading->documents->root;
	REQUIRE_THAT(key_find(reading->documents->root, key, &node, &err) == 0, "%s", err.message);
	return node;
}

/* Gives the count of its elements. */
static uint64_t place_piece(const struct tensor *tensor, const struct piece *piece,
			    const uint8_t *blob, uint8_t *out)
{
	uint32_t size = tensor->element_size;
	uint64_t count = 1;

	for (uint32_t d = 0; d < tensor->dims; d++)
		count *= piece->shape[d];
	for (uint64_t i = 0; i < count; i++) {
		uint64_t rest = i, from = piece->offset, to = 0, stride = size;

		for (uint32_t d = tensor->dims; d-- > 0; rest /= piece->shape[d]) {
			from += rest % piece->shape[d] * (uint64_t)piece->strides[d];
			to += (piece->start[d] + rest % piece->shape[d]) * stride;
			stride *= tensor->shape[d];
		}
		for (uint32_t byte = 0; byte < size; byte++)
			out[to + byte] = blob[from + (tensor->big_endian ? size - 1 - byte : byte)];
	}
	return count;
}

int sample_elements(struct sample *sample, const struct tensor *tensor, struct buffer *out,
		    struct error *err)
{
	struct storage_reader *reader = storage_reader_new(&sample->set, &sample->reading);
	uint8_t *elements = buffer_extend(out, tensor_bytes(tensor));
	struct buffer blob = { 0 };
	uint64_t placed = 0;
	int rc = 0;

	for (uint32_t i = 0; rc == 0 && i < tensor->piece_count; i++) {
		const struct piece *piece = &tensor->pieces[i];
		uint64_t size = sample->reading.blobs[piece->blob].size_bytes;

		blob.size = 0;
		rc = storage_read(reader, piece->blob, 0, buffer_extend(&blob, size), size, err);
		if (rc == 0)
			placed += place_piece(tensor, piece, blob.data, elements);
	}
	buffer_free(&blob);
	storage_reader_free(reader);
	if (rc == 0 && placed != tensor_elements(tensor))
		return error_set(err, ERROR_DAMAGED, "the pieces do not fill the tensor");
	return rc;
}

const struct problem *sample_problem(struct sample *sample, const char *kind, const char *words)
{
	const struct reading *reading = sample_read(sample);
	const struct problem *problem = reading->problems;

	REQUIRE_THAT(reading->problem_count > 0, "no problem, where one should be %s", kind);
	REQUIRE_THAT(reading->problem_count == 1, "%s\nand also %s", problem[0].message,
		     problem[1].message);
	REQUIRE_THAT(strcmp(problem->kind, kind) == 0 && strstr(problem->message, words),
		     "%s: %s\nshould be %s: %s", problem->kind, problem->message, kind, words);
	return problem;
}

void sample_refused(struct sample *sample, const char *kind, const char *words)
{
	sample_problem(sample, kind, words);
	REQUIRE(sample->reading.document_count == 0);
	sample_free(sample);
}

struct sample *sample_safetensors(const char *header, uint64_t data_bytes)
{
	struct sample *sample = sample_of("a.safetensors", "");

	buffer_u64(&sample->files->bytes, strlen(header));
	buffer_printf(&sample->files->bytes, "%s", header);
	sample_hole(sample->files, NULL, data_bytes);
	return sample;
}
