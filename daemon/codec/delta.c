/* A chunk as its distance from a base.
 *
 * Training moves large and small weights by much the same amount, so a weight with a smaller
 * exponent moves by more bit patterns. A scaled delta takes one low bit off the distance for each
 * step that the base's exponent lies below a pivot. Those bits are noise and are stored raw; what
 * is left has one narrow distribution, which a single Huffman code suits. */
#include "daemon/codec/delta.h"

#include "daemon/codec/sample.h"
#include "daemon/codec/split.h"

#include <assert.h>
#include <string.h>

#define TRIAL_SPOTS ((size_t)128)
#define TRIAL_SPOT_LANES ((size_t)16)
#define TRIAL_LANES (TRIAL_SPOTS * TRIAL_SPOT_LANES)

/* Fills codec->planes and codec->low_bits, and returns how many low bits there are. */
static size_t split_distances(struct codec *codec, const struct split *split, const uint8_t *plain,
			      const uint8_t *base)
{
	const struct lane_kernels *kernels = codec->kernels->lanes[split->lanes.order];
	_Alignas(64) uint8_t distances[TILE_BYTES], widths[TILE_BYTES];
	size_t low_bits = 0;
	for (size_t at = 0, tile; at < split->count; at += tile) {
		size_t offset = at << split->lanes.order;
		tile = split_tile(split, at);
		kernels->subtract(plain + offset, base + offset, tile, split->lanes.is_float,
				  distances);
		if (split->is_scaled) {
			size_t bits = kernels->measure(base + offset, tile, split->scale, widths);
			kernels->shave(distances, widths, tile, codec->low_bits, low_bits);
			low_bits += bits;
		}
		kernels->split(distances, tile, false, codec->planes + at, split_stride(split));
	}
	return low_bits;
}

/* A few lanes from all over a chunk, and from its base. */
struct trial {
	struct split split;
	uint8_t plain[TRIAL_LANES * LANE_BYTES_MAX];
	uint8_t base[TRIAL_LANES * LANE_BYTES_MAX];
};

static void trial_gather(struct trial *trial, const struct split *split, const uint8_t *plain,
			 const uint8_t *base)
{
	size_t gap = ((split->count / TRIAL_SPOTS - 1) | 1) << split->lanes.order;
	size_t spot_size = TRIAL_SPOT_LANES << split->lanes.order;
	trial->split = (struct split){ .lanes = split->lanes, .count = TRIAL_LANES };
	for (size_t spot = 0; spot < TRIAL_SPOTS; spot++) {
		memcpy(trial->plain + spot * spot_size, plain + spot * gap, spot_size);
		memcpy(trial->base + spot * spot_size, base + spot * gap, spot_size);
	}
}

/* The entropy of one lane. */
static size_t trial_cost(struct codec *codec, const struct trial *trial)
{
	size_t low_bits = split_distances(codec, &trial->split, trial->plain, trial->base);
	size_t cost = low_bits * ENTROPY_BIT / TRIAL_LANES;
	for (size_t p = 0; p < (size_t)1 << trial->split.lanes.order; p++)
		cost += sample_bytes(codec->planes + p * split_stride(&trial->split), TRIAL_LANES)
				.entropy;
	return cost;
}

/* The mean exponent at which a distance would have no bits left. */
static size_t trial_top_pivot(struct codec *codec, const struct trial *trial,
			      const struct dtype *dtype)
{
	unsigned order = trial->split.lanes.order;
	codec->kernels->lanes[order]->subtract(trial->plain, trial->base, TRIAL_LANES, true,
					       codec->planes);
	size_t sum = 0, moved = 0;
	for (size_t i = 0; i < TRIAL_LANES; i += 4) {
		uint64_t distance = 0, base = 0;
		memcpy(&distance, codec->planes + (i << order), (size_t)1 << order);
		memcpy(&base, trial->base + (i << order), (size_t)1 << order);
		if (!distance)
			continue;
		sum += (base >> dtype->mantissa_bits) % (1U << dtype->exponent_bits) + 64 -
		       (size_t)__builtin_clzll(distance);
		moved++;
	}
	return moved ? sum / moved : 0;
}

/* Scales `split` if that beats `cost`, the unscaled one, and returns the better cost. A higher
 * pivot leaves shorter codes, which decode faster, so a lower one must be clearly smaller. */
static size_t choose_scale(struct codec *codec, struct trial *trial, const struct dtype *dtype,
			   size_t cost, struct split *split)
{
	size_t top = trial_top_pivot(codec, trial, dtype);
	trial->split.is_scaled = true;
	trial->split.scale.mantissa_bits = dtype->mantissa_bits;
	for (size_t bits_left = 0; bits_left <= 5 && bits_left < top; bits_left++) {
		trial->split.scale.pivot = (uint16_t)(top - bits_left);
		size_t scaled = trial_cost(codec, trial);
		if (scaled + cost / 256 + ENTROPY_BIT / 64 < cost) {
			cost = scaled;
			split->is_scaled = true;
			split->scale = trial->split.scale;
		}
	}
	return cost;
}

/* Decides from a sample how to scale the delta. Returns false if it clearly cannot fit the limit.
 * In doubt it returns true, since a chunk that is wrongly refused is not tried again. */
static bool plan(struct codec *codec, const struct dtype *dtype, const uint8_t *plain,
		 const uint8_t *base, size_t limit_bytes, struct split *split)
{
	if (split->count < 2 * TRIAL_LANES)
		return true;
	struct trial trial;
	trial_gather(&trial, split, plain, base);
	size_t cost = trial_cost(codec, &trial);
	if (split->lanes.is_float && split->lanes.order > 0)
		cost = choose_scale(codec, &trial, dtype, cost, split);
	size_t doubt = (split->count << split->lanes.order) / 64;
	return split->count * cost / ENTROPY_NOISE <= limit_bytes + doubt;
}

size_t codec_encode_delta(struct codec *codec, const struct dtype *dtype, const uint8_t *plain,
			  const uint8_t *base, size_t size, size_t limit_bytes, uint8_t *out)
{
	assert(size <= CHUNK_BYTES_MAX && limit_bytes <= size);
	struct split split = { .lanes = lanes_of(dtype) };
	split.count = size >> split.lanes.order;
	if (!split.count || !plan(codec, dtype, plain, base, limit_bytes, &split))
		return 0;
	size_t low_size = (split_distances(codec, &split, plain, base) + 7) / 8;
	bool search = !split.lanes.is_float || sample_repeats(codec->planes, split.count);
	size_t written = split_write(codec, &split, plain, size, search, out);
	if (written + low_size > limit_bytes)
		return 0;
	memcpy(out + written, codec->low_bits, low_size);
	return written + low_size;
}

/* Gives a tile of distances its low bits, from bit `*used` of `in` on. */
static bool restore_low_bits(const struct lane_kernels *kernels, const struct cursor *in,
			     size_t *used, const uint8_t *widths, size_t bits, uint8_t *distances,
			     size_t count)
{
	size_t first = *used / 8, end = (*used + bits + 7) / 8;
	if (end > in->left)
		return false;
	const uint8_t *bytes = in->at + first;
	uint8_t padded[TILE_BYTES + SHAVE_SLACK_BYTES];
	if (in->left - end < SHAVE_SLACK_BYTES) {
		memset(mempcpy(padded, bytes, end - first), 0, SHAVE_SLACK_BYTES);
		bytes = padded;
	}
	kernels->unshave(distances, widths, count, bytes, *used % 8);
	*used += bits;
	return true;
}

bool delta_decode(struct codec *codec, const struct codec_input *input, uint8_t *plain, size_t size)
{
	struct cursor in = cursor_over(input->bytes, input->size);
	struct split split;
	const uint8_t *planes[LANE_BYTES_MAX];
	if (!input->base || input->base_size != size ||
	    !split_read(codec, &in, plain, size, &split, planes))
		return false;

	const struct lane_kernels *kernels = codec->kernels->lanes[split.lanes.order];
	_Alignas(64) uint8_t widths[TILE_BYTES];
	size_t used = 0;
	for (size_t at = 0, tile; at < split.count; at += tile) {
		size_t offset = split_join(codec, &split, planes, at, false, plain);
		tile = split_tile(&split, at);
		if (split.is_scaled) {
			size_t bits =
				kernels->measure(input->base + offset, tile, split.scale, widths);
			if (!restore_low_bits(kernels, &in, &used, widths, bits, plain + offset,
					      tile))
				return false;
		}
		kernels->add(plain + offset, input->base + offset, tile, split.lanes.is_float);
	}
	return in.left == (used + 7) / 8;
}
