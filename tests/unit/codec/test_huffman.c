/* libzstd reads every frame that the Huffman writer makes. */
#include "daemon/codec/huffman.h"
#include "tests/unit/codec/chunks.h"
#include "tests/unit/suite.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

/* Returns the frame's size. */
static size_t assert_libzstd_reads(const uint8_t *bytes, size_t size)
{
	size_t capacity = size + 64, frame_size = 0;
	uint8_t *decoded = chunk_zeros(size);
	for (size_t set = 0; kernels_at(set); set++) {
		struct huffman *huffman = huffman_new(kernels_at(set));
		ck_assert_ptr_nonnull(huffman);
		uint8_t *frame = chunk_zeros(capacity);
		frame_size = huffman_compress(huffman, bytes, size, frame, capacity);
		ck_assert_uint_eq(ZSTD_decompress(decoded, size, frame, frame_size), size);
		ck_assert(memcmp(decoded, bytes, size) == 0);
		ck_assert_uint_eq(huffman_compress(huffman, bytes, size, frame, frame_size - 1), 0);
		capacity = frame_size;
		free(frame);
		huffman_free(huffman);
	}
	free(decoded);
	return frame_size;
}

static double entropy_bytes(const uint8_t *bytes, size_t size)
{
	size_t counts[256] = { 0 };
	for (size_t i = 0; i < size; i++)
		counts[bytes[i]]++;
	double bits = 0;
	for (size_t byte = 0; byte < 256; byte++)
		if (counts[byte])
			bits += (double)counts[byte] * log2((double)size / (double)counts[byte]);
	return bits / 8;
}

START_TEST(any_alphabet_and_skew_comes_within_a_bit_of_its_entropy)
{
	for (size_t round = 0; round < 600; round++) {
		size_t size = round < 100 ? round + 1 : 1 + test_random_below(128U << (round % 12));
		uint64_t alphabet = 1 + test_random_below(2U << test_random_below(8));
		uint64_t first = test_random_below(2) * test_random(), skew = test_random_below(6);
		uint64_t step = test_random_below(2) ? 1 : test_random() | 1;
		uint8_t *bytes = chunk_zeros(size);
		for (size_t i = 0; i < size; i++) {
			uint64_t random = test_random(), rank = (random & 1023) * alphabet;
			for (uint64_t j = 0; j < skew; j++)
				rank = rank * ((random >>= 10) & 1023) >> 10;
			bytes[i] = (uint8_t)(first + (rank >> 10) * step);
		}
		ck_assert_double_le((double)assert_libzstd_reads(bytes, size),
				    entropy_bytes(bytes, size) + (double)size / 7.5 + 300);
		free(bytes);
	}
}
END_TEST

START_TEST(counts_that_ask_for_too_long_a_code_still_get_one)
{
	static uint8_t bytes[30000];
	size_t size = 0;
	for (size_t byte = 0, count = 1, next = 1; size + count <= sizeof bytes; byte++) {
		memset(bytes + size, (int)byte, count);
		size += count;
		next += count;
		count = next - count;
	}
	ck_assert_double_le((double)assert_libzstd_reads(bytes, size),
			    entropy_bytes(bytes, size) * 1.06);
}
END_TEST

START_TEST(bytes_that_a_sample_misses_still_get_a_code)
{
	static uint8_t bytes[200000];
	for (size_t i = 0; i < sizeof bytes; i++)
		bytes[i] = (uint8_t)(120 + test_random_below(4));
	/* Enough of the longest codes in a row to overflow a group. */
	memset(bytes + 40, 110, 30);
	bytes[100] = 0;
	bytes[101] = 130;
	bytes[150001] = 255;
	ck_assert_uint_lt(assert_libzstd_reads(bytes, sizeof bytes), sizeof bytes * 3 / 10);
}
END_TEST

START_TEST(one_frame_mixes_constant_noisy_and_coded_blocks)
{
	const size_t block = 128 << 10;
	uint8_t *bytes = chunk_zeros(3 * block);
	test_random_fill(bytes + block, 2 * block);
	for (size_t i = 2 * block; i < 3 * block; i++)
		bytes[i] &= 15;
	ck_assert_uint_lt(assert_libzstd_reads(bytes, 3 * block), block * 3 / 2 + 1024);
	free(bytes);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("huffman");
	TCase *tests = tcase_create("huffman");
	tcase_add_test(tests, any_alphabet_and_skew_comes_within_a_bit_of_its_entropy);
	tcase_add_test(tests, counts_that_ask_for_too_long_a_code_still_get_one);
	tcase_add_test(tests, bytes_that_a_sample_misses_still_get_a_code);
	tcase_add_test(tests, one_frame_mixes_constant_noisy_and_coded_blocks);
	suite_add_tcase(suite, tests);
	return suite;
}
