/* Where libckpt's calls turn to the mirror, if their client has one. client/lib/core/extra.h has
 * the contract of each. */
#pragma once

#include "client/lib/core/extra.h"

int mirror_before_save(ckpt_client *client, const char *run, json_t *description, bool is_guest,
		       struct error *err);
void mirror_after_save(ckpt_client *client, const char *run, int64_t id, bool is_guest);
int mirror_open(ckpt_client *client, struct source_ref *ref, const char *keep_best,
		struct deadline deadline, struct source **source, json_t **spoilt,
		struct error *err);
int mirror_list(ckpt_client *client, const char *run, struct deadline deadline, json_t **items,
		struct error *err);
int mirror_change(ckpt_client *client, json_t *request, struct deadline deadline,
		  struct error *err);
int mirror_wait(ckpt_client *client, const struct ckpt_mirror_options *options, int64_t timeout_ms);
int mirror_notice(ckpt_client *client);
void mirror_free(struct mirror_session *first);

/* The checkpoint that a change of `which` is for, as merge.h describes it. */
int mirror_find(ckpt_client *client, struct mirror_session *session, const char *which,
		struct deadline deadline, json_t **found, struct error *err);

/* For `ckpt`: returns once the run's recorded mirror is up to date, whatever the client's is. */
int mirror_update(ckpt_client *client, const char *run, bool only_changes, struct error *err);
