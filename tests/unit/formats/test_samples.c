/* The readers find in each sample exactly the tensors that its framework loads. */
#include "proto/key.h"
#include "tests/unit/formats/sample.h"

#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>

/* These files name no fields, so a field goes by its position. */
static const struct {
	const char *sample, *name, *position;
} positions[] = {
	{ ".pickle", ".count", ".0" },
	{ ".pickle", ".mu", ".1" },
	{ ".pickle", ".nu", ".2" },
	{ ".bson", ".state", ".1" },
};

static void key_in_file(const char *path, const char *key, char *out, size_t size)
{
	(void)snprintf(out, size, "%s", key);
	for (size_t i = 0; i < sizeof(positions) / sizeof(positions[0]); i++) {
		const char *name = strstr(key, positions[i].name);

		if (name && strstr(path, positions[i].sample))
			(void)snprintf(out, size, "%.*s%s%s", (int)(name - key), key,
				       positions[i].position, name + strlen(positions[i].name));
	}
}

struct listing {
	struct sample *sample;
	const char *file; /* NULL if the document is the whole sample */
	json_t *tensors;
};

static int list_tensor(const struct key_visit *visit, void *context)
{
	struct listing *listing = context;
	uint8_t digest[SHA256_DIGEST_LENGTH];
	struct buffer elements = { 0 }, hex = { 0 };
	struct error err;

	if (visit->node->kind != NODE_TENSOR)
		return 0;

	const struct tensor *tensor = visit->node->tensor;
	ck_assert_msg(sample_elements(listing->sample, tensor, &elements, &err) == 0, "%s: %s",
		      visit->key, err.message);
	SHA256(elements.data, elements.size, digest);
	for (size_t i = 0; i < sizeof(digest); i++)
		buffer_printf(&hex, "%02x", digest[i]);

	json_t *shape = json_array();
	for (uint32_t d = 0; d < tensor->dims; d++)
		json_array_append_new(shape, json_integer((json_int_t)tensor->shape[d]));
	json_array_append_new(listing->tensors,
			      json_pack("{ss ss? ss so ss}", "key", visit->key, "file",
					listing->file, "dtype", tensor->dtype, "shape", shape,
					"sha256", buffer_text(&hex)));
	buffer_free(&elements);
	buffer_free(&hex);
	return 0;
}

static bool contains(json_t *array, const json_t *wanted)
{
	json_t *item;
	size_t index;

	json_array_foreach(array, index, item)
		if (json_equal(item, wanted))
			return true;
	return false;
}

static void check_sample(const char *path, json_t *expected)
{
	struct sample *sample = sample_load(path);
	const struct reading *reading = sample_read(sample);
	struct listing listing = { sample, .tensors = json_array() };
	json_t *tensor;
	size_t index;

	ck_assert_msg(reading->problem_count == 0, "%s: %s", path, reading->problems->message);
	for (uint32_t i = 0; i < reading->document_count; i++) {
		const struct document *document = &reading->documents[i];
		bool is_whole =
			!*document->name ||
			(!sample->is_folder && strcmp(document->name, sample->files->name) == 0);

		listing.file = is_whole ? NULL : document->name;
		ck_assert_int_eq(key_walk(document->root, list_tensor, &listing), 0);
	}
	json_array_foreach(expected, index, tensor) {
		char key[256];

		key_in_file(path, json_string_value(json_object_get(tensor, "key")), key,
			    sizeof(key));
		json_object_set_new(tensor, "key", json_string(key));
		ck_assert_msg(contains(listing.tensors, tensor), "%s: %s is missing or differs",
			      path, key);
	}
	ck_assert_msg(json_array_size(listing.tensors) == json_array_size(expected),
		      "%s has tensors that its framework does not load", path);
	json_decref(listing.tensors);
	sample_free(sample);
}

START_TEST(every_tensor_matches_in_key_dtype_shape_and_hash)
{
	json_t *expectations = sample_expectations(), *expected;
	const char *path;

	ck_assert_uint_gt(json_object_size(expectations), 30);
	json_object_foreach(expectations, path, expected)
		check_sample(path, expected);
	json_decref(expectations);
}
END_TEST

START_TEST(formats_are_told_by_content)
{
	static const char *const cases[][2] = {
		{ "torch/train_state.pt", "pytorch" },
		{ "torch/legacy.pt", "pytorch-legacy" },
		{ "torch/checkpoint-3/model.safetensors", "safetensors" },
		{ "torch/checkpoint-3/config.json", "json" },
		{ "jax/3_params.pickle", "pickle" },
		{ "jax/fortran.npy", "npy" },
		{ "jax/deflated.npz", "npz" },
		{ "jax/flax_state.msgpack", "flax-msgpack" },
		{ "julia/model-2021-07-14T22:10:34.674.bson", "bson" },
		{ "other/model.gguf", "gguf" },
		{ "other/model.eqx", "equinox" },
		{ "other/plain.joblib", "pickle" },
	};

	for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
		struct sample *sample = sample_load(cases[i][0]);

		strcpy(sample->files->name, "checkpoint_7");
		ck_assert_uint_eq(sample_read(sample)->document_count, 1);
		ck_assert_str_eq(sample->reading.documents->format, cases[i][1]);
		sample_free(sample);
	}
}
END_TEST

START_TEST(encoded_blobs_read_alike_in_any_order)
{
	static const char *const cases[][2] = {
		{ "jax/deflated.npz", "kernel" },
		{ "jax/opt_state_protocol2.pickle", "0.1.dense.kernel" },
		{ "jax/orbax_default", "a.x" },
	};
	struct sample *sample = sample_load(cases[_i][0]);
	const struct tensor *tensor = sample_node(sample, cases[_i][1])->tensor;
	struct storage_reader *reader = storage_reader_new(&sample->set, &sample->reading);
	uint32_t blob = tensor->pieces->blob;
	struct buffer whole = { 0 };
	struct error err;
	uint8_t part[512];

	ck_assert_int_ne(sample->reading.storages[blob].encoding, STORAGE_RAW);
	ck_assert_int_eq(sample_elements(sample, tensor, &whole, &err), 0);
	for (int round = 0; round < 100; round++) {
		size_t size = test_random_below(sizeof(part));
		uint64_t offset = test_random_below(whole.size - size + 1);

		ck_assert_int_eq(storage_read(reader, blob, offset, part, size, &err), 0);
		ck_assert_mem_eq(part, whole.data + offset, size);
	}

	sample->bytes_read = 0;
	for (uint64_t offset = 0; offset < whole.size; offset += 64)
		ck_assert_int_eq(storage_read(reader, blob, offset, part, 64, &err), 0);
	ck_assert_uint_le(sample->bytes_read, sample->reading.storages[blob].stored_bytes);
	ck_assert_int_eq(storage_read(reader, blob, whole.size, part, 1, &err), ERROR_INVALID);
	buffer_free(&whole);
	storage_reader_free(reader);
	sample_free(sample);
}
END_TEST

START_TEST(trees_without_files_join_as_their_files_do)
{
	struct sample *sample = sample_load("deepspeed/stage3");
	const struct reading *files = sample_read(sample);
	const struct document *last = &files->documents[files->document_count - 1];
	struct buffer expected = { 0 }, elements = { 0 };
	struct reading trees = { 0 };
	struct error err;

	ck_assert_str_eq(last->name, ZERO_WEIGHTS_NAME);
	ck_assert_int_eq(formats_join(files->documents, files->document_count - 1, &trees, &err),
			 0);
	ck_assert_uint_eq(trees.document_count, files->document_count);

	const struct node *joined = trees.documents[trees.document_count - 1].root;
	sample_elements(sample, node_child(last->root, "conv.weight")->tensor, &expected, &err);
	sample_elements(sample, node_child(joined, "conv.weight")->tensor, &elements, &err);
	ck_assert_uint_eq(elements.size, sizeof(float[5][5][2]));
	ck_assert_mem_eq(elements.data, expected.data, elements.size);
	buffer_free(&expected);
	buffer_free(&elements);
	reading_free(&trees);
	sample_free(sample);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("samples");
	TCase *tests = tcase_create("samples");

	tcase_add_test(tests, every_tensor_matches_in_key_dtype_shape_and_hash);
	tcase_add_test(tests, trees_without_files_join_as_their_files_do);
	tcase_add_test(tests, formats_are_told_by_content);
	tcase_add_loop_test(tests, encoded_blobs_read_alike_in_any_order, 0, 3);
	suite_add_tcase(suite, tests);
	return suite;
}
