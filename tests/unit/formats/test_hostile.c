/* Files that no framework would write are refused at a stated limit, and huge honest ones cost
 * only their metadata. */
#include "proto/limits.h"
#include "tests/unit/formats/sample.h"

#include <string.h>
#include <zlib.h>

#define PUT(buffer, literal) buffer_put(buffer, literal, sizeof(literal) - 1)

static void repeat(struct buffer *bytes, const char *text, int times)
{
	while (times-- > 0)
		buffer_put(bytes, text, strlen(text));
}

static void expect_refusal(struct sample *sample, const char *kind, const char *words)
{
	sample_problem(sample, kind, words);
	ck_assert_uint_eq(sample->reading.document_count, 0);
	sample_free(sample);
}

START_TEST(a_call_in_a_pickle_is_only_data)
{
	struct sample *sample =
		sample_of("a.pkl", "\x80\x02\x63\x62uiltins\nprint\n\x8c\x02hi\x85R.");

	ck_assert_int_eq(sample_node(sample, "")->kind, NODE_OBJECT);
	ck_assert_str_eq(sample_node(sample, "")->type, "builtins.print");
	ck_assert_str_eq(sample_node(sample, "0")->text.bytes, "hi");
	sample_free(sample);
}
END_TEST

START_TEST(a_list_that_holds_itself_ends_in_a_cycle)
{
	struct sample *sample = sample_of("a.pkl", "\x80\x02]q\0h\0a.");

	ck_assert_int_eq(sample_node(sample, "0")->kind, NODE_CYCLE);
	sample_free(sample);
}
END_TEST

START_TEST(deep_nesting_is_refused_in_every_syntax)
{
	struct sample *pickle = sample_of("a.pkl", "\x80\x02)");
	struct sample *msgpack = sample_of("a.msgpack", "\x81\xa1x");
	struct sample *json = sample_of("config.json", "");
	struct sample *bson = sample_of("a.bson", "\1\1\1\1");

	repeat(&pickle->files->bytes, "\x85", 100000);
	repeat(&pickle->files->bytes, ".", 1);
	expect_refusal(pickle, "too-large", "more than 200 deep");
	repeat(&msgpack->files->bytes, "\x91", 100000);
	expect_refusal(msgpack, "too-large", "more than 200 deep");
	repeat(&json->files->bytes, "[", 100000);
	expect_refusal(json, "too-large", "depth");
	for (int i = 0; i < 100000; i++)
		PUT(&bson->files->bytes, "\3x\0\1\1\1\1");
	expect_refusal(bson, "too-large", "deep");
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

START_TEST(claimed_sizes_are_not_believed)
{
	expect_refusal(sample_of("a.pkl", "\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\xff."),
		       "truncated", "inside a value");
	expect_refusal(sample_of("a.pkl", "\x80\x02Nr\xff\xff\xff\xff."), "damaged",
		       "impossible number");
	expect_refusal(sample_of("a.msgpack", "\x81\xa1x\xdd\xff\xff\xff\xff"), "truncated",
		       "ends at byte 8");
	expect_refusal(sample_of("a.npy", "\x93NUMPY\1\0\x32\0"
					  "{'descr': '<f4', 'shape': (4294967296,4294967296)}"),
		       "damaged", "impossibly large");
}
END_TEST

static struct sample *safetensors_of(const char *header, uint64_t data_bytes)
{
	struct sample *sample = sample_of("a.safetensors", "");
	struct sample_file *file = sample->files;

	buffer_u64(&file->bytes, strlen(header));
	repeat(&file->bytes, header, 1);
	file->hole_at = file->bytes.size;
	file->hole_bytes = data_bytes;
	return sample;
}

START_TEST(overlapping_tensors_are_a_problem)
{
	struct sample *sample =
		safetensors_of("{\"a\":{\"dtype\":\"U8\",\"shape\":[4],\"data_offsets\":[0,4]},"
			       "\"b\":{\"dtype\":\"U8\",\"shape\":[4],\"data_offsets\":[2,6]}}",
			       6);

	sample_problem(sample, "damaged", "overlap");
	sample_free(sample);
}
END_TEST

START_TEST(a_name_cannot_put_escape_codes_in_a_message)
{
	expect_refusal(safetensors_of("{\"\\u001b[2J\\u009b\":{}}", 0), "damaged", "\"?[2J??\"");
}
END_TEST

START_TEST(a_view_cannot_leave_its_storage)
{
	struct sample *sample = sample_load("torch/views.pt");

	sample_replace(sample, "views.pt", "K!K\x10", "K\"K\x10");
	expect_refusal(sample, "inconsistent", "outside its storage");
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
	expect_refusal(sample, "too-large", "256 MiB");
}
END_TEST

START_TEST(a_grid_of_countless_chunks_is_refused)
{
	struct sample *sample = sample_load("jax/orbax_no_ocdbt");

	sample_replace(sample, "b/.zarray", "\"shape\":[8]", "\"shape\":[8000000000000]");
	expect_refusal(sample, "too-large", "chunks");
}
END_TEST

static void expect_metadata_only(struct sample *sample, const char *key, uint64_t size_bytes)
{
	ck_assert_uint_eq(tensor_bytes(sample_node(sample, key)->tensor), size_bytes);
	ck_assert_uint_eq(sample->reading.problem_count, 0);
	ck_assert_uint_lt(sample->bytes_read, 64 * KIB);
	sample_free(sample);
}

START_TEST(terabytes_are_described_from_their_metadata)
{
	struct sample *pickle =
		sample_of("a.pkl", "\x80\x05\x63numpy._core.numeric\n_frombuffer\n(\x8e");
	struct sample *bytes = sample_of("a.pkl", "\x80\x04\x8e");

	buffer_u64(&pickle->files->bytes, 2 * TIB);
	pickle->files->hole_at = pickle->files->bytes.size;
	pickle->files->hole_bytes = 2 * TIB;
	PUT(&pickle->files->bytes,
	    "cnumpy\ndtype\n\x8c\x02u2\x85RJ\0\0\x10\0J\0\0\x10\0\x86\x8c\x01"
	    "CtR.");
	expect_metadata_only(pickle, "", 2 * TIB);

	buffer_u64(&bytes->files->bytes, 5 * GIB);
	bytes->files->hole_at = bytes->files->bytes.size;
	bytes->files->hole_bytes = 5 * GIB;
	PUT(&bytes->files->bytes, ".");
	expect_metadata_only(bytes, "", 5 * GIB);

	expect_metadata_only(
		safetensors_of("{\"w\":{\"dtype\":\"BF16\",\"shape\":[1048576,1048576],"
			       "\"data_offsets\":[0,2199023255552]}}",
			       2 * TIB),
		"w", 2 * TIB);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("hostile");
	TCase *tests = tcase_create("hostile");

	tcase_add_test(tests, a_call_in_a_pickle_is_only_data);
	tcase_add_test(tests, a_list_that_holds_itself_ends_in_a_cycle);
	tcase_add_test(tests, deep_nesting_is_refused_in_every_syntax);
	tcase_add_test(tests, shared_references_cannot_blow_up);
	tcase_add_test(tests, claimed_sizes_are_not_believed);
	tcase_add_test(tests, overlapping_tensors_are_a_problem);
	tcase_add_test(tests, a_name_cannot_put_escape_codes_in_a_message);
	tcase_add_test(tests, a_view_cannot_leave_its_storage);
	tcase_add_test(tests, a_pickle_that_inflates_without_end_is_refused);
	tcase_add_test(tests, a_grid_of_countless_chunks_is_refused);
	tcase_add_test(tests, terabytes_are_described_from_their_metadata);
	suite_add_tcase(suite, tests);
	return suite;
}
