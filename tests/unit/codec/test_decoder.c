/* The decoder keeps to the documented format, and refuses what does not. */
#include "daemon/codec/kernels.h"
#include "proto/limits.h"
#include "tests/unit/codec/chunks.h"
#include "tests/unit/suite.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define BYTES(literal) (const uint8_t *)(literal), sizeof(literal) - 1

/* Decodes from and into buffers of exactly the stated sizes. `expected` may be NULL. */
static int decode(struct codec_input input, const uint8_t *expected, size_t plain_size)
{
	struct error err;
	uint8_t *bytes = chunk_copy(input.bytes, input.size), *plain = chunk_zeros(plain_size);
	input.bytes = bytes;
	int rc = codec_decode(chunk_codec(0), &input, plain, plain_size, &err);
	if (rc == 0 && expected)
		ck_assert_mem_eq(plain, expected, plain_size);
	free(bytes);
	free(plain);
	return rc;
}

/* Stores hold these encodings, so what they mean can never change. */
static const struct {
	struct codec_input input;
	const uint8_t *plain;
	size_t plain_size;
} known[] = {
	{ { CODEC_RAW, BYTES("abc"), NULL, 0 }, BYTES("abc") },
	/* bfloat16 1.0 and -1.0: a raw plane and a constant one. */
	{ { CODEC_PLANES, BYTES("\x05\x00\x00\x01\x01\x7f"), NULL, 0 }, BYTES("\x80\x3f\x80\xbf") },
	/* A byte before the lanes and one after. */
	{ { CODEC_PLANES, BYTES("\x09<>\x01x\x00yz"), NULL, 0 }, BYTES("<xyxz>") },
	{ { CODEC_PLANES, BYTES("\x00\x03.\x00\x02\x01\x00xy"), NULL, 0 }, BYTES(".x......y.") },
	{ { CODEC_PLANES, BYTES("\x00\x02\x0a\0\0\0\x28\xb5\x2f\xfd\x20\x04\x23\0\0z"), NULL, 0 },
	  BYTES("zzzz") },
	/* One step down from 0.0 is -0.0; two up from -1.0 is nearer zero. */
	{ { CODEC_DELTA, BYTES("\x05\x00\x01\x04\x01\x00"), BYTES("\x00\x00\x80\xbf") },
	  BYTES("\x00\x80\x7e\xbf") },
	/* Scaled to pivot 128: 2.0 has no low bits, and 0.5 has two, here both set. */
	{ { CODEC_DELTA, BYTES("\x45\x07\x80\x00\x01\x02\x01\x00\x03"), BYTES("\x00\x40\x00\x3f") },
	  BYTES("\x01\x40\xfa\x3e") },
	{ { CODEC_DELTA, BYTES("\x00\x00\x01\x02"), BYTES("\x00\xff") }, BYTES("\xff\x00") },
	{ { CODEC_ROUNDED, BYTES("\x00"), BYTES("\x00\x80\x81\x3f") }, BYTES("\x82\x3f") },
	{ { CODEC_ROUNDED, BYTES("\x01"), BYTES("\x00\x00\x80\x3f") }, BYTES("\x00\x3c") },
};

START_TEST(known_encodings_keep_their_meaning)
{
	ck_assert_int_eq(decode(known[_i].input, known[_i].plain, known[_i].plain_size), 0);
}
END_TEST

static const struct {
	struct codec_input input;
	size_t plain_size;
} malformed[] = {
	{ { CODEC_KINDS, BYTES("ab"), NULL, 0 }, 2 },
	{ { CODEC_RAW, BYTES("ab"), NULL, 0 }, 3 },
	{ { CODEC_PLANES, BYTES("\x00\x01z"), NULL, 0 }, CHUNK_BYTES_MAX + 1 },
	{ { CODEC_PLANES, BYTES("\x00\x01z!"), NULL, 0 }, 8 },		   /* a byte left over */
	{ { CODEC_PLANES, BYTES("\x80\x01z"), NULL, 0 }, 8 },		   /* an unknown flag */
	{ { CODEC_PLANES, BYTES("\x00\x04z"), NULL, 0 }, 8 },		   /* an unknown method */
	{ { CODEC_PLANES, BYTES("\x1a..."), NULL, 0 }, 2 },		   /* a lead past the end */
	{ { CODEC_PLANES, BYTES("\x00\x03.\x00\x80\x01z"), NULL, 0 }, 7 }, /* a mark past the end */
	{ { CODEC_PLANES, BYTES("\x00\x03\0\x03\0\x03\0\x03\0\x01\0\0\0\0\0"), NULL, 0 }, 4096 },
	{ { CODEC_DELTA, BYTES("\x00\x01\x00"), NULL, 0 }, 2 },
	{ { CODEC_DELTA, BYTES("\x00\x01\x00"), BYTES("a") }, 2 },
	{ { CODEC_DELTA, BYTES("\x45\x10\x80\x00\x01\0\x01\0\0"), BYTES("ab") },
	  2 },									 /* no exponent */
	{ { CODEC_PLANES, BYTES("\x45\x07\x00\x00\x01\0\x01\0"), NULL, 0 }, 2 }, /* scaled */
	{ { CODEC_ROUNDED, BYTES("\x00"), BYTES("abcd") }, 4 },
	{ { CODEC_ROUNDED, BYTES("\x02"), BYTES("abcd") }, 2 },
	{ { CODEC_ROUNDED, BYTES(""), BYTES("abcd") }, 2 },
};

START_TEST(malformed_encodings_are_damage)
{
	ck_assert_int_eq(decode(malformed[_i].input, NULL, malformed[_i].plain_size),
			 ERROR_DAMAGED);
}
END_TEST

/* A changed byte may decode to other bytes; the record's checksum is there to catch that. */
static void assert_withstands_damage(struct codec_input input, uint8_t *bytes, size_t plain_size)
{
	size_t whole = input.size, wrong = 0;
	ck_assert_uint_gt(whole, 0);
	input.bytes = bytes;
	for (input.size = 0; input.size < whole;
	     input.size += input.size < 200 || input.size + 200 > whole ? 1 : 37)
		wrong += decode(input, NULL, plain_size) != ERROR_DAMAGED;
	ck_assert_msg(!wrong, "%zu truncations were accepted", wrong);

	for (size_t round = 0; round < 1000; round++) {
		size_t at = test_random_below(round % 2 || whole < 24 ? whole : 24);
		uint8_t flip = (uint8_t)(round % 3 ? 1U << test_random_below(8) : test_random());
		bytes[at] ^= flip;
		int rc = decode(input, NULL,
				round % 8 ? plain_size : test_random_below(2 * plain_size));
		wrong += rc != 0 && rc != ERROR_DAMAGED;
		bytes[at] ^= flip;
	}
	ck_assert_uint_eq(wrong, 0);
	ck_assert_int_eq(decode(input, NULL, plain_size), 0);
}

START_TEST(truncation_is_damage_and_corruption_stays_in_bounds)
{
	size_t width = _i ? 4 : 2, count = 4201, size = count * width;
	const struct dtype *dtype = dtype_find(_i ? "float32" : "bfloat16");
	uint8_t *zeros = chunk_zeros(size), *out = chunk_zeros(CODEC_BOUND(size));
	uint8_t *dense = chunk_weights(count, width);
	uint8_t *sparse = chunk_drifted(zeros, count, width, 40, 100);
	uint8_t *near = chunk_trained(dtype, dense, count, 0.001);
	struct codec *codec = chunk_codec(0);

	const uint8_t *plains[] = { dense, sparse, sparse };
	for (size_t i = 0; i < 3; i++) {
		struct codec_input input = { 0 };
		input.size = codec_encode(codec, i < 2 ? dtype : NULL, plains[i], size, out,
					  &input.kind);
		ck_assert_int_eq(input.kind, i < 2 ? CODEC_PLANES : CODEC_ZSTD);
		assert_withstands_damage(input, out, size);
	}
	struct codec_input delta = { .kind = CODEC_DELTA, .base = dense, .base_size = size };
	delta.size = codec_encode_delta(codec, dtype, near, dense, size, size, out);
	ck_assert_msg(out[0] & 0x40, "the delta is not scaled");
	assert_withstands_damage(delta, out, size);
	free(zeros);
	free(out);
	free(dense);
	free(sparse);
	free(near);
}
END_TEST

/* The widths are all 0, all the greatest, or mixed. A page that cannot be read follows the slack.
 */
START_TEST(low_bits_come_back_from_any_offset_and_no_further_than_their_slack)
{
	static const uint8_t widest[LANE_ORDERS] = { 7, 7, 23, 52 };
	size_t page = (size_t)sysconf(_SC_PAGESIZE);
	uint8_t *room =
		mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	ck_assert(room != MAP_FAILED && mprotect(room + page, page, PROT_NONE) == 0);
	for (size_t set = 0; kernels_at(set); set++) {
		const struct lane_kernels *kernels = kernels_at(set)->lanes[_i];
		for (size_t round = 0; round < 1000; round++) {
			uint8_t widths[40], lanes[sizeof widths * LANE_BYTES_MAX],
				shaved[sizeof lanes];
			size_t count = test_random_below(sizeof widths + 1), at = round % 8,
			       end = at;
			for (size_t i = 0; i < count; end += widths[i++])
				widths[i] = (uint8_t)(round % 3 == 2
							      ? test_random_below(widest[_i] + 1U)
							      : round % 3 * widest[_i]);
			uint8_t *bits = room + page - SHAVE_SLACK_BYTES - (end + 7) / 8;
			bits[0] = 0;
			test_random_fill(lanes, sizeof lanes);
			kernels->shave(memcpy(shaved, lanes, sizeof lanes), widths, count, bits,
				       at);
			kernels->unshave(shaved, widths, count, bits, at);
			ck_assert_mem_eq(shaved, lanes, sizeof lanes);
		}
	}
	munmap(room, 2 * page);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("decoder");
	TCase *tests = tcase_create("decoder");
	tcase_add_loop_test(tests, known_encodings_keep_their_meaning, 0,
			    sizeof known / sizeof *known);
	tcase_add_loop_test(tests, malformed_encodings_are_damage, 0,
			    sizeof malformed / sizeof *malformed);
	tcase_add_loop_test(tests, truncation_is_damage_and_corruption_stays_in_bounds, 0, 2);
	tcase_add_loop_test(tests,
			    low_bits_come_back_from_any_offset_and_no_further_than_their_slack, 1,
			    LANE_ORDERS);
	suite_add_tcase(suite, tests);
	return suite;
}
