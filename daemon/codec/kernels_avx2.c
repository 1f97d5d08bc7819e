/* The kernels for x86-64 processors with AVX2 and BMI2. */
#include "daemon/codec/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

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
