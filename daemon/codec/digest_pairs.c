/* SHA-256 of two chunks at once, with x86's SHA extensions. Each round instruction must wait for
 * the one before, so a single chunk leaves the processor idle for half of the time. */
#include "daemon/codec/digest.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <string.h>

#define KERNEL static __attribute__((target("sha,avx")))
#define BLOCK_BYTES 64

/* The constants of FIPS 180-4, section 4.2.2. */
static const uint32_t round_constants[64] = {
	0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4,
	0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe,
	0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f,
	0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7,
	0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc,
	0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
	0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116,
	0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
	0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
	0xc67178f2,
};

/* One chunk on its way through the hash. The instructions want the state's words a to h in two
 * registers, in the order of their names. */
struct stream {
	__m128i abef, cdgh;
	struct digest_job *job; /* NULL when the stream is free */
	const uint8_t *at;
	size_t block_count; /* left at `at` */
	size_t tail_count;  /* blocks of `tail` that follow those */
	uint8_t tail[2 * BLOCK_BYTES];
};

/* `count` is a constant, so the loops over the streams unroll into interleaved instructions. */
KERNEL inline __attribute__((always_inline)) void compress(struct stream *streams, int count,
							   size_t block_count)
{
	const __m128i to_big_endian = _mm_set_epi64x(0x0c0d0e0f08090a0b, 0x0405060700010203);
	for (size_t block = 0; block < block_count; block++) {
		__m128i abef[2], cdgh[2], words[2][4];
#pragma GCC unroll 2
		for (int s = 0; s < count; s++) {
			abef[s] = streams[s].abef;
			cdgh[s] = streams[s].cdgh;
		}
#pragma GCC unroll 16
		for (size_t quad = 0; quad < 16; quad++) {
#pragma GCC unroll 2
			for (int s = 0; s < count; s++) {
				__m128i *w = words[s], next;
				if (quad < 4) {
					const uint8_t *in = streams[s].at + block * BLOCK_BYTES;
					next = _mm_loadu_si128((const void *)(in + 16 * quad));
					next = _mm_shuffle_epi8(next, to_big_endian);
				} else {
					__m128i last = w[(quad + 3) % 4];
					next = _mm_sha256msg1_epu32(w[quad % 4], w[(quad + 1) % 4]);
					next = _mm_add_epi32(
						next, _mm_alignr_epi8(last, w[(quad + 2) % 4], 4));
					next = _mm_sha256msg2_epu32(next, last);
				}
				w[quad % 4] = next;
				next = _mm_add_epi32(
					next,
					_mm_loadu_si128((const void *)&round_constants[4 * quad]));
				cdgh[s] = _mm_sha256rnds2_epu32(cdgh[s], abef[s], next);
				abef[s] = _mm_sha256rnds2_epu32(abef[s], cdgh[s],
								_mm_shuffle_epi32(next, 0x0e));
			}
		}
#pragma GCC unroll 2
		for (int s = 0; s < count; s++) {
			streams[s].abef = _mm_add_epi32(streams[s].abef, abef[s]);
			streams[s].cdgh = _mm_add_epi32(streams[s].cdgh, cdgh[s]);
		}
	}
}

KERNEL void stream_begin(struct stream *stream, struct digest_job *job)
{
	size_t rest = job->size % BLOCK_BYTES;
	*stream = (struct stream){
		.abef = _mm_set_epi64x(0x6a09e667bb67ae85, 0x510e527f9b05688c),
		.cdgh = _mm_set_epi64x(0x3c6ef372a54ff53a, 0x1f83d9ab5be0cd19),
		.job = job,
		.at = job->bytes,
		.block_count = job->size / BLOCK_BYTES,
		.tail_count = rest + 9 <= BLOCK_BYTES ? 1 : 2,
	};
	uint64_t bits = __builtin_bswap64((uint64_t)job->size * 8);
	memcpy(stream->tail, job->bytes + job->size - rest, rest);
	stream->tail[rest] = 0x80;
	memcpy(stream->tail + stream->tail_count * BLOCK_BYTES - sizeof(bits), &bits, sizeof(bits));
}

/* Goes on to the tail after the last whole block, and after the tail gives the digest. */
KERNEL void stream_advance(struct stream *stream, size_t block_count)
{
	stream->at += block_count * BLOCK_BYTES;
	if ((stream->block_count -= block_count) > 0)
		return;
	stream->at = stream->tail;
	stream->block_count = stream->tail_count;
	stream->tail_count = 0;
	if (stream->block_count > 0)
		return;
	const __m128i reverse = _mm_set_epi64x(0x0001020304050607, 0x08090a0b0c0d0e0f);
	__m128i abcd = _mm_unpackhi_epi64(stream->cdgh, stream->abef);
	__m128i efgh = _mm_unpacklo_epi64(stream->cdgh, stream->abef);
	_mm_storeu_si128((void *)stream->job->digest.bytes, _mm_shuffle_epi8(abcd, reverse));
	_mm_storeu_si128((void *)(stream->job->digest.bytes + 16), _mm_shuffle_epi8(efgh, reverse));
	stream->job = NULL;
}

KERNEL void hash_in_pairs(struct digest_job *jobs, size_t count)
{
	/* The SHA instructions run at a third of their speed while a register's upper half is in
	 * use, which is how xxHash 0.8.1 leaves them. */
	_mm256_zeroupper();
	struct stream streams[2] = { 0 };
	for (struct digest_job *next = jobs;;) {
		for (int s = 0; s < 2; s++)
			for (; !streams[s].job && next < jobs + count; next++)
				if (!next->is_done)
					stream_begin(&streams[s], next);
		if (streams[0].job && streams[1].job) {
			size_t first = streams[0].block_count, second = streams[1].block_count;
			size_t block_count = first < second ? first : second;
			compress(streams, 2, block_count);
			stream_advance(&streams[0], block_count);
			stream_advance(&streams[1], block_count);
			continue;
		}
		struct stream *last = &streams[streams[1].job != NULL];
		if (!last->job)
			return;
		compress(last, 1, last->block_count);
		stream_advance(last, last->block_count);
	}
}

static bool has_extensions;

/* The question is slow in a virtual machine, so it is asked once. */
__attribute__((constructor)) static void ask_processor(void)
{
	unsigned a, b, c, d;
	__builtin_cpu_init();
	has_extensions = __builtin_cpu_supports("avx") && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
			 b & bit_SHA;
}
#endif

void digest_many(struct digest_job *jobs, size_t count)
{
#ifdef __x86_64__
	if (has_extensions) {
		hash_in_pairs(jobs, count);
		return;
	}
#endif
	for (size_t i = 0; i < count; i++)
		if (!jobs[i].is_done)
			jobs[i].digest = digest_of(jobs[i].bytes, jobs[i].size);
}
