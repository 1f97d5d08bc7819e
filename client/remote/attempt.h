/* One checkpoint, by id and UUID, on its way to a remote: which of its parts have arrived, and the
 * commit that ends it.
 *
 * A sweeper posts a notice that names the parts it means to delete, and then looks for a
 * commit that names them. A committer writes the commit, and then looks for notices. One of the two
 * sees the other, so a commit that is reported done keeps its parts, and neither needs a lock. */
#pragma once

#include "client/remote/objects.h"

struct arrival {
	struct part_name name; /* of the best upload; without one, its serial is 0 */
	uint64_t size_bytes;
	bool is_committed;
	uint64_t last_serial; /* of any upload, usable or not */
};

struct attempt {
	const struct remote_run *run;
	int64_t id;
	uint32_t ranks;
	json_t *commit; /* that the remote has, or NULL */
	bool commit_damaged;
	bool doubts_source;	  /* a source of a sound part is gone, or a notice names it */
	struct arrival *arrivals; /* by rank */
};

/* Looks at the remote. ERROR_CONFLICT if it has committed the id with another UUID. Call
 * attempt_close whatever this gives. */
int attempt_open(struct attempt *attempt, const struct remote_run *run, const json_t *checkpoint,
		 struct error *err);
void attempt_close(struct attempt *attempt);

/* A name for a new upload of a part, which outranks those before it. */
int attempt_name_part(const struct attempt *attempt, uint32_t rank, struct part_name *name,
		      struct error *err);

/* Makes durable the parts that have arrived, since whoever sent them may not have lived to. */
int attempt_settle(const struct attempt *attempt, struct error *err);

/* ERROR_PART_MISSING if a part has not arrived; -ESTALE if a prune or another push got in the way,
 * and the attempt must be opened again. `policy` may be NULL. */
int attempt_commit(struct attempt *attempt, const json_t *checkpoint, json_t *policy,
		   struct error *err);
