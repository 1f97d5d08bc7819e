/* The names that users choose, and references to checkpoints. */
#pragma once

#include "proto/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

/* How a reference such as "latest", "500" or "id:7" chooses a checkpoint of a run. */
enum which_kind {
	WHICH_LATEST,
	WHICH_HEALTHY,
	WHICH_BEST,
	WHICH_STEP, /* the step is in which.number */
	WHICH_ID,   /* the id is in which.number */
	WHICH_TAG,  /* the reference's whole text is the tag */
};

struct which {
	enum which_kind kind;
	int64_t number;
};

/* The WHICH of RUN@WHICH. */
int which_parse(const char *text, struct which *which, struct error *err);

/* "id:N" */
struct id_name {
	char text[24];
};

static inline struct id_name id_name(long long id)
{
	struct id_name name;
	snprintf(name.text, sizeof(name.text), "id:%lld", id);
	return name;
}

int run_name_check(const char *name, struct error *err);
int tag_check(const char *tag, struct error *err);

/* A metric's name or a metadata key; `what` says which in the message. */
int label_check(const char *label, const char *what, struct error *err);

/* The length of the UTF-8 sequence at the start of `text`, or 0 if it is not one. */
size_t utf8_sequence(const char *text, size_t size, uint32_t *code_point);

/* C0, DEL and C1. */
bool code_point_is_control(uint32_t code_point);
