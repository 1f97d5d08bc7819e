/* Frames: a fixed header, a JSON object, then a binary body. docs/protocol.md has the messages. */
#pragma once

#include "proto/error.h"

#include <jansson.h>
#include <stddef.h>
#include <stdint.h>

#define PROTOCOL_VERSION 1
#define PROTOCOL_FEATURES 0 /* the required-feature bits that this build knows */

#define FRAME_HEADER_BYTES 12

struct frame_header {
	uint32_t json_bytes;
	uint32_t body_bytes;
};

void frame_header_encode(struct frame_header header, uint8_t out[FRAME_HEADER_BYTES]);

/* -EPROTO for a wrong magic or a size past its limit. */
int frame_header_decode(const uint8_t in[FRAME_HEADER_BYTES], size_t json_bytes_max,
			struct frame_header *header, struct error *err);

/* {"error": {"code": N, "message": TEXT}} */
json_t *frame_error_encode(const struct error *err);

/* 0 unless the reply is an error; then its code. */
int frame_error_decode(const json_t *reply, struct error *err);

/* A JSON string of any bytes: what is not UTF-8 becomes U+FFFD. */
json_t *json_text(const char *text);

/* JSON has no NaN or infinity, so such a metric is the string "nan", "inf" or "-inf". The decoder
 * gives NaN for anything that is no metric. */
json_t *json_metric(double value);
double json_metric_value(const json_t *metric);
