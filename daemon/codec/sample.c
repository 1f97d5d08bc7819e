/* Sampling. Positions are fixed and the arithmetic is in integers, so a chunk gets the same
 * encoding on every machine. */
#include "daemon/codec/sample.h"

#include <string.h>

#define SPOTS ((size_t)128)
#define SPOT_BYTES ((size_t)16)

/* 256 * log2(x), to within 3. */
static unsigned log2_fixed(uint32_t x)
{
	unsigned whole = 31 - (unsigned)__builtin_clz(x);
	unsigned part = (x << (31 - whole) >> 23) & 255;
	return whole * 256 + part + ((part * (256 - part) * 89 + 32768) >> 16);
}

static struct sample summarise(const uint16_t counts[256], uint32_t total)
{
	struct sample sample = { 0 };
	uint32_t cost = total * log2_fixed(total), most = 0;
	for (unsigned value = 0; value < 256; value++) {
		if (!counts[value])
			continue;
		cost -= counts[value] * log2_fixed(counts[value]);
		sample.distinct++;
		if (counts[value] > most) {
			most = counts[value];
			sample.common = (uint8_t)value;
		}
	}
	/* A sample looks more orderly than its source, by 1 / (2 ln 2) bits for each value seen. */
	sample.entropy = (cost + (sample.distinct - 1) * 185) / total;
	sample.common_share = most * 256 / total;
	return sample;
}

/* Spots are spread evenly but jittered, or they could all fall in one column of a matrix.
 * `size` is at least SPOTS * SPOT_BYTES. */
static size_t spot_offset(size_t spot, size_t size)
{
	size_t gap = size / SPOTS;
	uint64_t jitter = (uint32_t)(spot * spot * 0x9e3779b1U);
	return spot * gap + (jitter * (gap - SPOT_BYTES) >> 32);
}

struct sample sample_bytes(const uint8_t *bytes, size_t size)
{
	uint16_t counts[256] = { 0 };
	if (size <= SPOTS * SPOT_BYTES) {
		for (size_t i = 0; i < size; i++)
			counts[bytes[i]]++;
		return summarise(counts, (uint32_t)size);
	}
	for (size_t spot = 0; spot < SPOTS; spot++) {
		const uint8_t *at = bytes + spot_offset(spot, size);
		for (size_t i = 0; i < SPOT_BYTES; i++)
			counts[at[i]]++;
	}
	return summarise(counts, SPOTS * SPOT_BYTES);
}

/* Among 64 bytes of noise, 57 values are expected; with 7 bits of entropy, 50. */
bool sample_glance_is_noise(const uint8_t *bytes, size_t size)
{
	bool seen[256] = { 0 };
	size_t distinct = 0, gap = (size / 64 - 1) | 1;
	for (size_t i = 0; i < 64; i++) {
		distinct += !seen[bytes[i * gap]];
		seen[bytes[i * gap]] = true;
	}
	return distinct > 50;
}

#define REPEAT_BYTES ((size_t)64)
#define REPEAT_SLOT_BITS 12
#define REPEAT_PROBES 4

/* Offsets plus one, by the hash of the bytes there; 0 is a free slot. */
struct repeat_table {
	uint16_t slots[(1 << REPEAT_SLOT_BITS) + REPEAT_PROBES];
};

static size_t repeat_slot(const uint8_t *at)
{
	uint64_t words[2];
	memcpy(words, at, sizeof words);
	return (words[0] * 0x9e3779b97f4a7c15 + words[1]) * 0xd6e8feb86659fd93 >>
	       (64 - REPEAT_SLOT_BITS);
}

/* A row may be found by just one offset, so a collision must not evict it. */
static void repeat_remember(struct repeat_table *table, const uint8_t *bytes, size_t at)
{
	uint16_t *slots = table->slots + repeat_slot(bytes + at);
	for (size_t i = 0; i < REPEAT_PROBES; i++) {
		if (!slots[i]) {
			slots[i] = (uint16_t)(at + 1);
			return;
		}
	}
}

static bool repeat_is_known(const struct repeat_table *table, const uint8_t *bytes, size_t at)
{
	const uint16_t *slots = table->slots + repeat_slot(bytes + at);
	for (size_t i = 0; i < REPEAT_PROBES && slots[i]; i++)
		if (memcmp(bytes + at, bytes + slots[i] - 1, REPEAT_BYTES) == 0)
			return true;
	return false;
}

static bool is_run(const uint8_t *at)
{
	return memcmp(at, at + 8, REPEAT_BYTES - 8) == 0;
}

/* Remembers `side` neighbouring positions, then looks at every side-th one after them. Each
 * distance is that of one such pair, so rows of any length are found in about 2 * sqrt(size)
 * steps. */
bool sample_repeats(const uint8_t *bytes, size_t size)
{
	const size_t step = 2;
	if (size < 16 * REPEAT_BYTES)
		return false;
	size_t side = (size_t)1 << (log2_fixed((uint32_t)size) / 512 - 1);
	struct repeat_table table = { 0 };
	for (size_t i = 0; i < side; i++)
		repeat_remember(&table, bytes, i * step);

	size_t looks = 0, runs = 0;
	for (size_t at = side * step; at + REPEAT_BYTES <= size; at += side * step, looks++) {
		if (is_run(bytes + at))
			runs++;
		else if (repeat_is_known(&table, bytes, at))
			return true;
	}
	return runs * 32 > looks;
}

/* A float's top byte is orderly, and the byte before it is noise. */
static bool is_top_byte(const unsigned entropy[4], size_t phase)
{
	unsigned before = entropy[(phase + 3) % 4];
	return before > 6 * ENTROPY_BIT && entropy[phase] + ENTROPY_BIT < before;
}

bool sample_floats(const uint8_t *bytes, size_t size, struct lanes *lanes)
{
	if (size < SPOTS * SPOT_BYTES)
		return false;
	uint16_t counts[4][256] = { 0 };
	for (size_t spot = 0; spot < SPOTS; spot++) {
		size_t start = spot_offset(spot, size);
		for (size_t at = start; at < start + SPOT_BYTES; at++)
			counts[at % 4][bytes[at]]++;
	}
	unsigned entropy[4];
	for (size_t phase = 0; phase < 4; phase++)
		entropy[phase] = summarise(counts[phase], SPOTS * SPOT_BYTES / 4).entropy;

	for (size_t phase = 0; phase < 4; phase++) {
		if (!is_top_byte(entropy, phase))
			continue;
		lanes->order = is_top_byte(entropy, phase ^ 2) ? 1 : 2;
		lanes->lead = (uint8_t)((phase + 1) % (1U << lanes->order));
		lanes->is_float = true;
		return true;
	}
	return false;
}
