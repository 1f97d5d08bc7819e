/* Reading a checkpoint. A reader pins it, and asks for ranges of a part's stream, which workers
 * decode and check into the connection's window ahead of the client. */
#pragma once

#include "daemon/core/holds.h"
#include "daemon/core/window.h"

struct reader {
	struct service *service;
	struct pin pin;
	struct run run;
	struct commit commit;
	struct manifest *manifest; /* of the part that was last asked for */
	struct restore *restore;
};

/* Finds and pins the checkpoint that `which` names, and gives its description. */
int reader_open(struct service *service, const struct caller *caller, const struct run *run,
		const char *which, bool unthinned, struct reader **reader, json_t **description,
		struct error *err);
void reader_close(struct reader *reader);

/* Ends any transfer, and gives the manifest of one part. */
int reader_part(struct reader *reader, uint32_t rank, struct manifest **manifest,
		struct error *err);

/* Names the checkpoint in the message, and notes any damage. */
int reader_blame(struct reader *reader, struct error *err);

/* Likewise, and names the tensor or file at that byte of the part last asked for. */
int reader_blame_at(struct reader *reader, uint64_t stream_offset, struct error *err);

/* `ranges` holds pairs of u64 offset and size, and is taken. */
int restore_begin(struct reader *reader, const struct caller *caller, uint32_t rank,
		  struct buffer *ranges, uint64_t most_window_bytes, struct window **window,
		  struct error *err);

/* Takes back the window up to byte `consumed` of the transfer, and waits until more is `filled`
 * than was last reported. If the window is not shared, appends the new bytes to `body`. */
int restore_more(struct reader *reader, uint64_t consumed, uint64_t *filled, struct buffer *body,
		 struct error *err);
void restore_end(struct restore *restore);
