/* What live connections hold: a writer's claim on a run, a reader's pin on a checkpoint. They are
 * in memory only, so none outlives its process. Everything here needs the service's lock. */
#pragma once

#include "daemon/core/service.h"

/* The save with which a writer claimed a run. */
struct first_save {
	int64_t id;
	double time_s;
};

struct claim {
	LIST_ENTRY(claim) link;
	const struct caller *caller;
	char *run;
	char *writer;
	struct first_save first;
};

/* ERROR_BUSY, naming the holder, if a writer other than `writer` has claimed the run. With a NULL
 * `writer`, any claim is in the way. */
int claim_check(struct service *service, uid_t uid, const char *run, const char *writer,
		struct error *err);
int claim_take(struct service *service, const struct caller *caller, const char *run,
	       const char *writer, struct first_save first, struct error *err);
void claims_release(struct service *service, const struct caller *caller);
bool claims_include_owner(struct service *service, uid_t uid);

/* Its id is 0 if the run has no writer. */
struct first_save claim_first_save(struct service *service, uid_t uid, const char *run);

struct pin {
	LIST_ENTRY(pin) link;
	const struct caller *caller; /* NULL when nothing is pinned */
	uint64_t run;
	int64_t id;
};

void pin_take(struct service *service, struct pin *pin, const struct caller *caller, uint64_t run,
	      int64_t id);
void pin_release(struct pin *pin);

/* NULL if no one is reading the checkpoint. It is a mirror's agent only if no one else is. */
const struct caller *pin_holder(struct service *service, uint64_t run, int64_t id);
