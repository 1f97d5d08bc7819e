/* The kernels for x86-64 processors with AVX2 and BMI2. */
#include "daemon/codec/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#define KERNEL static __attribute__((target("avx2,bmi,bmi2,popcnt")))
#define KERNELS_NAME "avx2"

KERNEL inline uint64_t mark_64(const uint8_t *bytes, uint8_t common)
{
	__m256i wanted = _mm256_set1_epi8((char)common);
	__m256i low = _mm256_cmpeq_epi8(_mm256_loadu_si256((const void *)bytes), wanted);
	__m256i high = _mm256_cmpeq_epi8(_mm256_loadu_si256((const void *)(bytes + 32)), wanted);
	return ~((uint32_t)_mm256_movemask_epi8(low) |
		 (uint64_t)(uint32_t)_mm256_movemask_epi8(high) << 32);
}

/* Eight lanes of 16 bits have their low bits within one 8-byte load. Each lane picks the two bytes
 * that hold its own; multiplications stand in for the 16-bit shifts that AVX2 lacks. */
KERNEL inline size_t unshave_vector_16(uint8_t *lanes, const uint8_t *widths, const uint8_t *bits,
				       size_t at)
{
	const uint64_t ones = 0x0101010101010101;
	uint64_t low, high;
	memcpy(&low, widths, 8);
	memcpy(&high, widths + 8, 8);
	size_t middle = at + (low * ones >> 56);
	__m256i source = _mm256_set_m128i(_mm_loadl_epi64((const void *)(bits + middle / 8)),
					  _mm_loadl_epi64((const void *)(bits + at / 8)));
	__m256i starts =
		_mm256_cvtepu8_epi16(_mm_set_epi64x((long long)((high << 8 | middle % 8) * ones),
						    (long long)((low << 8 | at % 8) * ones)));
	__m256i picks = _mm256_add_epi16(
		_mm256_mullo_epi16(_mm256_srli_epi16(starts, 3), _mm256_set1_epi16(0x0101)),
		_mm256_set1_epi16(0x0100));

	const __m256i rising = _mm256_set1_epi64x((long long)0x8040201008040201);
	const __m256i falling = _mm256_set1_epi64x(0x0102040810204080);
	const __m256i low_byte = _mm256_set1_epi16(0xff);
	__m256i lift = _mm256_and_si256(_mm256_shuffle_epi8(falling, starts), low_byte);
	__m256i fields =
		_mm256_srli_epi16(_mm256_mullo_epi16(_mm256_shuffle_epi8(source, picks), lift), 7);
	__m256i powers = _mm256_cvtepu8_epi16(_mm_shuffle_epi8(
		_mm256_castsi256_si128(rising), _mm_loadu_si128((const void *)widths)));
	fields = _mm256_and_si256(fields, _mm256_sub_epi16(powers, _mm256_set1_epi16(1)));
	__m256i shifted = _mm256_mullo_epi16(_mm256_loadu_si256((const void *)lanes), powers);
	_mm256_storeu_si256((void *)lanes, _mm256_or_si256(shifted, fields));
	return middle + (high * ones >> 56);
}

/* Four lanes of 32 bits have theirs within one 16-byte load, and each within four bytes of it. */
KERNEL inline size_t unshave_vector_32(uint8_t *lanes, const uint8_t *widths, const uint8_t *bits,
				       size_t at)
{
	const uint32_t ones = 0x01010101;
	uint32_t low, high;
	memcpy(&low, widths, 4);
	memcpy(&high, widths + 4, 4);
	size_t middle = at + (low * ones >> 24);
	__m256i source = _mm256_set_m128i(_mm_loadu_si128((const void *)(bits + middle / 8)),
					  _mm_loadu_si128((const void *)(bits + at / 8)));
	uint32_t low_starts = (low << 8 | at % 8) * ones;
	uint32_t high_starts = (high << 8 | (uint32_t)(middle % 8)) * ones;
	__m256i starts = _mm256_cvtepu8_epi32(
		_mm_cvtsi64_si128((long long)(low_starts | (uint64_t)high_starts << 32)));
	const __m256i spread = _mm256_setr_epi32(0, 4 * ones, 8 * ones, 12 * ones, 0, 4 * ones,
						 8 * ones, 12 * ones);
	__m256i picks = _mm256_add_epi8(_mm256_shuffle_epi8(_mm256_srli_epi32(starts, 3), spread),
					_mm256_set1_epi32(0x03020100));

	__m256i fields = _mm256_srlv_epi32(_mm256_shuffle_epi8(source, picks),
					   _mm256_and_si256(starts, _mm256_set1_epi32(7)));
	__m256i shifts = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)widths));
	fields = _mm256_andnot_si256(_mm256_sllv_epi32(_mm256_set1_epi32(-1), shifts), fields);
	__m256i shifted = _mm256_sllv_epi32(_mm256_loadu_si256((const void *)lanes), shifts);
	_mm256_storeu_si256((void *)lanes, _mm256_or_si256(shifted, fields));
	return middle + (high * ones >> 24);
}

/* Puts the low bits back into as many leading lanes as vectors can do, and returns how many. */
KERNEL inline size_t unshave_by_vector(uint8_t *lanes, unsigned lane_bits, const uint8_t *widths,
				       size_t count, const uint8_t *bits, size_t *at)
{
	size_t done = 0;
	for (; lane_bits == 16 && done + 16 <= count; done += 16)
		*at = unshave_vector_16(lanes + 2 * done, widths + done, bits, *at);
	for (; lane_bits == 32 && done + 8 <= count; done += 8)
		*at = unshave_vector_32(lanes + 4 * done, widths + done, bits, *at);
	return done;
}

#include "daemon/codec/kernels_body.h"
#endif

const struct kernels *kernels_avx2(void)
{
#ifdef __x86_64__
	if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
	    __builtin_cpu_supports("bmi2"))
		return &kernels;
#endif
	return NULL;
}
