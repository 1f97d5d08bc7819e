/* Saving, as the rest of the library sees it. A caller gives a layout and a function that produces
 * the bytes. They are copied to the daemon, and a thread watches the save until it is durable. */
#pragma once

#include "client/lib/core/client.h"
#include "client/tensor/late_copy.h"
#include "proto/layout.h"

struct save_input {
	const struct layout *layout; /* whose blobs already have their offsets */

	/* Writes `size` bytes of the stream, from `offset` on. Called in rising order, but starts
	 * again from 0 if the daemon restarts. */
	int (*fill)(void *context, uint64_t offset, uint8_t *out, uint64_t size, struct error *err);

	/* May be NULL. Is called instead of `fill` if the window takes the whole stream at once,
	 * and leaves to `late` what may be copied after the save has started. */
	int (*fill_early)(void *context, struct late_copy *late, struct error *err);

	/* Called after the last fill; a failure abandons the save. May be NULL. */
	int (*confirm)(void *context, struct error *err);
	void *context;

	/* If `fill` copies from CUDA memory, any pointer into it: the window is then pinned. */
	const void *device_pointer;

	/* For a caller who waits anyway, such as `ckpt put`. The save uses a small ring, returns
	 * only once it is durable, and claims the run only meanwhile, together with other such
	 * saves. */
	bool one_shot;
	struct progress progress;
	ckpt_lineage *lineage; /* that has described the save, and learns how it began; or NULL */
};

/* The "checkpoint" object of a save request, with a fresh UUID, and this host's name. */
int save_describe(const char *run, int64_t step, const struct ckpt_save_options *options,
		  json_t **description, struct error *err);

/* NULL if there are no rules. */
int policy_of_pairs(const struct ckpt_pair *rules, size_t count, json_t **policy,
		    struct error *err);

/* Returns once the part is staged. Does not take `description`. */
int save_start(ckpt_client *client, const json_t *description, const struct save_input *input,
	       struct deadline deadline, ckpt_save **save, struct error *err);

/* Makes the window that `input` would need. */
int save_warm(ckpt_client *client, const struct save_input *input, struct deadline deadline,
	      struct error *err);

/* Waits for this client's saves of `run`, or of any run if that is NULL, and reports none of their
 * failures. A reader needs this because a daemon that has just restarted knows of none. */
int save_settle(ckpt_client *client, const char *run, struct deadline deadline, struct error *err);

/* The highest id among this client's saves of `run` that are not yet durable, or 0. */
int64_t save_highest_open_id(ckpt_client *client, const char *run);

/* The reply to "wait", once the save is durable; else NULL. */
const json_t *save_result(const ckpt_save *save);
