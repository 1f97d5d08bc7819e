/* Writes and reads a split chunk: a header, the bytes outside any lane, then each plane. */
#include "daemon/codec/split.h"

#include <string.h>

#define HEADER_ORDER 0x03
#define HEADER_FLOAT 0x04
#define HEADER_LEAD 0x38
#define HEADER_LEAD_SHIFT 3
#define HEADER_SCALED 0x40
#define HEADER_UNKNOWN 0x80

size_t split_write(struct codec *codec, const struct split *split, const uint8_t *plain,
		   size_t size, bool search, uint8_t *out)
{
	struct lanes lanes = split->lanes;
	size_t tail = size - lanes.lead - (split->count << lanes.order);
	uint8_t *at = out;
	*at++ = (uint8_t)(lanes.order | (lanes.is_float ? HEADER_FLOAT : 0) |
			  lanes.lead << HEADER_LEAD_SHIFT | (split->is_scaled ? HEADER_SCALED : 0));
	if (split->is_scaled) {
		*at++ = split->scale.mantissa_bits;
		at = mempcpy(at, &split->scale.pivot, sizeof split->scale.pivot);
	}
	at = mempcpy(at, plain, lanes.lead);
	at = mempcpy(at, plain + size - tail, tail);
	for (size_t p = 0; p < (size_t)1 << lanes.order; p++)
		at += plane_encode(codec->coder, codec->planes + p * split_stride(split),
				   split->count, search, at);
	return (size_t)(at - out);
}

static bool read_header(struct cursor *in, size_t size, struct split *split)
{
	uint8_t header = cursor_u8(in);
	*split = (struct split){
		.lanes.order = header & HEADER_ORDER,
		.lanes.is_float = header & HEADER_FLOAT,
		.lanes.lead = (header & HEADER_LEAD) >> HEADER_LEAD_SHIFT,
		.is_scaled = header & HEADER_SCALED,
	};
	if (split->is_scaled) {
		if (!split->lanes.is_float || split->lanes.order == 0)
			return false;
		split->scale.mantissa_bits = cursor_u8(in);
		split->scale.pivot = cursor_u16(in);
	}
	size_t lane_size = (size_t)1 << split->lanes.order, lead = split->lanes.lead;
	if (header & HEADER_UNKNOWN || lead >= lane_size || size < lead + lane_size ||
	    split->scale.mantissa_bits >= 8 * lane_size)
		return false;
	split->count = (size - lead) / lane_size;
	return true;
}

const struct dtype *split_dtype(struct cursor *in)
{
	struct split split;
	const struct dtype *dtype = NULL;
	if (!read_header(in, CHUNK_BYTES_MAX, &split))
		return NULL;
	for (size_t i = 0; (dtype = dtype_at(i)); i++) {
		struct lanes lanes = lanes_of(dtype);
		if (lanes.order == split.lanes.order && lanes.is_float == split.lanes.is_float &&
		    (!split.is_scaled || dtype->mantissa_bits == split.scale.mantissa_bits))
			break;
	}
	return dtype;
}

bool split_read(struct codec *codec, struct cursor *in, uint8_t *plain, size_t size,
		struct split *split, const uint8_t *planes[LANE_BYTES_MAX])
{
	if (!read_header(in, size, split))
		return false;
	size_t tail = size - split->lanes.lead - (split->count << split->lanes.order);
	cursor_copy(in, plain, split->lanes.lead);
	cursor_copy(in, plain + size - tail, tail);
	for (size_t p = 0; p < (size_t)1 << split->lanes.order; p++) {
		planes[p] = plane_decode(codec->coder, in, split->count,
					 codec->planes + p * split_stride(split));
		if (!planes[p])
			return false;
	}
	return true;
}

size_t split_join(const struct codec *codec, const struct split *split,
		  const uint8_t *const planes[LANE_BYTES_MAX], size_t at, bool rotate,
		  uint8_t *plain)
{
	const uint8_t *from[LANE_BYTES_MAX];
	for (size_t p = 0; p < (size_t)1 << split->lanes.order; p++)
		from[p] = planes[p] + at;
	size_t offset = split->lanes.lead + (at << split->lanes.order);
	codec->kernels->lanes[split->lanes.order]->join(from, split_tile(split, at), rotate,
							plain + offset);
	return offset;
}
