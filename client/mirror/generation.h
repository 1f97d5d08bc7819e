/* Before a job's first save, decides the generation under which its store writes, and records that
 * in the store. A job takes the next generation on the mirror by making a mark that does not exist
 * yet.
 *
 * Training does not wait for a mirror that is down. The job then assumes the next generation after
 * all that it knows of, and the agent takes it later. merge.c says when such a job has lost. */
#pragma once

#include "client/lib/core/client.h"
#include "client/remote/objects.h"

struct candidate {
	const char *writer; /* the same for all ranks of a job */
	int64_t ranks;
	bool holds_run;	    /* it has saved to this store already */
	int64_t generation; /* the highest that it has heard of */
	int64_t position;   /* of the newest checkpoint that it has heard of */
};

/* `store` and `remote` are views, and the latter is NULL if the mirror has not answered. Gives the
 * `generation` of the store's record, or NULL if memory runs out. */
json_t *generation_choose(const struct remote_run *run, const json_t *store, const json_t *remote,
			  struct candidate candidate);
