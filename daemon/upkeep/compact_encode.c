/* A worker's share of compaction: decodes a chunk and its planned base, encodes the chunk as a
 * delta or a rounding, and checks that the result decodes to the chunk's hash. */
#include "daemon/upkeep/compact_work.h"

#include <string.h>

/* A delta has to save this share of the whole record, to pay for its slower reads. */
#define SAVING_MIN_DIVISOR 32

struct bytes {
	const uint8_t *plain, *base;
	size_t size, base_size;
};

/* The largest delta that is worth storing in place of a whole body of `whole_bytes`; 0 if none
 * is. */
static size_t delta_limit(size_t whole_bytes)
{
	size_t cost = whole_bytes / SAVING_MIN_DIVISOR + (size_t)2 * DIGEST_BYTES;
	return whole_bytes > cost ? whole_bytes - cost : 0;
}

/* Reads the dtype from the record of a chunk that has a base, since no manifest may list it. */
static const struct dtype *dtype_of_record(struct worker *worker, const struct indexed_chunk *chunk)
{
	struct record record;
	struct error ignored;
	struct codec_input input = { 0 };
	if (pack_read_record(&worker->packs, chunk->pack, chunk->offset, chunk->record_bytes,
			     &record, &input.bytes, &ignored) < 0)
		return NULL;
	input.kind = record.codec;
	input.size = record.body_bytes;
	return codec_dtype_of(&input);
}

/* Fills in the attempt's record and body. Returns false if the chunk is best left as it is. */
static bool encode(struct attempt *attempt, struct worker *worker, struct bytes bytes)
{
	const struct recode *recode = &attempt->recode;
	struct record *record = &attempt->record;
	if (recode->form == RECODE_ROUNDED) {
		record->codec = CODEC_ROUNDED;
		record->body_bytes =
			(uint32_t)codec_encode_rounded(recode->dtype, bytes.base, bytes.base_size,
						       worker->spare[0], attempt->body);
		return true;
	}

	const struct dtype *dtype = recode->dtype;
	size_t whole_bytes = recode->chunk.record_bytes - RECORD_HEADER_BYTES;
	if (recode->chunk.has_base) {
		dtype = dtype_of_record(worker, &recode->chunk);
		whole_bytes = codec_encode(worker->codec, dtype, bytes.plain, bytes.size,
					   attempt->body, &record->codec);
		record->body_bytes = (uint32_t)whole_bytes;
	}
	size_t limit = delta_limit(whole_bytes), size = 0;
	uint8_t *delta = worker->block + CHUNK_BYTES_MAX;
	if (bytes.base && bytes.base_size == bytes.size && limit > 0 && limit <= bytes.size)
		size = codec_encode_delta(worker->codec, dtype, bytes.plain, bytes.base, bytes.size,
					  limit, delta);
	if (size == 0)
		return recode->chunk.has_base;
	memcpy(attempt->body, delta, size);
	record->codec = CODEC_DELTA;
	record->body_bytes = (uint32_t)size;
	return true;
}

static bool gives_the_chunk(const struct attempt *attempt, struct worker *worker,
			    struct bytes bytes)
{
	const struct record *record = &attempt->record;
	struct codec_input input = { record->codec, attempt->body, record->body_bytes, bytes.base,
				     bytes.base_size };
	struct error ignored;
	if (codec_decode(worker->codec, &input, worker->spare[0], bytes.size, &ignored) < 0)
		return false;
	struct digest digest = digest_of(worker->spare[0], bytes.size);
	return memcmp(&digest, &record->digest, DIGEST_BYTES) == 0 &&
	       checksum_of(worker->spare[0], bytes.size) == record->checksum;
}

_Static_assert(PACK_BLOCK_BYTES >= CHUNK_BYTES_MAX + CODEC_BOUND(CHUNK_BYTES_MAX),
	       "a worker's block holds a base and a delta");

void attempt_encode(struct attempt *attempt, struct worker *worker)
{
	struct error ignored;
	struct bytes bytes = { .plain = worker->plain };
	attempt->outcome = ATTEMPT_UNREADABLE;
	if (chunk_decode(worker, &attempt->own, false, worker->plain, 0, &ignored) < 0)
		return;
	bytes.size = attempt->own.plain_bytes;
	if (attempt->recode.form != RECODE_WHOLE) {
		if (chunk_decode(worker, &attempt->base, false, worker->block, 0, &ignored) < 0)
			return;
		bytes.base = worker->block;
		bytes.base_size = attempt->base.plain_bytes;
	}

	attempt->record = (struct record){ .plain_bytes = (uint32_t)bytes.size,
					   .checksum = checksum_of(bytes.plain, bytes.size),
					   .digest = attempt->recode.chunk.digest,
					   .base = attempt->recode.base };
	attempt->outcome = encode(attempt, worker, bytes) && gives_the_chunk(attempt, worker, bytes)
				   ? ATTEMPT_ENCODED
				   : ATTEMPT_FUTILE;
}
