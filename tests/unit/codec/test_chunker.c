/* Boundaries depend on content alone. */
#include "daemon/codec/chunker.h"
#include "tests/unit/suite.h"

#include <string.h>

#define BLOB_BYTES ((size_t)16 << 20)
#define ENDS_MAX (BLOB_BYTES / CHUNKER_BYTES_MIN + 1)

static uint8_t blob[BLOB_BYTES];

/* Lists where the chunks of blob[from...] end, and returns how many there are. */
static size_t list_ends(size_t from, size_t ends[ENDS_MAX])
{
	size_t count = 0;
	while (from < BLOB_BYTES) {
		size_t length = chunker_cut(blob + from, BLOB_BYTES - from, NULL, 0);
		ck_assert_uint_le(length, CHUNKER_BYTES_MAX);
		ck_assert(length >= CHUNKER_BYTES_MIN || from + length == BLOB_BYTES);
		ends[count++] = from += length;
	}
	ck_assert_uint_eq(from, BLOB_BYTES);
	return count;
}

START_TEST(boundaries_recover_after_a_shift)
{
	size_t ends[ENDS_MAX], shifted[ENDS_MAX];
	test_random_fill(blob, BLOB_BYTES);
	size_t count = list_ends(0, ends);
	size_t shifted_count = list_ends(1 + test_random_below(CHUNKER_BYTES_MAX), shifted);
	ck_assert(count > 24 && count < 100);

	size_t shared = 0;
	while (shared < count && shared < shifted_count &&
	       ends[count - 1 - shared] == shifted[shifted_count - 1 - shared])
		shared++;
	ck_assert_uint_ge(shared, count / 2);
}
END_TEST

START_TEST(where_the_ring_wraps_changes_nothing)
{
	test_random_fill(blob, CHUNKER_BYTES_MAX);
	size_t whole = chunker_cut(blob, CHUNKER_BYTES_MAX, NULL, 0);
	const size_t splits[] = {
		0,
		1,
		CHUNKER_BYTES_MIN - 30,
		CHUNKER_BYTES_MIN,
		CHUNKER_BYTES_MIN + 1,
		whole - 30,
		whole - 1,
		whole,
		test_random_below(CHUNKER_BYTES_MAX),
		CHUNKER_BYTES_MAX,
	};
	for (size_t i = 0; i < sizeof splits / sizeof *splits; i++) {
		size_t split = splits[i], rest = CHUNKER_BYTES_MAX - split;
		uint8_t *first = memcpy(blob + 4 * CHUNKER_BYTES_MAX - split, blob, split);
		uint8_t *second = memcpy(blob + 2 * CHUNKER_BYTES_MAX - rest, blob + split, rest);
		ck_assert_uint_eq(chunker_cut(first, split, second, rest), whole);
	}
}
END_TEST

START_TEST(short_blobs_stay_whole_and_zeros_take_the_longest_chunk)
{
	memset(blob, 0, 2 * CHUNKER_BYTES_MAX);
	ck_assert_uint_eq(chunker_cut(NULL, 0, NULL, 0), 0);
	ck_assert_uint_eq(chunker_cut(blob, 10, blob, 20), 30);
	ck_assert_uint_eq(chunker_cut(blob, CHUNKER_BYTES_MIN, blob, 5), CHUNKER_BYTES_MIN + 5);
	ck_assert_uint_eq(chunker_cut(blob, 2 * CHUNKER_BYTES_MAX, NULL, 0), CHUNKER_BYTES_MAX);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("chunker");
	TCase *tests = tcase_create("chunker");
	tcase_add_test(tests, boundaries_recover_after_a_shift);
	tcase_add_test(tests, where_the_ring_wraps_changes_nothing);
	tcase_add_test(tests, short_blobs_stay_whole_and_zeros_take_the_longest_chunk);
	suite_add_tcase(suite, tests);
	return suite;
}
