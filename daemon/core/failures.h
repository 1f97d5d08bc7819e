/* Counts the saves that failed since the daemon started, by owner and by cause. Everything here
 * needs the service's lock. */
#pragma once

#include "daemon/core/service.h"

/* `code` is the save's error. */
void failures_add(struct service *service, uid_t uid, int code);

/* Gives {CAUSE: count} with every cause, so that a monitor sees each count leave 0. */
json_t *failures_of(struct service *service, uid_t uid);

struct owner_failures {
	uid_t uid;
	int64_t counts[7]; /* by cause */
};
