/* A file past a limit of docs/file-formats.md is refused, under a cap on address space. Check runs
 * each test in a process of its own. ASan reserves terabytes, so under it there is no cap, and the
 * tests that must first count to a large limit are left to the other build. */
#include "client/formats/orbax/crc32c.h"
#include "proto/limits.h"
#include "tests/unit/formats/sample.h"

#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <zlib.h>

#ifdef __SANITIZE_ADDRESS__
#define CAN_CAP false
#else
#define CAN_CAP true
#endif

#define CAP_BYTES (96 * MIB)
#define ZSTD_BLOCK_BYTES (128 * KIB)

static void cap_memory(uint64_t bytes)
{
	struct rlimit limit;

	ck_assert_int_eq(getrlimit(RLIMIT_AS, &limit), 0);
	limit.rlim_cur = CAN_CAP ? bytes : limit.rlim_cur;
	ck_assert_int_eq(setrlimit(RLIMIT_AS, &limit), 0);
}

static void cap_as_usual(void)
{
	cap_memory(CAP_BYTES);
}

static void repeat(struct buffer *bytes, const char *text, int times)
{
	while (times-- > 0)
		buffer_put(bytes, text, strlen(text));
}

START_TEST(deep_nesting_is_refused_in_every_syntax)
{
	struct sample *pickle = sample_of("a.pkl", "\x80\x02)");
	struct sample *msgpack = sample_of("a.msgpack", "\x81\xa1x");
	struct sample *json = sample_of("config.json", "");
	struct sample *bson = sample_of("a.bson", "\1\1\1\1");

	repeat(&pickle->files->bytes, "\x85", 100000);
	repeat(&pickle->files->bytes, ".", 1);
	sample_refused(pickle, "too-large", "more than 200 deep");
	repeat(&msgpack->files->bytes, "\x91", 100000);
	sample_refused(msgpack, "too-large", "more than 200 deep");
	repeat(&json->files->bytes, "[", 100000);
	sample_refused(json, "too-large", "depth");
	for (int i = 0; i < 100000; i++)
		PUT(&bson->files->bytes, "\3x\0\1\1\1\1");
	sample_refused(bson, "too-large", "deep");
}
END_TEST

START_TEST(shared_references_cannot_blow_up)
{
	struct sample *sample = sample_of("a.pkl", "\x80\x02)");

	repeat(&sample->files->bytes, "2\x86", 100); /* x = (x, x) */
	repeat(&sample->files->bytes, ".", 1);
	sample_problem(sample, "too-large", "shared references");
	ck_assert_uint_lt(sample->reading.arena.total_bytes, 40 * MIB);
	sample_free(sample);
}
END_TEST

/* The function and the arguments are in the memo, so each further call costs five bytes. */
static void expect_few_passes(struct sample *sample, const char *words)
{
	repeat(&sample->files->bytes, "q\2(", 1);
	repeat(&sample->files->bytes, "h\1h\2R", 10000);
	repeat(&sample->files->bytes, "t.", 1);
	sample->read_budget_bytes = 100 * MIB;
	sample_refused(sample, "too-large", words);
}

START_TEST(calls_cannot_have_the_same_bytes_read_without_end)
{
	struct sample *text = sample_of("a.pkl", "\x80\2c_codecs\nencode\nq\1X\0\0\x20\0");
	struct sample *storage =
		sample_of("a.pkl", "\x80\2ctorch.storage\n_load_from_bytes\nq\1B\x0a\0\x20\0");

	sample_hole(text->files, "a", 2 * MIB);
	PUT(&text->files->bytes, "\x8c\6latin1\x86");
	expect_few_passes(text, "shared references");
	sample_hole(storage->files, "\x98", 2 * MIB);
	PUT(&storage->files->bytes, "N.N.N.N.N.\x85");
	expect_few_passes(storage, "steps of work");
}
END_TEST

START_TEST(a_directory_cannot_have_one_member_read_without_end)
{
	struct sample *sample = sample_load("tiny/numpy/stored.npz");
	struct buffer *bytes = &sample->files->bytes;
	const uint8_t *first = memmem(bytes->data, bytes->size, "PK\1\2", 4);
	uint8_t entry[46 + sizeof("a.npy") - 1];
	size_t directory_at = (size_t)(first - bytes->data);

	memcpy(entry, first, sizeof(entry));
	bytes->size = directory_at;
	for (int i = 0; i < 100; i++)
		buffer_put(bytes, entry, sizeof(entry));
	PUT(bytes, "PK\5\6\0\0\0\0\x64\0\x64\0");
	buffer_u32(bytes, 100 * sizeof(entry));
	buffer_u32(bytes, (uint32_t)directory_at);
	PUT(bytes, "\0\0");
	sample_refused(sample, "damaged", "overlap");
}
END_TEST

START_TEST(a_zarr_description_past_64_kib_is_refused)
{
	struct sample *sample = sample_load("jax/orbax_no_ocdbt");

	sample_hole(sample_file(sample, "b/.zarray"), " ", 64 * KIB);
	sample_refused(sample, "too-large", "64 KiB");
}
END_TEST

/* A deflate stream of whole blocks of zeros can be repeated as it is. */
static void put_deflated_zeros(struct buffer *out, int mebibytes)
{
	static uint8_t zeros[MIB], packed[8 * KIB];
	z_stream stream = { .next_in = zeros,
			    .avail_in = sizeof(zeros),
			    .next_out = packed,
			    .avail_out = sizeof(packed) };

	ck_assert_int_eq(deflateInit2(&stream, 6, Z_DEFLATED, -MAX_WBITS, 8, Z_DEFAULT_STRATEGY),
			 Z_OK);
	ck_assert_int_eq(deflate(&stream, Z_FULL_FLUSH), Z_OK);
	while (mebibytes-- > 0)
		buffer_put(out, packed, stream.total_out);
	deflateEnd(&stream);
}

START_TEST(a_pickle_that_inflates_without_end_is_refused)
{
	struct sample *sample =
		sample_of("a.pt", "PK\3\4\0\0\0\0\x08\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"
				  "\x0a\0\0\0a/data.pkl");
	struct buffer *bytes = &sample->files->bytes;
	size_t data_at = bytes->size;

	put_deflated_zeros(bytes, 2048);

	size_t directory_at = bytes->size;
	PUT(bytes, "PK\1\2\0\0\0\0\0\0\x08\0\0\0\0\0\0\0\0\0");
	buffer_u32(bytes, (uint32_t)(directory_at - data_at));
	PUT(bytes, "\0\0\0\x80\x0a\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0a/data.pkl");
	PUT(bytes, "PK\5\6\0\0\0\0\1\0\1\0\x38\0\0\0");
	buffer_u32(bytes, (uint32_t)directory_at);
	PUT(bytes, "\0\0");
	sample_refused(sample, "too-large", "256 MiB");
}
END_TEST

START_TEST(a_grid_of_countless_chunks_is_refused)
{
	struct sample *sample = sample_load("jax/orbax_no_ocdbt");

	sample_replace(sample, "b/.zarray", "\"shape\":[8]", "\"shape\":[8000000000000]");
	sample_refused(sample, "too-large", "chunks");
}
END_TEST

/* A frame of that many runs of zeros, which asks for a window of 128 MiB. */
static void put_zstd_zeros(struct buffer *out, uint32_t blocks)
{
	PUT(out, "\x28\xb5\x2f\xfd\0\x88");
	while (blocks-- > 0)
		buffer_u32(out, ZSTD_BLOCK_BYTES << 3 | 2 | (blocks == 0));
}

static void seal_block(struct buffer *block)
{
	memcpy(block->data + 4, &(uint64_t){ block->size + CRC32C_BYTES }, 8);
	buffer_u32(block, crc32c(0, block->data, block->size));
}

START_TEST(an_index_node_that_inflates_without_end_is_refused)
{
	struct sample *sample = sample_load("jax/orbax_default");
	struct buffer *manifest = &sample_file(sample, "manifest.ocdbt")->bytes;

	manifest->size = 12;
	PUT(manifest, "\0\1");
	put_zstd_zeros(manifest, 4096);
	seal_block(manifest);
	cap_memory(CAP_BYTES + 128 * MIB); /* the window */
	sample_refused(sample, "too-large", "128 times");
}
END_TEST

START_TEST(chunks_that_are_read_in_turn_do_not_each_keep_a_huge_window)
{
	struct sample *sample = sample_load("jax/orbax_no_ocdbt");
	struct error err;
	char name[16];
	uint8_t byte;

	sample_replace(sample, "b/.zarray", "\"chunks\":[8]", "\"chunks\":[32768]");
	sample_replace(sample, "b/.zarray", "\"shape\":[8]", "\"shape\":[1048576]");
	sample_remove(sample, "b/0");
	for (int i = 0; i < 32; i++) {
		(void)snprintf(name, sizeof(name), "b/%d", i);
		put_zstd_zeros(&sample_file(sample, name)->bytes, 2);
	}

	const struct tensor *tensor = sample_node(sample, "b")->tensor;
	struct storage_reader *reader = storage_reader_new(&sample->set, &sample->reading);
	cap_memory(CAP_BYTES + 256 * MIB);
	for (uint32_t i = 0; i < 64; i++)
		ck_assert_msg(
			storage_read(reader, tensor->pieces[i % 32].blob, i, &byte, 1, &err) == 0,
			"%s", err.message);
	storage_reader_free(reader);
	sample_free(sample);
}
END_TEST

START_TEST(an_array_past_16_tib_is_refused)
{
	sample_refused(sample_safetensors("{\"w\":{\"dtype\":\"U8\",\"shape\":[17592186044417],"
					  "\"data_offsets\":[0,17592186044417]}}",
					  16 * TIB + 1),
		       "too-large", "16 TiB");
}
END_TEST

/* Nothing but a first member's name, and an end that claims the rest as its directory. */
static struct sample *npz_of(uint64_t count, uint64_t directory_bytes)
{
	struct sample *sample =
		sample_of("a.npz", "PK\3\4\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"
				   "\5\0\0\0a.npy");
	struct buffer *bytes = &sample->files->bytes;
	uint64_t directory_at = bytes->size;

	sample_hole(sample->files, NULL, directory_bytes);
	PUT(bytes, "PK\6\6");
	memset(buffer_extend(bytes, 28), 0, 28);
	buffer_u64(bytes, count);
	buffer_u64(bytes, directory_bytes);
	buffer_u64(bytes, directory_at);
	PUT(bytes, "PK\6\7\0\0\0\0");
	buffer_u64(bytes, directory_at + directory_bytes);
	PUT(bytes, "\1\0\0\0PK\5\6\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0");
	return sample;
}

START_TEST(an_archive_of_countless_arrays_is_refused)
{
	sample_refused(npz_of(BLOBS_MAX + 100, 200 * MIB), "too-large", "more than 2097152 arrays");
}
END_TEST

START_TEST(a_header_or_directory_past_256_mib_is_refused)
{
	struct sample *sample = sample_of("a.safetensors", "\1\0\0\x10\0\0\0\0{");

	sample_hole(sample->files, " ", 256 * MIB);
	sample_refused(sample, "too-large", "256 MiB");
	sample_refused(npz_of(1, 256 * MIB + 1), "too-large", "256 MiB");
}
END_TEST

/* The literals, with `text` 65 times between them. */
#define WITH_65(name, before, text, after)                                                         \
	with_65(sample_of(name, before), text, after, sizeof(after) - 1)

static struct sample *with_65(struct sample *sample, const char *text, const char *after,
			      size_t size)
{
	repeat(&sample->files->bytes, text, 65);
	buffer_put(&sample->files->bytes, after, size);
	return sample;
}

START_TEST(a_65th_dimension_is_refused_in_every_syntax)
{
	struct sample *samples[] = {
		WITH_65("a.npy", "\x93NUMPY\1\0\x9b\0{'descr':'|u1','shape':(", "1,", ")} "),
		WITH_65("a.safetensors", "\x95\0\0\0\0\0\0\0{\"w\":{\"shape\":[0", ",1", "]}}"),
		WITH_65("a.msgpack", "\x81\xa1x\xc7\x50\1\x93\xdc\0\x41", "\1", ""),
		WITH_65("a.pkl", "\x80\2ctorch._utils\n_rebuild_tensor_v2\n(NK\1(", "K\1", "ttR."),
	};
	struct sample *orbax = sample_load("jax/orbax_no_ocdbt");
	struct buffer shape = { 0 };

	for (size_t i = 0; i < sizeof(samples) / sizeof(samples[0]); i++)
		sample_refused(samples[i], "too-large", "more than 64 dimensions");
	repeat(&shape, "\"shape\":[8", 1);
	repeat(&shape, ",1", 64);
	sample_replace(orbax, "b/.zarray", "\"shape\":[8", buffer_text(&shape));
	sample_refused(orbax, "too-large", "more than 64 dimensions");
	buffer_free(&shape);
}
END_TEST

START_TEST(countless_values_are_refused_before_they_are_built)
{
	struct sample *msgpack = sample_of("a.msgpack", "\x81\xa1x\xdd\1\0\0\1");
	struct sample *json = sample_of("a.safetensors", "\6\0\0\1\0\0\0\0{\"a\":[");

	sample_hole(msgpack->files, NULL, TREE_NODES_MAX + 1);
	sample_refused(msgpack, "too-large", "more than 16777216 values");
	sample_hole(json->files, "0,", 16 * MIB);
	sample_refused(json, "too-large", "more than 8388608 values");
}
END_TEST

START_TEST(an_integer_past_1024_bytes_is_refused)
{
	struct sample *sample = sample_of("a.pkl", "\x80\2\x8b\1\4\0\0");

	sample_hole(sample->files, "1", 1025);
	sample_refused(sample, "too-large", "more than 1024 bytes");
}
END_TEST

START_TEST(text_past_its_limits_stays_in_the_file)
{
	struct sample *sample = sample_of("a.msgpack", "\x81\xa1x\xdc\0\x12");

	for (uint32_t i = 0; i < 18; i++) {
		uint32_t size = MIB + (i == 0);

		buffer_u8(&sample->files->bytes, 0xc6);
		buffer_u32(&sample->files->bytes, __builtin_bswap32(size));
		memset(buffer_extend(&sample->files->bytes, size), 'a', size);
	}
	ck_assert_int_eq(sample_node(sample, "x.0")->kind, NODE_TENSOR);
	ck_assert_int_eq(sample_node(sample, "x.16")->kind, NODE_BYTES);
	ck_assert_int_eq(sample_node(sample, "x.17")->kind, NODE_TENSOR);
	sample_free(sample);
}
END_TEST

START_TEST(problems_stop_at_1000)
{
	struct sample *sample =
		sample_of("m.safetensors.index.json", "{\"weight_map\":{\"a\":\"a\"");

	for (int i = 0; i < 2000; i++)
		buffer_printf(&sample->files->bytes, ",\"%d\":\"%d\"", i, i);
	PUT(&sample->files->bytes, "}}");
	sample->is_folder = true;
	ck_assert_uint_eq(sample_read(sample)->problem_count, 1000);
	sample_free(sample);
}
END_TEST

START_TEST(json_that_does_not_fit_in_memory_is_not_called_damaged)
{
	struct sample *sample = sample_of("a.safetensors", "\0\0\xf0\0\0\0\0\0{\"a\":[");
	struct error err;

	sample_hole(sample->files, "0,", 15 * MIB);
	ck_assert_int_eq(sample_try_read(sample, &err), -ENOMEM);
	sample_free(sample);
}
END_TEST

/* These formats state no totals, so each file is its head and then one thing over and over. */
static const struct {
	const char *name, *head, *repeated;
	uint64_t times;
	const char *words;
} floods[] = {
	{ "a.pkl", "\x80\4N", "\x98", 1 << 27, "more than 134217728 opcodes" },
	{ "a.pkl", "\x80\4N", "2", 1 << 25, "more than 16777216 values at once" },
	{ "a.pkl", "\x80\4N", "\x94", 1 << 25, "more than 16777216 values at once" },
	{ "a.pkl", "\x80\4N", "(", 1 << 24, "more than 200 deep" },
	{ "a.pkl", "\x80\4N", "(NNNNNNNNNNNNNNNN1", 1 << 22, "more than 2 GiB" },
	{ "a.pkl", "\x80\4]", "(NNNNNNNNNNNNNNNNe", 1 << 21, "more than 16777216 values and" },
	{ "a.msgpack", "\x81\xa1x\xdd\1\1\1\1", "\x9f\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1",
	  (1 << 20) + 1024, "more than 16777216 values" },
};

START_TEST(a_flood_is_refused_before_its_values_are_built)
{
	struct sample *sample =
		sample_new(floods[_i].name, floods[_i].head, strlen(floods[_i].head));

	sample_hole(sample->files, floods[_i].repeated,
		    floods[_i].times * strlen(floods[_i].repeated));
	sample_refused(sample, "too-large", floods[_i].words);
}
END_TEST

START_TEST(a_flood_of_bson_is_refused_before_its_values_are_built)
{
	struct sample *sample = sample_of("a.bson", "\1\1\1\1");
	uint8_t *nulls = buffer_extend(&sample->files->bytes, 33 * MIB);

	for (size_t at = 0; at < 33 * MIB; at += 2)
		memcpy(nulls + at, "\x0a", 2);
	sample_refused(sample, "too-large", "more than 16777216 values");
}
END_TEST

START_TEST(arrays_cannot_list_absent_chunks_out_of_proportion)
{
	struct sample *sample = sample_load("jax/orbax_no_ocdbt");

	sample_replace(sample, "b/.zarray", "\"chunks\":[8]", "\"chunks\":[8,1,1]");
	sample_replace(sample, "b/.zarray", "\"shape\":[8]", "\"shape\":[8,2048,1024]");
	sample_refused(sample, "too-large", "128 times");
}
END_TEST

/* An Orbax folder that lists the array "b". Its database is one leaf, the file "n", which is begun.
 */
static struct sample *database_begin(struct buffer **node)
{
	struct sample *sample = sample_of(
		"_METADATA", "{\"tree_metadata\":{\"b\":{\"key_metadata\":[{\"key\":\"b\"}]}}}");

	sample->is_folder = true;
	*node = &sample_file(sample, "n")->bytes;
	PUT(*node, "\x0c\xdb\x20\xde________\0\0\0\0");
	return sample;
}

static void database_end(struct sample *sample, struct buffer *node)
{
	struct buffer *manifest = &sample_file(sample, "manifest.ocdbt")->bytes;

	seal_block(node);
	PUT(manifest, "\x0c\xdb\x3a\x2a________\0\0________________\0\0\0\0\0\1\1\0n\1\1\0\0\0");
	buffer_varint(manifest, node->size);
	seal_block(manifest);
}

START_TEST(an_index_cannot_repeat_a_long_name_out_of_proportion)
{
	const int count = 200000, name_bytes = 4000;
	struct buffer *node;
	struct sample *sample = database_begin(&node);

	/* The sizes that each name shares with the one before, and then those that it adds. */
	buffer_varint(node, count);
	for (int i = 0; i < 2 * count - 1; i++)
		buffer_varint(node, i < count ? name_bytes : 0);
	repeat(node, "k", name_bytes);
	database_end(sample, node);
	sample_refused(sample, "too-large", "128 times");
}
END_TEST

START_TEST(chunks_cannot_all_name_the_same_bytes)
{
	const char *description =
		"{\"shape\":[8589934592],\"data_type\":\"uint8\",\"chunk_grid\":{\"name\":"
		"\"regular\",\"configuration\":{\"chunk_shape\":[8589934592]}},\"codecs\":[{"
		"\"name\":\"sharding_indexed\",\"configuration\":{\"chunk_shape\":[1048576],"
		"\"codecs\":[{\"name\":\"bytes\"}],\"index_codecs\":[{\"name\":\"bytes\"}]}}]}";
	const int count = 8192;
	struct buffer *node;
	struct sample *sample = database_begin(&node);

	PUT(node, "\2\2\5\x09"
		  "b/c/0zarr.json");
	buffer_varint(node, MIB + 2 * sizeof(uint64_t) * count);
	buffer_varint(node, strlen(description));
	PUT(node, "\0\0");
	memset(buffer_extend(node, MIB), 0, MIB);
	for (int i = 0; i < count; i++) {
		buffer_u64(node, 0);
		buffer_u64(node, MIB);
	}
	buffer_printf(node, "%s", description);
	database_end(sample, node);
	sample_problem(sample, "damaged", "the index of shard b/c/0");
	sample_free(sample);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("limits");
	TCase *tests = tcase_create("limits");

	tcase_add_checked_fixture(tests, cap_as_usual, NULL);
	tcase_add_test(tests, deep_nesting_is_refused_in_every_syntax);
	tcase_add_test(tests, shared_references_cannot_blow_up);
	tcase_add_test(tests, calls_cannot_have_the_same_bytes_read_without_end);
	tcase_add_test(tests, a_directory_cannot_have_one_member_read_without_end);
	tcase_add_test(tests, a_zarr_description_past_64_kib_is_refused);
	tcase_add_test(tests, a_pickle_that_inflates_without_end_is_refused);
	tcase_add_test(tests, a_grid_of_countless_chunks_is_refused);
	tcase_add_test(tests, an_index_node_that_inflates_without_end_is_refused);
	tcase_add_test(tests, chunks_that_are_read_in_turn_do_not_each_keep_a_huge_window);
	tcase_add_test(tests, an_array_past_16_tib_is_refused);
	tcase_add_test(tests, an_archive_of_countless_arrays_is_refused);
	tcase_add_test(tests, a_header_or_directory_past_256_mib_is_refused);
	tcase_add_test(tests, a_65th_dimension_is_refused_in_every_syntax);
	tcase_add_test(tests, countless_values_are_refused_before_they_are_built);
	tcase_add_test(tests, an_integer_past_1024_bytes_is_refused);
	tcase_add_test(tests, text_past_its_limits_stays_in_the_file);
	tcase_add_test(tests, problems_stop_at_1000);
	tcase_add_test(tests, arrays_cannot_list_absent_chunks_out_of_proportion);
	tcase_add_test(tests, an_index_cannot_repeat_a_long_name_out_of_proportion);
	tcase_add_test(tests, chunks_cannot_all_name_the_same_bytes);
	suite_add_tcase(suite, tests);
	if (CAN_CAP) {
		tests = tcase_create("capped");
		tcase_set_tags(tests, "native"); /* qemu ignores the cap */
		tcase_add_checked_fixture(tests, cap_as_usual, NULL);
		tcase_add_test(tests, json_that_does_not_fit_in_memory_is_not_called_damaged);
		tcase_add_loop_test(tests, a_flood_is_refused_before_its_values_are_built, 0,
				    sizeof(floods) / sizeof(floods[0]));
		tcase_add_test(tests, a_flood_of_bson_is_refused_before_its_values_are_built);
		suite_add_tcase(suite, tests);
	}
	return suite;
}
