/* Stores a file or a folder, cut at its tensors where a reader finds them. */
#pragma once

#include "client/lib/core/client.h"

struct put_hooks {
	struct progress progress;
	void (*warn)(void *context, const char *message); /* may be NULL */
	void *context;
};

/* `result` is the reply to "wait". */
int put_path(ckpt_client *client, const char *run, int64_t step, const char *path,
	     const struct ckpt_save_options *options, const struct put_hooks *hooks,
	     json_t **result, struct error *err);
