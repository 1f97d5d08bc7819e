/* A fuzz target feeds one input to a group of parsers, and aborts if they break a promise. */
#pragma once

#include "proto/buffer.h"
#include "proto/cursor.h"
#include "proto/error.h"
#include "tests/unit/require.h"

struct target {
	const char *name;

	/* Calls seed_add with sound inputs, from the samples or from the project's own writers. */
	void (*seed)(void);

	void (*run)(const uint8_t *bytes, size_t size);
};

extern const struct target archive_target, bson_target, codec_target, commit_target, dcp_target,
	deepspeed_target, equinox_target, frame_target, gguf_target, layout_target, msgpack_target,
	numpy_target, object_target, orbax_target, pack_target, pickle_target, pt2_target,
	reply_target, s3_target, safetensors_target, text_target, torch_target;

void seed_add(const void *bytes, size_t size);

/* Takes the buffer's bytes, and empties it. */
void seed_take(struct buffer *bytes);

#define seed_literal(literal) seed_add(literal, sizeof(literal) - 1)

/* Parts the pieces of one input. No length is written, so a mutation that inserts bytes disturbs
 * one piece only. */
#define PIECE_MARK "\n==> "

/* The bytes up to the next mark, or to the end. */
struct cursor piece_next(struct cursor *in);

/* A checksum is repaired unless it begins with this byte, so that damage is reached too. */
#define CHECKSUM_LEFT_WRONG 0xbd

/* Passes on a result that is a success or a described failure. Running out of memory is neither,
 * since inputs are small. */
int described(int rc, const struct error *err);
