/* Reads checkpoints back, checks every chunk's SHA-256, and names what is damaged. It marks what
 * it finds, and clears the marks of what turns out sound. */
#pragma once

#include "daemon/core/service.h"

struct verify_request {
	const struct buffer *runs; /* u64 numbers */
	int64_t id;		   /* 0: every checkpoint */
	bool background;
};

/* Gives the reply to "verify". */
int verify_runs(struct service *service, const struct caller *caller, struct verify_request request,
		json_t **reply, struct error *err);
