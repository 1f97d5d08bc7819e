/* Streaming decoders for the encodings of enum storage_encoding. */
#include "client/formats/decoder.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#define INPUT_BYTES 65536
#define DISCARD_BYTES 16384

/* A mark takes 40 KiB. When there are too many, every other one is dropped. */
#define MARKS_MAX 512
#define MARK_SPACING_BYTES_MIN (1 << 20)

/* A place from which inflating can go on. zlib's state must not move, so each is allocated. */
struct mark {
	z_stream deflate;
	uint64_t fetched, produced;
};

struct decoder {
	const struct file_set *files;
	struct storage storage;
	uint64_t fetched;  /* stored bytes */
	uint64_t produced; /* plain bytes */
	uint64_t work_bytes;
	bool started, ended, damaged;
	bool between_streams; /* gzip may have several, end to end */

	struct mark **marks; /* NULL unless they are kept; in rising order */
	size_t mark_count;
	uint64_t mark_spacing;

	z_stream deflate;
	bool deflate_ready;
	ZSTD_DCtx *zstd;
	uint8_t utf8_lead;

	ZSTD_inBuffer in; /* a window on `input`, whatever the encoding */
	uint8_t input[];
};

int storage_fetch(const struct file_set *files, const struct storage *storage, uint64_t offset,
		  void *out, size_t size, struct error *err)
{
	if (size == 0)
		return 0;
	if (!storage->memory)
		return files->read(files->context, storage->file, storage->offset + offset, out,
				   size, err);
	memcpy(out, storage->memory + offset, size);
	return 0;
}

static size_t input_size(uint64_t stored_bytes)
{
	return stored_bytes < INPUT_BYTES ? stored_bytes : INPUT_BYTES;
}

struct decoder *decoder_new(const struct file_set *files, const struct storage *storage)
{
	struct decoder *decoder = malloc(sizeof(*decoder) + input_size(storage->stored_bytes));

	if (decoder)
		*decoder = (struct decoder){ .files = files, .storage = *storage };
	return decoder;
}

bool decoder_keep_marks(struct decoder *decoder)
{
	decoder->mark_spacing = MARK_SPACING_BYTES_MIN;
	decoder->marks = calloc(MARKS_MAX, sizeof(struct mark *));
	return decoder->marks;
}

static void mark_free(struct mark *mark)
{
	inflateEnd(&mark->deflate);
	free(mark);
}

/* Marks only save time, so a lack of memory for one is no failure. */
static void mark_if_due(struct decoder *decoder)
{
	size_t count = decoder->mark_count;

	if (!decoder->marks || decoder->ended || decoder->between_streams ||
	    decoder->produced <
		    (count ? decoder->marks[count - 1]->produced : 0) + decoder->mark_spacing)
		return;
	if (count == MARKS_MAX) {
		for (size_t i = 0; i < MARKS_MAX / 2; i++) {
			mark_free(decoder->marks[2 * i]);
			decoder->marks[i] = decoder->marks[2 * i + 1];
		}
		decoder->mark_count /= 2;
		decoder->mark_spacing *= 2;
		return;
	}

	struct mark *mark = malloc(sizeof(*mark));
	if (!mark || inflateCopy(&mark->deflate, &decoder->deflate) != Z_OK) {
		free(mark);
		return;
	}
	mark->fetched = decoder->fetched - (decoder->in.size - decoder->in.pos);
	mark->produced = decoder->produced;
	decoder->marks[decoder->mark_count++] = mark;
}

/* Jumps to the last mark before `position`, unless the decoder is nearer already. */
static int mark_resume(struct decoder *decoder, uint64_t position, struct error *err)
{
	size_t count = decoder->mark_count;

	while (count > 0 && decoder->marks[count - 1]->produced > position)
		count--;
	if (count == 0 || decoder->marks[count - 1]->produced <= decoder->produced)
		return 0;

	struct mark *mark = decoder->marks[count - 1];
	inflateEnd(&decoder->deflate);
	decoder->deflate_ready = inflateCopy(&decoder->deflate, &mark->deflate) == Z_OK;
	decoder->fetched = mark->fetched;
	decoder->produced = mark->produced;
	decoder->in.size = decoder->in.pos = 0;
	decoder->between_streams = false;
	return decoder->deflate_ready ? 0 : error_memory(err);
}

void decoder_free(struct decoder *decoder)
{
	if (!decoder)
		return;
	if (decoder->deflate_ready)
		inflateEnd(&decoder->deflate);
	ZSTD_freeDCtx(decoder->zstd);
	for (size_t i = 0; i < decoder->mark_count; i++)
		mark_free(decoder->marks[i]);
	free((void *)decoder->marks);
	free(decoder);
}

size_t decoder_memory_bytes(const struct decoder *decoder)
{
	return sizeof(*decoder) + input_size(decoder->storage.stored_bytes) +
	       ZSTD_sizeof_DCtx(decoder->zstd);
}

bool decoder_met_damage(const struct decoder *decoder)
{
	return decoder->damaged;
}

bool decoder_met_early_end(const struct decoder *decoder)
{
	return decoder->damaged && decoder->ended;
}

uint64_t decoder_work_bytes(const struct decoder *decoder)
{
	return decoder->work_bytes;
}

static int restart(struct decoder *decoder, struct error *err)
{
	enum storage_encoding encoding = decoder->storage.encoding;

	if (encoding == STORAGE_DEFLATE || encoding == STORAGE_GZIP) {
		/* These ask zlib for no wrapper, and for either of its two. */
		int window = encoding == STORAGE_DEFLATE ? -MAX_WBITS : 32 + MAX_WBITS;
		int status = decoder->deflate_ready ? inflateReset(&decoder->deflate)
						    : inflateInit2(&decoder->deflate, window);
		if (status != Z_OK)
			return error_memory(err);
		decoder->deflate_ready = true;
	} else if (encoding == STORAGE_ZSTD) {
		if (!decoder->zstd)
			decoder->zstd = ZSTD_createDCtx();
		if (!decoder->zstd)
			return error_memory(err);
		ZSTD_DCtx_reset(decoder->zstd, ZSTD_reset_session_only);
	}
	decoder->fetched = decoder->produced = 0;
	decoder->in = (ZSTD_inBuffer){ .src = decoder->input };
	decoder->utf8_lead = 0;
	decoder->ended = decoder->damaged = decoder->between_streams = false;
	decoder->started = true;
	return 0;
}

/* Each step moves what it can from `in` to `out`, and returns NULL or what is wrong. */

static const char *step_deflate(struct decoder *decoder, ZSTD_outBuffer *out)
{
	z_stream *stream = &decoder->deflate;
	size_t room = out->size - out->pos;

	stream->next_in = decoder->input + decoder->in.pos;
	stream->avail_in = (uInt)(decoder->in.size - decoder->in.pos);
	stream->next_out = (uint8_t *)out->dst + out->pos;
	stream->avail_out = room < UINT_MAX ? (uInt)room : UINT_MAX;

	int status = inflate(stream, Z_NO_FLUSH);
	decoder->in.pos = (size_t)(stream->next_in - decoder->input);
	out->pos = (size_t)(stream->next_out - (uint8_t *)out->dst);
	decoder->ended = status == Z_STREAM_END;
	if (status == Z_OK || status == Z_STREAM_END || status == Z_BUF_ERROR)
		return NULL;
	return stream->msg ? stream->msg : "bad deflate stream";
}

/* Zeros may follow a stream, as tape and some servers pad it. */
static const char *step_gzip(struct decoder *decoder, ZSTD_outBuffer *out)
{
	if (decoder->between_streams) {
		while (decoder->in.pos < decoder->in.size && decoder->input[decoder->in.pos] == 0)
			decoder->in.pos++;
		if (decoder->in.pos == decoder->in.size)
			return NULL;
		inflateReset(&decoder->deflate);
	}

	size_t out_before = out->pos;
	const char *cause = step_deflate(decoder, out);
	decoder->between_streams = decoder->ended;
	decoder->ended = !cause && !decoder->between_streams && decoder->in.size == 0 &&
			 out->pos == out_before;
	return decoder->ended ? "the stream ends early" : cause;
}

static const char *step_zstd(struct decoder *decoder, ZSTD_outBuffer *out)
{
	size_t status = ZSTD_decompressStream(decoder->zstd, out, &decoder->in);

	return ZSTD_isError(status) ? ZSTD_getErrorName(status) : NULL;
}

static const char *step_latin1(struct decoder *decoder, ZSTD_outBuffer *out)
{
	uint8_t *plain = out->dst;

	while (decoder->in.pos < decoder->in.size && out->pos < out->size) {
		uint8_t byte = decoder->input[decoder->in.pos++];
		uint8_t lead = decoder->utf8_lead;

		decoder->utf8_lead = 0;
		if (!lead && byte < 0x80)
			plain[out->pos++] = byte;
		else if (!lead && (byte == 0xc2 || byte == 0xc3))
			decoder->utf8_lead = byte;
		else if (lead && (byte & 0xc0) == 0x80)
			plain[out->pos++] = (uint8_t)(lead << 6 | (byte & 0x3f));
		else
			return "text that is not Latin-1";
	}
	return NULL;
}

static const char *step(struct decoder *decoder, ZSTD_outBuffer *out)
{
	if (decoder->storage.encoding == STORAGE_DEFLATE)
		return step_deflate(decoder, out);
	if (decoder->storage.encoding == STORAGE_GZIP)
		return step_gzip(decoder, out);
	if (decoder->storage.encoding == STORAGE_ZSTD)
		return step_zstd(decoder, out);
	return step_latin1(decoder, out);
}

static int refill(struct decoder *decoder, struct error *err)
{
	size_t size = input_size(decoder->storage.stored_bytes - decoder->fetched);
	int rc = storage_fetch(decoder->files, &decoder->storage, decoder->fetched, decoder->input,
			       size, err);
	if (rc < 0)
		return rc;
	decoder->fetched += size;
	decoder->in.size = size;
	decoder->in.pos = 0;
	return 0;
}

static int produce(struct decoder *decoder, ZSTD_outBuffer *out, struct error *err)
{
	while (out->pos < out->size && !decoder->ended) {
		int rc = decoder->in.pos == decoder->in.size ? refill(decoder, err) : 0;
		if (rc < 0)
			return rc;

		size_t in_before = decoder->in.pos, out_before = out->pos;
		const char *cause = step(decoder, out);
		if (cause) {
			decoder->damaged = true;
			return error_set(err, ERROR_DAMAGED,
					 "the bytes at offset %ju do not decode (%s)",
					 (uintmax_t)decoder->storage.offset, cause);
		}
		decoder->produced += out->pos - out_before;
		if (decoder->in.pos == in_before && out->pos == out_before)
			decoder->ended = true;
		decoder->work_bytes += decoder->in.pos - in_before + out->pos - out_before;
		mark_if_due(decoder);
	}
	return 0;
}

static int seek(struct decoder *decoder, uint64_t position, struct error *err)
{
	uint8_t discard[DISCARD_BYTES];
	int rc = !decoder->started || position < decoder->produced ? restart(decoder, err) : 0;

	if (rc == 0)
		rc = mark_resume(decoder, position, err);
	while (rc == 0 && decoder->produced < position && !decoder->ended) {
		uint64_t gap = position - decoder->produced;
		ZSTD_outBuffer out = { discard, gap < sizeof(discard) ? gap : sizeof(discard), 0 };

		rc = produce(decoder, &out, err);
	}
	return rc;
}

int decoder_read(struct decoder *decoder, uint64_t offset, void *out, size_t size, size_t *got,
		 struct error *err)
{
	const struct storage *storage = &decoder->storage;

	if (storage_is_plain(storage)) {
		uint64_t left = offset < storage->stored_bytes ? storage->stored_bytes - offset : 0;

		*got = size < left ? size : left;
		return storage_fetch(decoder->files, storage, offset, out, *got, err);
	}

	ZSTD_outBuffer plain = { out, size, 0 };
	int rc = seek(decoder, storage->skip_bytes + offset, err);
	if (rc == 0)
		rc = produce(decoder, &plain, err);
	if (rc < 0)
		decoder->started = false;
	*got = plain.pos;
	return rc;
}
