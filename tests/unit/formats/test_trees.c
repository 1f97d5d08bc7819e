/* The conventions that formats.h states for trees and documents. */
#include "tests/unit/formats/sample.h"

#include <math.h>
#include <string.h>

#define BSON_SAMPLE "julia/model-2021-07-14T22:10:34.674.bson"

static const struct {
	const char *sample, *key;
	enum node_kind kind;
	const char *type;
} kinds[] = {
	{ "torch/train_state.pt", "", NODE_DICT, NULL },
	{ "torch/train_state.pt", "step", NODE_INT, NULL },
	{ "torch/train_state.pt", "model", NODE_DICT, "collections.OrderedDict" },
	{ "torch/train_state.pt", "model.0.weight", NODE_TENSOR, "torch.Tensor" },
	{ "torch/train_state.pt", "optimizer.param_groups.0.betas", NODE_TUPLE, NULL },
	{ "torch/train_state.pt", "rng.numpy.1", NODE_TENSOR, "numpy.ndarray" },
	{ "torch/whole_module.pt", "1", NODE_OBJECT, "torch.nn.modules.linear.Linear" },
	{ "torch/whole_module.pt", "1.weight", NODE_TENSOR, "torch.nn.Parameter" },
	{ "torch/whole_module.pt", "2.running_mean", NODE_TENSOR, "torch.Tensor" },
	{ "torch/scheduler_bound_method.pt", "anneal_func", NODE_CODE,
	  "torch.optim.lr_scheduler.OneCycleLR._anneal_func" },
	{ "torch/scheduler_bound_method.pt", "anneal_func.anneal_func", NODE_CYCLE, NULL },
	{ "torch/scheduler_bound_method.pt", "anneal_func.optimizer.state", NODE_DICT,
	  "collections.defaultdict" },
	{ "torch/dcp_2_ranks", "step", NODE_INT, NULL },
	{ "torch/dcp_2_ranks", "optimizer.param_groups", NODE_LIST, NULL },
	{ "jax/3_opt_state.pickle", "0", NODE_TUPLE, "optax._src.transform.ScaleByAdamState" },
	{ "jax/3_opt_state.pickle", "1", NODE_TUPLE, "optax._src.base.EmptyState" },
	{ "jax/opt_state_jax_arrays.pickle", "0.0", NODE_TENSOR, "jax.Array" },
	{ "jax/orbax_default", "b", NODE_TENSOR, "numpy.ndarray" },
	{ "jax/orbax_default", "c", NODE_TENSOR, "builtins.int" },
	{ "jax/orbax_manager", "opt_state", NODE_LIST, NULL },
	{ "jax/orbax_manager", "opt_state.1", NODE_NONE, NULL },
	{ "jax/orbax_manager", "params.scale", NODE_TENSOR, "jax.Array" },
	{ BSON_SAMPLE, "model", NODE_DICT, "Core.NamedTuple" },
	{ BSON_SAMPLE, "opt_state.layers.0.bias", NODE_TUPLE, "Optimisers.Leaf" },
	{ BSON_SAMPLE, "opt_state.layers.0.bias.1.2.0", NODE_FLOAT, "Core.Float32" },
};

START_TEST(nodes_have_the_kind_and_class_that_were_saved)
{
	struct sample *sample = sample_load(kinds[_i].sample);
	const struct node *node = sample_node(sample, kinds[_i].key);

	ck_assert_int_eq(node->kind, kinds[_i].kind);
	ck_assert_pstr_eq(node->type, kinds[_i].type);
	sample_free(sample);
}
END_TEST

static const char *note(const struct node *node, const char *name)
{
	const struct node *value = node_child(node->notes, name);

	ck_assert_msg(value, "no note %s", name);
	return value->kind == NODE_STRING ? value->text.bytes : "";
}

static uint32_t blob_of(struct sample *sample, const char *key)
{
	return sample_node(sample, key)->tensor->pieces->blob;
}

START_TEST(a_torch_state_keeps_devices_metadata_key_kinds_and_ties)
{
	struct sample *sample = sample_load(_i ? "torch/legacy.pt" : "torch/train_state.pt");

	ck_assert_str_eq(note(sample_node(sample, "model.1.bias"), "device"), "cpu");
	note(sample_node(sample, "model"), "_metadata");
	ck_assert_int_eq(sample_node(sample, "optimizer.state.0")->key->kind, NODE_INT);
	ck_assert_uint_eq(blob_of(sample, "model.0.weight"), blob_of(sample, "model.3.weight"));
	ck_assert_uint_ne(blob_of(sample, "model.2.weight"), blob_of(sample, "model.2.bias"));

	const struct blob *blob = &sample->reading.blobs[blob_of(sample, "model.3.weight")];
	ck_assert_str_eq(blob->key, "model.0.weight");
	ck_assert_str_eq(blob->dtype, "float32");
	sample_free(sample);
}
END_TEST

START_TEST(a_julia_array_met_twice_is_tied)
{
	struct sample *sample = sample_load(BSON_SAMPLE);

	ck_assert_uint_eq(blob_of(sample, "extras.tied"), blob_of(sample, "model.layers.0.weight"));
	sample_free(sample);
}
END_TEST

START_TEST(a_big_endian_blob_is_not_called_float)
{
	struct sample *sample = sample_load("jax/big_endian.npy");

	ck_assert(sample_node(sample, "")->tensor->big_endian);
	ck_assert_str_eq(sample->reading.blobs->dtype, "uint32");
	sample_free(sample);
}
END_TEST

START_TEST(a_lightning_file_tells_its_version)
{
	struct sample *sample = sample_load("torch/epoch=0-step=3.ckpt");
	const struct node *versions = sample_read(sample)->documents->versions;

	ck_assert_str_eq(node_child(versions, "pytorch-lightning_version")->text.bytes,
			 sample_node(sample, "pytorch-lightning_version")->text.bytes);
	sample_free(sample);
}
END_TEST

START_TEST(an_index_marks_its_shards_and_is_no_document)
{
	struct sample *sample = sample_load("torch/sharded_safetensors");
	const struct reading *reading = sample_read(sample);

	ck_assert_uint_eq(reading->document_count, 5);
	for (uint32_t i = 0; i < reading->document_count; i++)
		ck_assert_pstr_eq(reading->documents[i].set,
				  strcmp(reading->documents[i].format, "json") == 0
					  ? NULL
					  : "model.safetensors.index.json");
	sample_free(sample);
}
END_TEST

START_TEST(a_folder_beside_other_files_is_named_for_its_place)
{
	struct sample *sample = sample_load(_i ? "jax/orbax_zarr3" : "torch/dcp_2_ranks");

	sample_nest(sample, "state");
	buffer_printf(&sample_file(sample, "config.json")->bytes, "{}");

	const struct reading *reading = sample_read(sample);
	ck_assert_uint_eq(reading->problem_count, 0);
	ck_assert_uint_eq(reading->document_count, 2);
	ck_assert_str_eq(reading->documents[0].name, "config.json");
	ck_assert_str_eq(reading->documents[1].name, "state");
	sample_free(sample);
}
END_TEST

START_TEST(json_takes_the_numbers_that_python_writes)
{
	struct sample *sample =
		sample_of("trainer_state.json", "{\"loss\": NaN, \"best\": -Infinity, \"seed\": "
						"340282366920938463463374607431768211455,"
						" \"name\": \"NaN \\\" NaN\"}");

	ck_assert(isnan(sample_node(sample, "loss")->number.real));
	ck_assert(sample_node(sample, "best")->number.real == -INFINITY);
	ck_assert_int_eq(sample_node(sample, "seed")->kind, NODE_BIGINT);
	ck_assert_str_eq(sample_node(sample, "name")->text.bytes, "NaN \" NaN");
	sample_free(sample);
}
END_TEST

START_TEST(pickled_integers_of_any_size_keep_their_value)
{
	/* (-129, 2**64, -2**63, -2**64) */
	struct sample *sample = sample_of("a.pkl", "\x80\x02(\x8a\x02\x7f\xff"
						   "\x8a\x09\0\0\0\0\0\0\0\0\x01"
						   "\x8a\x08\0\0\0\0\0\0\0\x80"
						   "\x8a\x09\0\0\0\0\0\0\0\0\xfft.");

	ck_assert_int_eq(sample_node(sample, "0")->integer, -129);
	ck_assert_str_eq(sample_node(sample, "1")->text.bytes, "18446744073709551616");
	ck_assert_int_eq(sample_node(sample, "2")->integer, INT64_MIN);
	ck_assert_str_eq(sample_node(sample, "3")->text.bytes, "-18446744073709551616");
	sample_free(sample);
}
END_TEST

START_TEST(flax_chunks_that_end_inside_a_row_are_joined)
{
	struct sample *sample =
		sample_of("a.msgpack", "\x81\xa1w\x83\xb9__msgpack_chunked_array__\xc3"
				       "\xa5shape\x82\xa1\x30\x03\xa1\x31\x03"
				       "\xa6\x63hunks\x82"
				       "\xa1\x30\xc7\x0f\x01\x93\x91\x04\xa5uint8\xc4\x04"
				       "1234"
				       "\xa1\x31\xd8\x01\x93\x91\x05\xa5uint8\xc4\x05"
				       "56789");
	const struct tensor *tensor = sample_node(sample, "w")->tensor;
	struct buffer elements = { 0 };
	struct error err;

	ck_assert_uint_eq(tensor->dims, 2);
	ck_assert_int_eq(sample_elements(sample, tensor, &elements, &err), 0);
	ck_assert_str_eq(buffer_text(&elements), "123456789");
	buffer_free(&elements);
	sample_free(sample);
}
END_TEST

START_TEST(flax_chunks_out_of_order_are_refused)
{
	struct sample *sample =
		sample_of("a.msgpack", "\x81\xa1w\x83\xb9__msgpack_chunked_array__\xc3"
				       "\xa5shape\x81\xa1\x30\x09"
				       "\xa6\x63hunks\x82"
				       "\xa1\x31\xd8\x01\x93\x91\x05\xa5uint8\xc4\x05"
				       "56789"
				       "\xa1\x30\xc7\x0f\x01\x93\x91\x04\xa5uint8\xc4\x04"
				       "1234");

	ck_assert(sample_problem(sample, "inconsistent", "out of order")->unreadable);
	sample_free(sample);
}
END_TEST

START_TEST(a_chunk_that_orbax_may_leave_out_is_zeros)
{
	struct sample *sample = sample_load("jax/orbax_no_ocdbt");
	const uint8_t zeros[64] = { 0 };
	struct buffer elements = { 0 };
	struct error err;

	sample_replace(sample, "_METADATA", "fill_value\": true", "fill_value\": false");
	sample_remove(sample, "b/0");
	ck_assert_int_eq(sample_elements(sample, sample_node(sample, "b")->tensor, &elements, &err),
			 0);
	ck_assert_uint_eq(sample->reading.problem_count, 0);
	ck_assert_mem_eq(elements.data, zeros, sizeof(zeros));
	buffer_free(&elements);
	sample_free(sample);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("trees");
	TCase *tests = tcase_create("trees");

	tcase_add_loop_test(tests, nodes_have_the_kind_and_class_that_were_saved, 0,
			    sizeof(kinds) / sizeof(kinds[0]));
	tcase_add_loop_test(tests, a_torch_state_keeps_devices_metadata_key_kinds_and_ties, 0, 2);
	tcase_add_test(tests, a_julia_array_met_twice_is_tied);
	tcase_add_test(tests, a_big_endian_blob_is_not_called_float);
	tcase_add_test(tests, a_lightning_file_tells_its_version);
	tcase_add_test(tests, an_index_marks_its_shards_and_is_no_document);
	tcase_add_loop_test(tests, a_folder_beside_other_files_is_named_for_its_place, 0, 2);
	tcase_add_test(tests, json_takes_the_numbers_that_python_writes);
	tcase_add_test(tests, pickled_integers_of_any_size_keep_their_value);
	tcase_add_test(tests, flax_chunks_that_end_inside_a_row_are_joined);
	tcase_add_test(tests, flax_chunks_out_of_order_are_refused);
	tcase_add_test(tests, a_chunk_that_orbax_may_leave_out_is_zeros);
	suite_add_tcase(suite, tests);
	return suite;
}
