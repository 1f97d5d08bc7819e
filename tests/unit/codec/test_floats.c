/* What depends on the meaning of a float's bits: NaN counts and rounding. */
#include "daemon/codec/kernels.h"
#include "daemon/codec/nan.h"
#include "tests/unit/codec/chunks.h"
#include "tests/unit/suite.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Each type's NaNs among all its bit patterns: how many, and the lowest. */
static const struct {
	const char *dtype;
	uint64_t count;
	uint16_t lowest;
} narrow_nans[] = {
	{ "bfloat16", 254, 0x7f81 },	   { "float16", 2046, 0x7c01 },
	{ "float8_e4m3fn", 2, 0x7f },	   { "float8_e5m2", 6, 0x7d },
	{ "float8_e4m3fnuz", 1, 0x80 },	   { "float8_e5m2fnuz", 1, 0x80 },
	{ "float8_e4m3b11fnuz", 1, 0x80 }, { "float8_e4m3", 14, 0x79 },
	{ "float8_e3m4", 30, 0x71 },	   { "float8_e8m0fnu", 1, 0xff },
};

static uint64_t nans(const struct dtype *dtype, const uint8_t *elements, size_t size_bytes)
{
	return nonfinite_count(dtype, elements, size_bytes).nan;
}

START_TEST(narrow_floats_have_just_their_own_nans)
{
	const struct dtype *dtype = dtype_find(narrow_nans[_i].dtype);
	size_t width = dtype->size, count = (size_t)1 << (8 * width);
	uint8_t *patterns = chunk_zeros(count * width);
	for (size_t i = 0; i < count; i++)
		memcpy(patterns + i * width, &i, width);
	ck_assert_uint_eq(nans(dtype, patterns, count * width), narrow_nans[_i].count);
	ck_assert_uint_eq(nans(dtype, patterns, narrow_nans[_i].lowest * width), 0);
	ck_assert_uint_eq(nans(dtype, patterns, (narrow_nans[_i].lowest + 1) * width), 1);
	free(patterns);
}
END_TEST

START_TEST(infinities_are_not_nan_and_a_complex_nan_counts_once)
{
	const float floats[] = {
		INFINITY, -INFINITY, NAN, -NAN, 0, NAN, __builtin_nansf("1"), -0.0F
	};
	const double doubles[] = {
		INFINITY, -INFINITY, NAN, -NAN, 0, NAN, __builtin_nans("1"), -0.0
	};
	const uint16_t halves[] = { 0x7c00, 0xfc00, 0x7e00, 0xfe00, 0, 0x7e00, 0x7c01, 0x8000 };
	ck_assert_uint_eq(nans(dtype_find("float32"), (const void *)floats, 32), 4);
	ck_assert_uint_eq(nans(dtype_find("float64"), (const void *)doubles, 64), 4);
	ck_assert_uint_eq(nans(dtype_find("complex32"), (const void *)halves, 16), 3);
	ck_assert_uint_eq(nans(dtype_find("complex64"), (const void *)floats, 32), 3);
	ck_assert_uint_eq(nans(dtype_find("complex128"), (const void *)doubles, 64), 3);
	struct nonfinite all[] = {
		nonfinite_count(dtype_find("float32"), (const void *)floats, 32),
		nonfinite_count(dtype_find("float64"), (const void *)doubles, 64),
		nonfinite_count(dtype_find("float16"), (const void *)halves, 16),
	};
	for (size_t i = 0; i < sizeof(all) / sizeof(*all); i++)
		ck_assert(all[i].positive == 1 && all[i].negative == 1 && all[i].nan == 4);
	ck_assert_uint_eq(nans(NULL, (const void *)floats, 32), 0);
}
END_TEST

START_TEST(one_nan_is_found_anywhere_and_integers_have_none)
{
	static const size_t places[] = { 0, 31, 4095, 4096, 9000, 9002 };
	const struct dtype *dtype;
	for (size_t i = 0; (dtype = dtype_at(i)); i++) {
		size_t width = dtype->size, size = 9003 * width;
		uint8_t *room = chunk_zeros(1 + size), *unaligned = room + 1;
		for (size_t j = 0; j < sizeof places / sizeof *places; j++) {
			memset(unaligned + places[j] * width,
			       dtype->nan == NAN_NEGATIVE_ZERO ? 0x80 : 0xff, width);
			ck_assert_uint_eq(nans(dtype, unaligned, size), dtype->nan != NAN_NEVER);
			memset(unaligned + places[j] * width, 0, width);
		}
		free(room);
	}
}
END_TEST

START_TEST(every_instruction_set_finds_a_lone_lane)
{
	for (size_t set = 0; kernels_at(set); set++) {
		for (unsigned order = 0; order < LANE_ORDERS; order++) {
			const struct lane_kernels *kernels = kernels_at(set)->lanes[order];
			uint64_t all = UINT64_MAX >> (64 - (8 << order));
			struct lane_test test = { .mask = all, .above = all - 1 };
			uint8_t lanes[99 * LANE_BYTES_MAX];
			memset(lanes, 0xfe, sizeof lanes);
			ck_assert(!kernels->any(lanes, 99, &test));
			memset(lanes + (test_random_below(99) << order), 0xff, 1U << order);
			ck_assert(kernels->any(lanes, 99, &test));
		}
	}
}
END_TEST

/* Rounds by the processor's own arithmetic, which shares nothing with the kernels. */
static uint16_t round_by_arithmetic(const struct dtype *dtype, float value)
{
	bool is_bfloat16 = dtype->exponent_bits == 8;
	uint16_t sign = signbit(value) ? 0x8000 : 0, infinity = is_bfloat16 ? 0x7f80 : 0x7c00;
	if (isnan(value))
		return is_bfloat16 ? 0x7fc0 : sign | 0x7e00;
	if (isinf(value))
		return sign | infinity;
	int lowest = 1 - dtype->exponent_bias;
	int exponent = value == 0 || ilogbf(value) < lowest ? lowest : ilogbf(value);
	long units = lrint(ldexp(fabsf(value), dtype->mantissa_bits - exponent));
	long bits = ((long)(exponent - lowest) << dtype->mantissa_bits) + units;
	return sign | (bits < infinity ? (uint16_t)bits : infinity);
}

START_TEST(rounding_is_to_nearest_even)
{
	const struct dtype *dtype = dtype_find(_i ? "float16" : "bfloat16");
	/* Every tie of either type is a multiple of 2^12. Take each with both neighbours. */
	const size_t count = 3 << 17;
	uint8_t *master = chunk_zeros(count * 4), *rounded = chunk_zeros(count * 2);
	uint8_t *expected = chunk_zeros(count * 2);
	for (uint32_t slice = 0; slice < 8; slice++) {
		for (uint32_t i = 0; i < count; i++) {
			uint32_t bits = (slice << 29) + (i / 3 << 12) + i % 3 - 1;
			float value;
			memcpy(&value, &bits, 4);
			uint16_t result = round_by_arithmetic(dtype, value);
			memcpy(master + 4 * i, &bits, 4);
			memcpy(expected + 2 * i, &result, 2);
		}
		uint8_t out[CODEC_BOUND(0)];
		size_t size = codec_encode_rounded(dtype, master, count * 4, rounded, out);
		ck_assert(memcmp(rounded, expected, count * 2) == 0);

		struct codec_input input = { CODEC_ROUNDED, out, size, master, count * 4 };
		for (size_t set = 0; chunk_codec(set); set++) {
			struct error err;
			memset(rounded, 0, count * 2);
			ck_assert_int_eq(
				codec_decode(chunk_codec(set), &input, rounded, count * 2, &err),
				0);
			ck_assert(memcmp(rounded, expected, count * 2) == 0);
		}
	}
	free(master);
	free(rounded);
	free(expected);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("floats");
	TCase *tests = tcase_create("floats");
	tcase_add_loop_test(tests, narrow_floats_have_just_their_own_nans, 0,
			    sizeof narrow_nans / sizeof *narrow_nans);
	tcase_add_test(tests, infinities_are_not_nan_and_a_complex_nan_counts_once);
	tcase_add_test(tests, one_nan_is_found_anywhere_and_integers_have_none);
	tcase_add_test(tests, every_instruction_set_finds_a_lone_lane);
	tcase_add_loop_test(tests, rounding_is_to_nearest_even, 0, 2);
	suite_add_tcase(suite, tests);
	return suite;
}
