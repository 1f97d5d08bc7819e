/* The portable kernels, and the choice among the sets. The compiler vectorises these with what
 * every processor of the architecture has: SSE2 on x86-64, NEON on aarch64. */
#include "daemon/codec/kernels.h"

#include <string.h>

#define KERNEL static
#define KERNELS_NAME "portable"

/* Bit i says whether byte i of 64 is not `common`. */
static inline uint64_t mark_64(const uint8_t *bytes, uint8_t common)
{
	const uint64_t ones = 0x0101010101010101, low = 0x7f * ones;
	uint64_t marks = 0;
	for (size_t at = 0; at < 64; at += 8) {
		uint64_t word;
		memcpy(&word, bytes + at, sizeof word);
		word ^= common * ones;
		uint64_t nonzero = ((((word & low) + low) | word) >> 7) & ones;
		marks |= (nonzero * 0x0102040810204080 >> 56) << at;
	}
	return marks;
}

/* The portable kernels have no vector form of unshave, so this does no lanes. */
#define unshave_by_vector(...) 0

#include "daemon/codec/kernels_body.h"

const struct kernels *kernels_at(size_t index)
{
	const struct kernels *avx2 = kernels_avx2();
	if (avx2 && index == 0)
		return avx2;
	return index == (avx2 ? 1 : 0) ? &kernels : NULL;
}
