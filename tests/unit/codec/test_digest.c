/* Addresses and checksums are the standard ones, on any thread. */
#include "daemon/codec/digest.h"
#include "daemon/codec/memo.h"
#include "tests/unit/suite.h"

#include <pthread.h>
#include <string.h>
#include <xxhash.h>

/* Of "abc", from FIPS 180. */
static const char abc_digest[] = "\xba\x78\x16\xbf\x8f\x01\xcf\xea\x41\x41\x40\xde\x5d\xae\x22\x23"
				 "\xb0\x03\x61\xa3\x96\x17\x7a\x9c\xb4\x10\xff\x61\xf2\x00\x15\xad";

static void *count_wrong_digests(void *wrong)
{
	for (size_t i = 0; i < 10000; i++) {
		struct digest digest = digest_of("abc", 3);
		*(size_t *)wrong += memcmp(digest.bytes, abc_digest, DIGEST_BYTES) != 0;
	}
	return NULL;
}

START_TEST(threads_hashing_at_once_each_get_sha256)
{
	pthread_t threads[4];
	size_t wrong[4] = { 0 };
	for (size_t i = 0; i < 4; i++)
		ck_assert_int_eq(pthread_create(&threads[i], NULL, count_wrong_digests, &wrong[i]),
				 0);
	for (size_t i = 0; i < 4; i++) {
		ck_assert_int_eq(pthread_join(threads[i], NULL), 0);
		ck_assert_uint_eq(wrong[i], 0);
	}
}
END_TEST

/* Each length meets every other as its neighbour, around the edges of blocks and of their padding.
 */
START_TEST(chunks_hashed_together_get_what_openssl_gives_each)
{
	static uint8_t bytes[1 << 16];
	test_random_fill(bytes, sizeof bytes);
	for (size_t first = 0; first <= 200; first++) {
		for (size_t second = 0; second <= 200; second++) {
			struct digest_job jobs[] = {
				{ bytes + 1, first, .is_done = false },
				{ bytes, 5, .is_done = true },
				{ bytes + 300, second, .is_done = false },
				{ bytes + 7, test_random_below(first == second ? 60000 : 300),
				  .is_done = false },
			};
			digest_many(jobs, 4);
			for (size_t i = 0; i < 4; i++) {
				struct digest expected = { 0 };
				if (!jobs[i].is_done)
					expected = digest_of(jobs[i].bytes, jobs[i].size);
				if (memcmp(&jobs[i].digest, &expected, DIGEST_BYTES) != 0)
					ck_abort_msg("job %zu beside %zu and %zu", i, first,
						     second);
			}
		}
	}
}
END_TEST

START_TEST(the_checksum_is_plain_xxh3_at_any_length)
{
	static uint8_t bytes[1 << 16];
	test_random_fill(bytes, sizeof bytes);
	for (size_t size = 0; size < sizeof bytes; size += 1 + size / 8)
		ck_assert_uint_eq(checksum_of(bytes + 1, size), XXH3_64bits(bytes + 1, size));
}
END_TEST

START_TEST(the_memo_never_gives_another_chunks_digest)
{
	static uint8_t bytes[(64 << 10) + 32];
	for (int round = 0; round < 600; round++) {
		/* Mostly zeros, so that chunks recur, and differ by one bit or in length alone. */
		size_t size = sizeof bytes - 16 * test_random_below(4);
		size_t at = test_random_below(8) * (sizeof bytes - 1) / 7;
		bytes[at] = (uint8_t)(1U << test_random_below(8));
		struct digest_job job = { .bytes = bytes, .size = size };
		memo_digest_many(round % 2, &job, 1);
		struct digest computed = digest_of(bytes, size);
		ck_assert_mem_eq(&job.digest, &computed, DIGEST_BYTES);
		bytes[at] = 0;
	}
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("digest");
	TCase *tests = tcase_create("digest");
	tcase_add_test(tests, threads_hashing_at_once_each_get_sha256);
	tcase_add_test(tests, chunks_hashed_together_get_what_openssl_gives_each);
	tcase_add_test(tests, the_checksum_is_plain_xxh3_at_any_length);
	tcase_add_test(tests, the_memo_never_gives_another_chunks_digest);
	suite_add_tcase(suite, tests);
	return suite;
}
