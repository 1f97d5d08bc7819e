/* Damaged, unfinished and mistaken files are called what they are, and never crash a reader. */
#include "tests/unit/formats/sample.h"

#include <string.h>

#define ROUNDS 100
#define SHARD "model-00002-of-00003.safetensors"
#define ORBAX_DATA "ocdbt.process_0/d/3f074f70cb9f6a87ddcb350b297b71ee"

/* Metadata lies mostly at the ends of a file. */
static size_t pick_place(size_t size)
{
	size_t near = test_random_below(size < 2048 ? size : 2048);

	switch (test_random_below(3)) {
	case 0:
		return near;
	case 1:
		return size - 1 - near;
	default:
		return test_random_below(size);
	}
}

static void mutate(struct buffer *bytes)
{
	size_t at = pick_place(bytes->size), run = 1 + test_random_below(8);

	run = run < bytes->size - at ? run : bytes->size - at;
	switch (test_random_below(5)) {
	case 0:
		bytes->size = at + 1;
		break;
	case 1:
		bytes->data[at] ^= (uint8_t)(1 << test_random_below(8));
		break;
	case 2:
		memset(bytes->data + at, test_random_below(2) ? 0xff : 0, run);
		break;
	case 3:
		memmove(bytes->data + at, bytes->data + test_random_below(bytes->size - run + 1),
			run);
		break;
	default:
		test_random_fill(bytes->data + at, run);
	}
}

static void read_mutations(const char *path)
{
	struct sample *sample = sample_load(path);

	sample_read(sample); /* which sorts the files */
	for (int round = 0; round < ROUNDS; round++) {
		struct buffer *bytes = &sample->files[test_random_below(sample->count)].bytes;
		struct buffer sound = *bytes;

		*bytes = (struct buffer){ 0 };
		buffer_put(bytes, sound.data, sound.size);
		for (uint64_t edits = 1 + test_random_below(2); edits > 0; edits--)
			mutate(bytes);
		sample_read(sample);
		sample_read_blobs(sample);
		buffer_free(bytes);
		*bytes = sound;
	}
	sample_free(sample);
}

static void read_truncations(const char *path)
{
	struct sample *sample = sample_load(path);
	size_t size = sample->files->bytes.size;

	/* Equinox marks no end, and an empty ".zip" is not known to have been a checkpoint. */
	bool shows_cuts = !sample->is_folder && !strstr(path, ".eqx") && !strstr(path, ".zip");

	/* A GGUF file ends in padding, which nothing needs. */
	if (strstr(path, ".gguf"))
		size -= 64;
	for (int round = 0; shows_cuts && round < ROUNDS / 4; round++) {
		sample->files->bytes.size = round ? pick_place(size) : 0;
		ck_assert(sample_problem(sample, "truncated", sample->files->name)->unreadable);
		ck_assert_uint_eq(sample->reading.document_count + sample->reading.blob_count, 0);
	}
	sample_free(sample);
}

static void read_from_failing_disk(const char *path)
{
	struct sample *sample = sample_load(path);
	struct error err;

	sample_read(sample);

	uint64_t needed = sample->bytes_read;
	for (int round = 0; round < ROUNDS / 10; round++) {
		sample->read_budget_bytes = 1 + test_random_below(needed - 1);
		ck_assert_int_eq(sample_try_read(sample, &err), -EIO);
	}
	sample_free(sample);
}

static void each_sample(void (*check)(const char *path))
{
	json_t *expectations = sample_expectations(), *expected;
	const char *path;

	json_object_foreach(expectations, path, expected)
		check(path);
	json_decref(expectations);
}

START_TEST(mutated_samples_give_sound_readings)
{
	each_sample(read_mutations);
}
END_TEST

START_TEST(a_file_cut_anywhere_is_called_truncated)
{
	each_sample(read_truncations);
}
END_TEST

START_TEST(a_failed_read_is_an_error_and_not_the_files_fault)
{
	each_sample(read_from_failing_disk);
}
END_TEST

static const struct {
	const char *name, *text, *kind, *words;
} impostors[] = {
	{ "model.safetensors",
	  "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 42\n", "lfs-pointer",
	  "not the 42 bytes" },
	{ "pytorch_model.bin", "\n<!DOCTYPE html><title>404</title>", "html", "download it again" },
	{ "model.pt", "{\"error\": \"Invalid credentials\"}", "damaged", "no known format" },
	{ "model.ckpt", "\x89HDF\r\n", "unsupported", "HDF5" },
	{ "__0_0.distcp", "PK\3\4", "missing-file", "whole folder" },
	{ "config.json", "{\"a\": [1,", "truncated", "(JSON)" },
};

START_TEST(an_impostor_is_called_what_it_is)
{
	struct sample *sample =
		sample_new(impostors[_i].name, impostors[_i].text, strlen(impostors[_i].text));

	sample_problem(sample, impostors[_i].kind, impostors[_i].words);
	sample_free(sample);
}
END_TEST

START_TEST(zeros_are_a_problem_only_under_a_checkpoints_name)
{
	const uint8_t zeros[4096] = { 0 };
	struct sample *sample = sample_new("model.pt", zeros, sizeof(zeros));

	sample_problem(sample, "damaged", "zeros");
	strcpy(sample->files->name, "tokens.bin");
	ck_assert_uint_eq(sample_read(sample)->problem_count, 0);
	sample_free(sample);
}
END_TEST

static const struct {
	const char *sample, *file, *kind, *words;
	uint32_t documents;
} losses[] = {
	{ "torch/sharded_safetensors", SHARD, "missing-file", SHARD, 4 },
	{ "torch/dcp_2_ranks", ".metadata", "unfinished", "no .metadata", 0 },
	{ "torch/dcp_2_ranks", "__1_0.distcp", "missing-file", "__1_0.distcp (PyTorch DCP)", 1 },
	{ "jax/orbax_default", "_METADATA", "unfinished", "no _METADATA", 0 },
	{ "jax/orbax_default", "manifest.ocdbt", "unfinished", "manifest.ocdbt", 0 },
	{ "jax/orbax_default", ORBAX_DATA, "missing-file", ORBAX_DATA, 1 },
	{ "jax/orbax_no_ocdbt", "a.x/0", "inconsistent", "\"a.x\": 1 of its 1 chunks", 1 },
	{ "jax/orbax_no_ocdbt", "b/.zarray", "inconsistent", "not stored", 1 },
};

START_TEST(a_lost_file_is_one_problem_and_the_rest_is_read)
{
	struct sample *sample = sample_load(losses[_i].sample);

	sample_remove(sample, losses[_i].file);
	sample_problem(sample, losses[_i].kind, losses[_i].words);
	ck_assert_uint_eq(sample->reading.document_count, losses[_i].documents);
	sample_free(sample);
}
END_TEST

static const struct {
	const char *sample, *file, *old, *new, *kind, *words;
} edits[] = {
	{ "jax/orbax_no_ocdbt", "b/.zarray", "<f8", "<f4", "inconsistent", "holds 64 bytes" },
	{ "jax/orbax_no_ocdbt", "b/.zarray", "zstd", "blosc", "unsupported", "blosc" },
	{ "jax/orbax_default", "manifest.ocdbt", "FIh", "FIi", "damaged", "checksum" },
	{ "jax/orbax_manager", "3/default/_METADATA", "[24, 16]", "[25, 16]", "inconsistent",
	  "opt_state.0.mu.dense.kernel" },
	{ "jax/orbax_manager", "3/_CHECKPOINT_METADATA", "1798195285804521492", "null",
	  "unfinished", "never committed" },
	{ "torch/sharded_safetensors", "model.safetensors.index.json", "model.norm", "model.gone",
	  "inconsistent", "model.gone.weight" },
	{ "torch/sharded_safetensors", SHARD, "[16]", "[17]", "inconsistent", "need 34" },
	{ "torch/dcp_2_ranks", ".metadata", "K!K\x10", "K\"K\x10", "inconsistent",
	  "528 of its 544" },
};

START_TEST(metadata_that_disagrees_with_the_data_is_named)
{
	struct sample *sample = sample_load(edits[_i].sample);

	sample_replace(sample, edits[_i].file, edits[_i].old, edits[_i].new);
	sample_problem(sample, edits[_i].kind, edits[_i].words);
	sample_free(sample);
}
END_TEST

START_TEST(a_cut_data_file_of_a_folder_is_called_truncated)
{
	struct sample *sample = sample_load(_i ? "jax/orbax_default" : "torch/dcp_2_ranks");
	const char *name = _i ? ORBAX_DATA : "__0_0.distcp";

	sample_file(sample, name)->bytes.size /= 2;
	ck_assert_str_eq(sample_problem(sample, "truncated", name)->file, name);
	sample_free(sample);
}
END_TEST

START_TEST(a_large_chunk_of_the_wrong_size_fails_when_it_is_read)
{
	struct sample *sample = sample_load("jax/orbax_no_ocdbt");
	struct buffer elements = { 0 };
	struct error err;

	sample_replace(sample, "a.x/.zarray", "[4096]", _i ? "[4097]" : "[4095]");
	sample_replace(sample, "a.x/.zarray", "[4096]", _i ? "[4097]" : "[4095]");
	ck_assert_int_eq(
		sample_elements(sample, sample_node(sample, "a.x")->tensor, &elements, &err),
		ERROR_DAMAGED);
	ck_assert_ptr_nonnull(strstr(err.message, "tensor \"a.x\" in a.x/0"));
	buffer_free(&elements);
	sample_free(sample);
}
END_TEST

START_TEST(a_lost_value_is_never_read_as_something_else)
{
	struct sample *sample = sample_load(_i ? "jax/orbax_no_ocdbt" : "torch/dcp_2_ranks");

	sample_remove(sample, _i ? "b/.zarray" : "__0_0.distcp");
	if (!_i)
		sample_remove(sample, "__1_0.distcp");

	const struct node *lost = sample_node(sample, _i ? "b" : "step");
	ck_assert_int_eq(lost->kind, NODE_TENSOR);
	ck_assert_uint_eq(tensor_elements(lost->tensor), 1);
	ck_assert_uint_eq(lost->tensor->piece_count, 0);
	sample_free(sample);
}
END_TEST

START_TEST(folders_of_unfinished_saves_are_called_unfinished)
{
	struct sample *trainer = sample_load("torch/checkpoint-3");
	struct sample *orbax = sample_load("jax/orbax_default");

	sample_file(trainer, "checkpoint-is-incomplete.txt");
	sample_problem(trainer, "unfinished", "checkpoint-is-incomplete.txt");
	sample_nest(orbax, "7.orbax-checkpoint-tmp-0");
	sample_problem(orbax, "unfinished", "7.orbax-checkpoint-tmp-0 (Orbax)");
	sample_free(trainer);
	sample_free(orbax);
}
END_TEST

START_TEST(records_that_are_cut_evenly_are_called_truncated)
{
	struct sample *sample = sample_load("tiny/numpy/records.npy");

	ck_assert_str_eq(sample_node(sample, "")->tensor->dtype, "V20");
	sample->files->bytes.size -= 3;
	sample_refused(sample, "truncated", "needs 60 bytes");
}
END_TEST

START_TEST(a_changed_chunk_fails_its_crc32c)
{
	struct sample *sample = sample_load("jax/orbax_no_ocdbt");
	const char *key = NULL;
	struct error err;

	sample_remove(sample, "b/.zarray");
	PUT(&sample_file(sample, "b/zarr.json")->bytes,
	    "{\"shape\":[9],\"data_type\":\"uint8\",\"chunk_grid\":{\"name\":\"regular\","
	    "\"configuration\":{\"chunk_shape\":[9]}},"
	    "\"codecs\":[{\"name\":\"bytes\"},{\"name\":\"crc32c\"}]}");
	/* The check value of CRC-32C. */
	PUT(&sample_file(sample, "b/c/0")->bytes, "123456789\x83\x92\x06\xe3");

	const struct reading *reading = sample_read(sample);
	ck_assert_uint_eq(reading->checksum_count, 1);
	ck_assert_int_eq(checksum_verify(&sample->set, reading, reading->checksums, &key, &err), 0);
	sample_replace(sample, "b/c/0", "5", "x");
	ck_assert_int_eq(checksum_verify(&sample->set, reading, reading->checksums, &key, &err),
			 ERROR_DAMAGED);
	ck_assert_pstr_eq(key, "b");
	sample_free(sample);
}
END_TEST

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

Suite *test_suite(void)
{
	Suite *suite = suite_create("damage");
	TCase *tests = tcase_create("damage");

	tcase_add_test(tests, mutated_samples_give_sound_readings);
	tcase_add_test(tests, a_file_cut_anywhere_is_called_truncated);
	tcase_add_test(tests, a_failed_read_is_an_error_and_not_the_files_fault);
	tcase_add_loop_test(tests, an_impostor_is_called_what_it_is, 0, COUNT(impostors));
	tcase_add_test(tests, zeros_are_a_problem_only_under_a_checkpoints_name);
	tcase_add_loop_test(tests, a_lost_file_is_one_problem_and_the_rest_is_read, 0,
			    COUNT(losses));
	tcase_add_loop_test(tests, metadata_that_disagrees_with_the_data_is_named, 0, COUNT(edits));
	tcase_add_loop_test(tests, a_cut_data_file_of_a_folder_is_called_truncated, 0, 2);
	tcase_add_loop_test(tests, a_large_chunk_of_the_wrong_size_fails_when_it_is_read, 0, 2);
	tcase_add_loop_test(tests, a_lost_value_is_never_read_as_something_else, 0, 2);
	tcase_add_test(tests, folders_of_unfinished_saves_are_called_unfinished);
	tcase_add_test(tests, records_that_are_cut_evenly_are_called_truncated);
	tcase_add_test(tests, a_changed_chunk_fails_its_crc32c);
	suite_add_tcase(suite, tests);
	return suite;
}
