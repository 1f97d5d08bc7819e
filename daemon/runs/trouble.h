/* Judges whether a run needs someone's attention. */
#pragma once

#include "daemon/core/service.h"

/* Adds to a RUN what the run's checkpoints and its writer show: how many are `damaged`, what its
 * mirror lacks, and its `trouble`. */
int trouble_describe(struct service *service, const struct run *run, json_t *description,
		     struct error *err);
