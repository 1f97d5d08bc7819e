/* How put cuts files, and what it reads out of their names. */
#include "client/files/recipe.h"

#include "client/files/step_name.h"
#include "tests/unit/suite.h"

#include <string.h>

#define FILES 3
#define FILE_BYTES_MAX 200
#define STORAGES 12

static uint8_t contents[FILES][FILE_BYTES_MAX];

static int contents_read(void *context, uint32_t file, uint64_t offset, void *out, size_t size,
			 struct error *err)
{
	(void)context, (void)err;
	memcpy(out, &contents[file][offset], size);
	return 0;
}

static void assert_file_comes_back(const struct layout *layout, uint32_t index,
				   const uint8_t *stream)
{
	const struct file *file = &layout->files[index];
	uint64_t at = 0;
	uint32_t plain = UINT32_MAX;
	for (const struct extent *e = file->extents; e < file->extents + file->extent_count; e++) {
		const struct blob *blob = &layout->blobs[e->blob];
		ck_assert_mem_eq(stream + blob->stream_offset + e->offset, &contents[index][at],
				 e->size_bytes);
		at += e->size_bytes;
		if (*blob->dtype) {
			ck_assert_uint_eq(e->size_bytes, blob->size_bytes);
		} else {
			ck_assert(plain == UINT32_MAX || plain == e->blob);
			plain = e->blob;
		}
	}
	ck_assert_uint_eq(at, file->size_bytes);
}

static void recipes_check(const struct file_set *files, const struct reading *reading)
{
	struct recipes recipes = { 0 };
	struct error err;
	ck_assert_msg(recipes_make(files, reading, &recipes, &err) == 0, "%s", err.message);
	uint64_t size = 0;
	for (uint32_t i = 0; i < FILES; i++)
		size += files->files[i].size_bytes;
	ck_assert_uint_eq(recipes.layout.stream_bytes, size);

	uint8_t stream[sizeof(contents)];
	for (uint64_t at = 0, portion; at < size; at += portion) {
		portion = 1 + test_random_below(size - at);
		ck_assert_int_eq(recipes_read(&recipes, files, at, stream + at, portion, &err), 0);
	}
	for (uint32_t i = 0; i < FILES; i++)
		assert_file_comes_back(&recipes.layout, i, stream);
	recipes_free(&recipes);
}

START_TEST(files_come_back_however_their_storages_overlap_or_overrun)
{
	for (int round = 0; round < 500; round++) {
		test_random_fill(contents, sizeof(contents));
		struct file files[FILES];
		for (uint32_t i = 0; i < FILES; i++)
			files[i] = (struct file){ .name = "f",
						  .size_bytes = test_random_below(FILE_BYTES_MAX) };
		struct blob blobs[STORAGES];
		struct storage storages[STORAGES];
		for (uint32_t i = 0; i < STORAGES; i++) {
			blobs[i] = (struct blob){ "float32", 4, 4 * test_random_below(15), "w", 0 };
			storages[i] = (struct storage){
				.encoding = test_random_below(5) ? STORAGE_RAW : STORAGE_ZSTD,
				.file = (uint32_t)test_random_below(FILES),
				.offset = 2 * test_random_below(FILE_BYTES_MAX / 2),
			};
		}
		recipes_check(&(struct file_set){ true, FILES, files, contents_read, NULL, false },
			      &(struct reading){ .blob_count = STORAGES,
						 .blobs = blobs,
						 .storages = storages });
	}
}

static const struct {
	const char *name;
	int64_t step;
} names[] = {
	{ "checkpoint-500", 500 },
	{ "checkpoint_00000500", 500 },
	{ "step_500.pt", 500 },
	{ "step-0", 0 },
	{ "Step500.safetensors", 500 },
	{ "global_step500", 500 },
	{ "iter_0000500", 500 },
	{ "model.ckpt-500", 500 },
	{ "epoch=0-step=3.ckpt", 3 },
	{ "epoch=9-step=3-v1.ckpt", 3 },
	{ "checkpoint-2-step-500", 500 },
	{ "2024-01-31-step-7", 7 },
	{ "step_20240131", 20240131 },
	{ "500", 500 },
	{ "500.pt", 500 },
	{ "20000000", 20000000 },
	{ "model-00001-of-00003.safetensors", -1 },
	{ "checkpoint-00001-of-00003", -1 },
	{ "resnet50", -1 },
	{ "llama-2-7b", -1 },
	{ "20240131", -1 },
	{ "2024-01-31", -1 },
	{ "2024.01.31", -1 },
	{ "1706700000", -1 },
	{ "checkpoint-2024-01-31", -1 },
	{ "checkpoint_20240131.pt", -1 },
	{ "checkpoint-epoch-3", -1 },
	{ "step_50k", -1 },
	{ "step-1.5", -1 },
	{ "timestep500", -1 },
	{ "step-99999999999999999999", -1 },
	{ "step", -1 },
	{ "", -1 },
};

START_TEST(a_name_gives_a_step_only_when_it_plainly_is_one)
{
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		ck_assert_msg(step_from_name(names[i].name) == names[i].step, "%s", names[i].name);
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("recipe");
	TCase *tests = tcase_create("put");
	tcase_add_test(tests, files_come_back_however_their_storages_overlap_or_overrun);
	tcase_add_test(tests, a_name_gives_a_step_only_when_it_plainly_is_one);
	suite_add_tcase(suite, tests);
	return suite;
}
