/* Answers questions about the store, in the JSON that docs/protocol.md gives. */
#pragma once

#include "daemon/core/service.h"

/* NULL if memory runs out. */
json_t *describe_checkpoint(const struct run *run, const struct commit *commit);

/* One page of each listing: {items, next}. */
int describe_checkpoints(struct service *service, const struct run *run, int64_t after, bool sizes,
			 json_t **page, struct error *err);
int describe_runs(struct service *service, uid_t scope, uint64_t after, json_t **page,
		  struct error *err);

/* An OWNER for each user who has runs, data or failed saves; those who store most first. */
int describe_owners(struct service *service, uid_t scope, json_t **owners, struct error *err);

int describe_status(struct service *service, const struct caller *caller, uid_t scope,
		    json_t **status, struct error *err);

/* Runs a user's SQL over a snapshot of those listings. */
int describe_by_sql(struct service *service, const struct caller *caller, const char *sql,
		    json_t **result, struct error *err);
