/* The daemon's status in Prometheus's text format. docs/queries.md lists the metrics. */
#pragma once

#include "proto/error.h"

#include <jansson.h>

/* `status` and `runs` are the daemon's replies, with `saved_bytes` added to the first. */
int prometheus_print(const json_t *status, const json_t *runs, struct error *err);
