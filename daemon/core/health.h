/* Carries damage marks, and their healing, from chunks to the checkpoints that use them. */
#pragma once

#include "daemon/core/service.h"

enum health_scope {
	HEALTH_ALL,	/* after damage was found */
	HEALTH_DAMAGED, /* after a save, which can only have healed */
};

/* Recomputes which checkpoints of one owner, or of UID_ANY, are damaged. Reads only manifests. */
int health_review(struct service *service, uid_t uid, enum health_scope scope, struct error *err);

/* Does the same for one manifest. */
int health_review_manifest(struct service *service, uid_t uid, uint64_t number, struct error *err);
