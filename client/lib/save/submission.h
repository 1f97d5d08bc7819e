/* A submission is the requests that make up the save of one part. The part is first staged: copied
 * into the channel's window and acknowledged by the daemon. If the daemon then dies before the part
 * is durable, the part is sent again from that window. */
#pragma once

#include "client/lib/core/channel.h"
#include "client/lib/save/save.h"

struct submission {
	json_t *description; /* gains the id and the step, which a resend must repeat */
	struct buffer layout;
	uint64_t stream_bytes;

	uint64_t limit_bytes; /* the largest window to ask for */
	bool whole; /* fail with -EAGAIN rather than use a window that is smaller than the stream */
	bool guest; /* first try to save without claiming the run as its writer */

	bool retained; /* the window holds the whole stream, so the stream can be sent again */
	bool resending;
	struct late_copy late; /* what is yet to be copied, before the daemon is given the stream */
	struct window original; /* holds the stream, if a resend was granted another window size */
	json_t *result;		/* the reply to "wait" */
};

int submission_open(struct submission *submission, const json_t *description,
		    const struct layout *layout, struct error *err);
void submission_close(struct submission *submission);

/* The window to ask for, with enough slack that a state that grows a little keeps its window. */
uint64_t submission_window_bytes(uint64_t stream_bytes, uint64_t limit_bytes);

/* Connects, and makes the window that such a stream would need, ahead of the first save. */
int submission_warm(struct channel *channel, uint64_t stream_bytes, uint64_t limit_bytes,
		    struct deadline deadline, struct error *err);

/* Tells the daemon that nobody will resume from the channel's window. */
void submission_finish(struct channel *channel);

/* Returns once the daemon has acknowledged the part, or only a late copy is left. For a one-shot
 * input it returns once the part is durable. */
int submission_stage(struct submission *submission, struct channel *channel,
		     const struct save_input *input, struct deadline deadline, struct error *err);

/* Returns once a staged part is durable or lost, however long that takes. */
int submission_await(struct submission *submission, struct channel *channel, struct error *err);
