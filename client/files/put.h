/* Stores a file or a folder as a checkpoint. Each tensor that a parser finds in a file is stored
 * as a blob of its own, so that it shares chunks with the same tensor in other checkpoints. */
#pragma once

#include "client/lib/core/client.h"

struct put_hooks {
	struct progress progress;
	void (*warn)(void *context, const char *message); /* may be NULL */
	void *context;
	bool is_history; /* a lower step is no rollback, however new its files are */
};

/* As ckpt_put. `hooks` may be NULL. `result` gets the daemon's reply to the "wait" request. */
int put_path(ckpt_client *client, const char *run, int64_t step, const char *path,
	     const struct ckpt_save_options *options, const struct put_hooks *hooks,
	     json_t **result, struct error *err);
