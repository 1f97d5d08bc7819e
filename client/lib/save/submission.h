/* The protocol's side of one save: the requests that stage a part, and those that see it through a
 * restart of the daemon. */
#pragma once

#include "client/lib/save/channel.h"
#include "client/lib/save/save.h"

struct submission {
	json_t *description; /* gains the id and the step, which a resend must repeat */
	struct buffer layout;
	uint64_t stream_bytes;

	uint64_t limit_bytes; /* of the window */
	bool whole;	      /* -EAGAIN rather than a ring */
	bool guest;

	bool retained;	/* the window holds the whole stream, so it can be sent again */
	json_t *result; /* the reply to "wait" */
};

int submission_open(struct submission *submission, const json_t *description,
		    const struct layout *layout, struct error *err);
void submission_close(struct submission *submission);

/* Returns once the daemon has acknowledged the part; for a one-shot input, once it is durable. */
int submission_stage(struct submission *submission, struct channel *channel,
		     const struct save_input *input, struct deadline deadline, struct error *err);

/* Returns once a staged part is durable or lost, however long that takes. */
int submission_await(struct submission *submission, struct channel *channel, struct error *err);
