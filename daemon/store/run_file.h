/* A run's file: its name, owner and policy, and the highest id that it has given out. */
#pragma once

#include "daemon/store/store.h"
#include "proto/limits.h"

#include <jansson.h>

struct run {
	uint64_t number;
	uid_t uid;
	char name[RUN_NAME_BYTES_MAX + 1];
	int64_t last_id;
	json_t *policy; /* NULL if none is set */
};

/* Accepts a zeroed run, and leaves one. */
void run_free(struct run *run);

int run_file_write(struct store *store, const struct run *run, struct error *err);
int run_file_read(struct store *store, uint64_t number, struct run *run, struct error *err);
