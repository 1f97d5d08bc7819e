/* Frame headers, and the JSON conventions that both sides follow. */
#include "proto/frame.h"

#include "proto/buffer.h"
#include "proto/limits.h"
#include "proto/name.h"

#include <math.h>
#include <string.h>

static const uint8_t magic[4] = { 'C', 'K', 'P', 'T' };

void frame_header_encode(struct frame_header header, uint8_t out[FRAME_HEADER_BYTES])
{
	memcpy(out, magic, 4);
	memcpy(out + 4, &header.json_bytes, 4);
	memcpy(out + 8, &header.body_bytes, 4);
}

int frame_header_decode(const uint8_t in[FRAME_HEADER_BYTES], size_t json_bytes_max,
			struct frame_header *header, struct error *err)
{
	struct frame_header read;
	memcpy(&read.json_bytes, in + 4, 4);
	memcpy(&read.body_bytes, in + 8, 4);
	if (memcmp(in, magic, 4) != 0)
		return error_set(err, -EPROTO, "the peer does not speak ckptd's protocol");
	if (read.json_bytes > json_bytes_max)
		return error_set(err, -EPROTO, "a frame has %u bytes of JSON; the limit is %zu",
				 read.json_bytes, json_bytes_max);
	if (read.body_bytes > FRAME_BODY_BYTES_MAX)
		return error_set(err, -EPROTO, "a frame has a body of %u bytes; the limit is %zu",
				 read.body_bytes, (size_t)FRAME_BODY_BYTES_MAX);
	*header = read;
	return 0;
}

json_t *frame_error_encode(const struct error *err)
{
	return json_pack("{s:{s:i,s:o}}", "error", "code", -err->code, "message",
			 json_text(err->message));
}

int frame_error_decode(const json_t *reply, struct error *err)
{
	const json_t *error = json_object_get(reply, "error");
	if (!error)
		return 0;
	json_int_t code = json_integer_value(json_object_get(error, "code"));
	const char *message = json_string_value(json_object_get(error, "message"));
	return error_set(err, code > 0 && code < 4096 ? (int)-code : -EPROTO, "%s",
			 message ? message : "the daemon gave no reason");
}

json_t *json_text(const char *text)
{
	json_t *string = json_string(text);
	if (string || !text)
		return string;

	struct buffer mended = { 0 };
	for (size_t left = strlen(text); left > 0;) {
		uint32_t code_point;
		size_t size = utf8_sequence(text, left, &code_point);
		buffer_put(&mended, size ? text : "\xef\xbf\xbd", size ? size : 3);
		text += size ? size : 1;
		left -= size ? size : 1;
	}
	string = json_string(buffer_text(&mended));
	buffer_free(&mended);
	return string;
}

json_t *json_metric(double value)
{
	if (isfinite(value))
		return json_real(value);
	if (isnan(value))
		return json_string("nan");
	return json_string(value > 0 ? "inf" : "-inf");
}

double json_metric_value(const json_t *metric)
{
	if (json_is_number(metric))
		return json_number_value(metric);
	const char *text = json_string_value(metric);
	if (text && strcmp(text + (text[0] == '-'), "inf") == 0)
		return text[0] == '-' ? -INFINITY : INFINITY;
	return NAN;
}
