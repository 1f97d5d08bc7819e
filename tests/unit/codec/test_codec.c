/* Every chunk comes back exactly, and each sort of data shrinks as far as it should. */
#include "proto/limits.h"
#include "tests/unit/codec/chunks.h"
#include "tests/unit/suite.h"

#include <stdlib.h>
#include <string.h>

#define COUNT ((size_t)1 << 16)

/* Spreads `values` through a chunk of zeros, which shrinks and so is never left raw. They go by
 * themselves, and as a delta from the same values shifted by `turn` places. */
static void assert_values_survive(const struct dtype *dtype, const uint8_t *values, size_t count,
				  size_t turn)
{
	size_t width = dtype->size, size = 4 * count * width + 1024;
	uint8_t *plain = chunk_zeros(size), *base = chunk_zeros(size);
	for (size_t i = 0; i < count; i++) {
		memcpy(plain + (4 * i + i % 4) * width, values + i * width, width);
		memcpy(base + (4 * i + i % 4) * width, values + (i + turn) % count * width, width);
	}
	ck_assert_uint_lt(chunk_round_trip(dtype, plain, size), size);
	ck_assert_uint_gt(chunk_round_trip_delta(dtype, plain, base, size, size), 0);
	free(plain);
	free(base);
}

START_TEST(every_bit_pattern_of_narrow_types_survives)
{
	static uint16_t patterns[65536];
	for (size_t i = 0; i < 65536; i++)
		patterns[i] = (uint16_t)i;
	const struct dtype *dtype;
	for (size_t i = 0; (dtype = dtype_at(i)); i++) {
		/* Taken byte by byte, neighbours pair every value with every other. */
		if (dtype->size == 1)
			assert_values_survive(dtype, (uint8_t *)patterns, sizeof patterns, 1);
		if (dtype->size == 2)
			assert_values_survive(dtype, (uint8_t *)patterns, 65536,
					      test_random_below(65536));
	}
}
END_TEST

START_TEST(special_values_of_wide_floats_survive_against_each_other)
{
	const struct dtype *dtype;
	for (size_t i = 0; (dtype = dtype_at(i)); i++) {
		if (dtype->size < 4 || !dtype->exponent_bits)
			continue;
		size_t width = (1U + dtype->exponent_bits + dtype->mantissa_bits) / 8;
		uint64_t normal = (uint64_t)1 << dtype->mantissa_bits;
		uint64_t sign = normal << dtype->exponent_bits, infinity = sign - normal;
		uint64_t payload = 1 + test_random_below(normal - 1);
		const uint64_t magnitudes[12] = {
			0,
			1,
			payload,
			normal - 1,
			normal,
			infinity - 1,
			infinity,
			infinity + 1,
			infinity + normal / 2,
			infinity + payload,
			sign - 1,
			sign / 2,
		};
		uint8_t values[24 * 8];
		for (size_t j = 0; j < 24; j++) {
			uint64_t bits = magnitudes[j / 2] | (j % 2 ? sign : 0);
			memcpy(values + j * width, &bits, width);
		}
		size_t count = 24 * width / dtype->size;
		for (size_t turn = 0; turn < count; turn++)
			assert_values_survive(dtype, values, count, turn);
	}
}
END_TEST

/* Stretches of noise, runs, skewed bytes, rare exceptions and copies, at random. */
static uint8_t *patchwork(size_t size)
{
	uint8_t *bytes = chunk_zeros(size);
	test_random_fill(bytes, size);
	for (size_t at = 0, length; at < size; at += length) {
		length = test_random_below(2) ? size - at : 1 + test_random_below(size - at);
		uint64_t style = test_random_below(5);
		uint8_t common = (uint8_t)test_random(), knob = (uint8_t)test_random();
		for (size_t i = at; i < at + length; i++) {
			if (style == 0)
				bytes[i] = common;
			else if (style == 1)
				bytes[i] = (uint8_t)(common + __builtin_ctz(bytes[i] | 256));
			else if (style == 2)
				bytes[i] = bytes[i] > knob / 2 ? common : bytes[i];
			else if (style == 3 && i > knob)
				bytes[i] = bytes[i - knob - 1];
		}
	}
	return bytes;
}

START_TEST(any_bytes_of_any_size_and_type_survive)
{
	for (size_t round = 0; round < 500; round++) {
		const struct dtype *dtype = dtype_at(test_random_below(28));
		size_t size = round < 200 ? round : test_random_below(256U << (round % 11));
		uint8_t *plain = patchwork(size), *base = patchwork(size);
		chunk_round_trip(dtype, plain, size);
		chunk_round_trip_delta(dtype, plain, base, size, size);
		free(plain);
		free(base);
	}
}
END_TEST

START_TEST(the_largest_chunk_survives)
{
	uint8_t *plain = chunk_zeros(CHUNK_BYTES_MAX);
	for (size_t i = 0; i < CHUNK_BYTES_MAX; i += 61)
		plain[i] = (uint8_t)test_random();
	ck_assert_uint_lt(chunk_round_trip(dtype_find(_i ? "complex128" : "float8_e5m2"), plain,
					   CHUNK_BYTES_MAX),
			  CHUNK_BYTES_MAX / 8);
	free(plain);
}
END_TEST

static void assert_shrinks(const char *dtype, const void *plain, size_t size, double share)
{
	size_t encoded = chunk_round_trip(dtype ? dtype_find(dtype) : NULL, plain, size);
	ck_assert_double_le((double)encoded / (double)size, share);
}

START_TEST(weights_shrink_to_their_entropy_typed_or_not_at_any_alignment)
{
	size_t width = _i ? 4 : 2;
	double share = _i ? 0.835 : 0.665;
	uint8_t *weights = chunk_weights(COUNT, width);
	assert_shrinks(_i ? "float32" : "bfloat16", weights, COUNT * width, share);
	for (size_t skip = 0; skip < 4; skip++)
		assert_shrinks(NULL, weights + skip, COUNT * width - skip, share);
	free(weights);
}
END_TEST

START_TEST(constant_chunks_take_a_few_bytes)
{
	static float values[COUNT];
	ck_assert_uint_le(chunk_round_trip(dtype_find("float32"), (void *)values, sizeof values),
			  9);
	assert_shrinks(NULL, values, sizeof values, 0.001);
	for (size_t i = 0; i < COUNT; i++)
		values[i] = 0.1F;
	ck_assert_uint_le(chunk_round_trip(dtype_find("float32"), (void *)values, 64), 9);
}
END_TEST

START_TEST(sparse_floats_and_empty_rows_cost_little_more_than_their_values)
{
	uint8_t *scattered = chunk_weights(COUNT, 4), *rows = chunk_weights(COUNT, 4);
	for (size_t i = 0; i < COUNT; i++)
		if (test_random_below(100))
			memset(scattered + 4 * i, 0, 4);
	assert_shrinks("float32", scattered, COUNT * 4, 0.027);
	for (size_t row = 0; row < COUNT / 512; row += 2)
		memset(rows + row * 2048, 0, 2048);
	assert_shrinks("float32", rows, COUNT * 4, 0.45);
	free(scattered);
	free(rows);
}
END_TEST

START_TEST(repeated_rows_are_stored_once)
{
	static const size_t row_lengths[] = { 3, 384, 1001, 4096, 20000 };
	size_t row = row_lengths[_i];
	uint8_t *plain = chunk_weights(COUNT, 4);
	for (size_t i = row * 4; i < COUNT * 4; i++)
		plain[i] = plain[i - row * 4];
	assert_shrinks("float32", plain, COUNT * 4, (double)row / COUNT + 0.04);
	free(plain);
}
END_TEST

START_TEST(masks_indices_and_text_shrink)
{
	static uint8_t mask[COUNT];
	static int64_t indices[COUNT];
	for (size_t i = 0; i < COUNT; i++) {
		mask[i] = i % 256 <= i / 256;
		indices[i] = (int64_t)i;
	}
	assert_shrinks("bool", mask, COUNT, 0.03);
	assert_shrinks("int64", indices, sizeof indices, 0.01);
	for (size_t i = 0; i < COUNT; i++) {
		mask[i] = test_random() & 1;
		indices[i] = (int64_t)test_random_below(50000);
	}
	assert_shrinks("bool", mask, COUNT, 0.13);
	assert_shrinks("int64", indices, sizeof indices, 0.251);

	static const char *const words[] = { "{\"loss\": ", "0.25, ", "\"step\": ", "1200}\n" };
	static char text[COUNT];
	for (char *at = text; at < text + COUNT - 16;)
		at = stpcpy(at, words[test_random_below(4)]);
	assert_shrinks(NULL, text, COUNT, 0.2);
}
END_TEST

START_TEST(noise_stays_raw)
{
	static uint8_t noise[COUNT];
	test_random_fill(noise, COUNT);
	ck_assert_uint_eq(chunk_round_trip(dtype_find("float32"), noise, COUNT), COUNT);
	ck_assert_uint_eq(chunk_round_trip(NULL, noise, COUNT), COUNT);
}
END_TEST

START_TEST(a_delta_costs_what_changed_and_keeps_to_its_limit)
{
	const struct dtype *dtype = dtype_find("bfloat16");
	size_t size = COUNT * 2;
	uint8_t *base = chunk_weights(COUNT, 2), *unrelated = chunk_weights(COUNT, 2);
	uint8_t *near = chunk_drifted(base, COUNT, 2, 1, 3);
	uint8_t *nearer = chunk_drifted(base, COUNT, 2, 100, 3);

	size_t needed = chunk_round_trip_delta(dtype, near, base, size, size / 5);
	ck_assert_uint_gt(needed, 0);
	ck_assert_uint_eq(chunk_round_trip_delta(dtype, near, base, size, needed), needed);
	ck_assert_uint_eq(chunk_round_trip_delta(dtype, near, base, size, needed - 1), 0);
	ck_assert_uint_gt(chunk_round_trip_delta(dtype, nearer, base, size, size / 100), 0);
	ck_assert_uint_gt(chunk_round_trip_delta(dtype, base, base, size, 16), 0);
	ck_assert_uint_eq(chunk_round_trip_delta(dtype, unrelated, base, size, size * 2 / 3), 0);
	free(base);
	free(unrelated);
	free(near);
	free(nearer);
}
END_TEST

/* The exponents are spread evenly over 8 values, which would cost about a bit each if a delta
 * ignored the base's. */
START_TEST(a_delta_does_not_pay_again_for_the_exponent_of_its_base)
{
	static const char *const names[] = { "bfloat16", "float16", "float32", "float64" };
	const struct dtype *dtype = dtype_find(names[_i]);
	size_t width = dtype->size, count = COUNT - test_random_below(64), size = count * width;
	uint8_t *base = chunk_zeros(size);
	for (size_t i = 0; i < count; i++) {
		uint64_t bits = (dtype->exponent_bias - test_random_below(8))
				<< dtype->mantissa_bits;
		bits |= test_random() >> (64 - dtype->mantissa_bits) | test_random()
									       << (8 * width - 1);
		memcpy(base + i * width, &bits, width);
	}
	uint8_t *plain = chunk_trained(dtype, base, count, 1.0 / 128);
	/* At exponent 0 a distance has mantissa_bits - 6 bits, and one more at each below. */
	double bits = dtype->mantissa_bits - 6 + 3.5;
	size_t limit_bytes = (size_t)((bits + 0.6) * (double)count / 8);
	ck_assert_uint_gt(chunk_round_trip_delta(dtype, plain, base, size, limit_bytes), 0);

	/* Any bit pattern at all must survive among them, on either side. */
	for (size_t i = 0; i < count / 100; i++) {
		size_t at = test_random_below(count) * width;
		test_random_fill(i % 2 ? plain + at : base + at, width);
	}
	ck_assert_uint_gt(chunk_round_trip_delta(dtype, plain, base, size, size), 0);
	free(base);
	free(plain);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("codec");
	TCase *tests = tcase_create("codec");
	tcase_add_test(tests, every_bit_pattern_of_narrow_types_survives);
	tcase_add_test(tests, special_values_of_wide_floats_survive_against_each_other);
	tcase_add_test(tests, any_bytes_of_any_size_and_type_survive);
	tcase_add_loop_test(tests, the_largest_chunk_survives, 0, 2);
	tcase_add_loop_test(tests, weights_shrink_to_their_entropy_typed_or_not_at_any_alignment, 0,
			    2);
	tcase_add_test(tests, constant_chunks_take_a_few_bytes);
	tcase_add_test(tests, sparse_floats_and_empty_rows_cost_little_more_than_their_values);
	tcase_add_loop_test(tests, repeated_rows_are_stored_once, 0, 5);
	tcase_add_test(tests, masks_indices_and_text_shrink);
	tcase_add_test(tests, noise_stays_raw);
	tcase_add_test(tests, a_delta_costs_what_changed_and_keeps_to_its_limit);
	tcase_add_loop_test(tests, a_delta_does_not_pay_again_for_the_exponent_of_its_base, 0, 4);
	suite_add_tcase(suite, tests);
	return suite;
}
