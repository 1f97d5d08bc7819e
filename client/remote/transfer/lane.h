/* One thread's own connection and window, for moving encoded chunks. It connects when first used,
 * and again if the daemon restarts. Set `client` and `deadline`, and zero the rest. */
#pragma once

#include "client/lib/core/window.h"
#include "client/lib/read/pin.h"
#include "client/remote/remote.h"
#include "proto/chunk_entry.h"

#define LANE_BYTES WINDOW_BYTES_MIN

struct lane {
	ckpt_client *client;
	struct deadline deadline;
	json_t *checkpoint; /* if set, the connection pins it; the lane holds a reference */

	struct connection *connection;
	struct window window;
	bool attached;
	struct buffer request_body, reply_body;
};

void lane_close(struct lane *lane);

/* Waits for the run's staged saves, and sets `checkpoint`, of which the store may lack parts. */
int lane_pin(struct lane *lane, const struct source_ref *ref, struct error *err);

/* A request without a body. Takes `request`, and appends the reply's body. */
int lane_call(struct lane *lane, json_t *request, json_t **reply, struct buffer *body,
	      struct error *err);

struct chunk_run {
	uint64_t first;
	const struct chunk_entry *entries;
	size_t count;
	size_t plain_bytes, record_bytes;
};

/* The records, LANE_BYTES at most, of the pinned checkpoint. Valid until the lane's next call. */
int lane_records(struct lane *lane, uint32_t rank, const struct chunk_run *run,
		 const uint8_t **records, struct error *err);

/* LANE_BYTES of memory, at whose start lane_decode expects the records. */
int lane_room(struct lane *lane, uint8_t **room, struct error *err);

/* `sound_count` is how many records pass before one fails; `plain` is set if all do. */
int lane_decode(struct lane *lane, const struct chunk_run *run, size_t *sound_count,
		const uint8_t **plain, struct error *err);
