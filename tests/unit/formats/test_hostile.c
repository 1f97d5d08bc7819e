/* Files that no framework would write are refused, and huge honest ones cost
 * only their metadata. */
#include "proto/limits.h"
#include "tests/unit/formats/sample.h"

#include <string.h>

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

START_TEST(claimed_sizes_are_not_believed)
{
	sample_refused(sample_of("a.pkl", "\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\xff."),
		       "truncated", "inside a value");
	sample_refused(sample_of("a.pkl", "\x80\x02Nr\xff\xff\xff\xff."), "damaged",
		       "impossible number");
	sample_refused(sample_of("a.msgpack", "\x81\xa1x\xdd\xff\xff\xff\xff"), "truncated",
		       "ends at byte 8");
	sample_refused(sample_of("a.npy", "\x93NUMPY\1\0\x32\0"
					  "{'descr': '<f4', 'shape': (4294967296,4294967296)}"),
		       "damaged", "impossibly large");
}
END_TEST

START_TEST(overlapping_tensors_are_a_problem)
{
	struct sample *sample =
		sample_safetensors("{\"a\":{\"dtype\":\"U8\",\"shape\":[4],\"data_offsets\":[0,4]},"
				   "\"b\":{\"dtype\":\"U8\",\"shape\":[4],\"data_offsets\":[2,6]}}",
				   6);

	sample_problem(sample, "damaged", "overlap");
	sample_free(sample);
}
END_TEST

START_TEST(a_name_cannot_put_escape_codes_in_a_message)
{
	sample_refused(sample_safetensors("{\"\\u001b[2J\\u009b\":{}}", 0), "damaged",
		       "\"?[2J??\"");
}
END_TEST

START_TEST(a_view_cannot_leave_its_storage)
{
	struct sample *sample = sample_load("torch/views.pt");

	sample_replace(sample, "views.pt", "K!K\x10", "K\"K\x10");
	sample_refused(sample, "inconsistent", "outside its storage");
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
	sample_hole(pickle->files, NULL, 2 * TIB);
	PUT(&pickle->files->bytes,
	    "cnumpy\ndtype\n\x8c\x02u2\x85RJ\0\0\x10\0J\0\0\x10\0\x86\x8c\x01"
	    "CtR.");
	expect_metadata_only(pickle, "", 2 * TIB);

	buffer_u64(&bytes->files->bytes, 5 * GIB);
	sample_hole(bytes->files, NULL, 5 * GIB);
	PUT(&bytes->files->bytes, ".");
	expect_metadata_only(bytes, "", 5 * GIB);

	expect_metadata_only(
		sample_safetensors("{\"w\":{\"dtype\":\"BF16\",\"shape\":[1048576,1048576],"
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
	tcase_add_test(tests, claimed_sizes_are_not_believed);
	tcase_add_test(tests, overlapping_tensors_are_a_problem);
	tcase_add_test(tests, a_name_cannot_put_escape_codes_in_a_message);
	tcase_add_test(tests, a_view_cannot_leave_its_storage);
	tcase_add_test(tests, terabytes_are_described_from_their_metadata);
	suite_add_tcase(suite, tests);
	return suite;
}
