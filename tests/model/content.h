/* What a checkpoint holds, as a function of one small number. Near versions differ a little, so
 * that compaction makes deltas and roundings; and all runs draw on the same few, so that chunks
 * that are shared, dead or deltas are saved again all the time. */
#pragma once

#include "client/include/ckpt.h"

#define CONTENT_VERSIONS 96
#define CONTENT_ELEMENTS 8192

struct content {
	float master[CONTENT_ELEMENTS]; /* under "optimizer", which may be thinned */
	uint16_t weight[CONTENT_ELEMENTS];
	uint32_t frozen[CONTENT_ELEMENTS];
	uint32_t *large; /* more than the smallest window, or NULL */
};

bool content_has_nan(int64_t version);

struct content *content_new(int64_t version);
void content_free(struct content *content);

/* The state points into `content`. */
ckpt_state *content_state(struct content *content, int64_t ticket);

/* Reads all of a checkpoint, and says whether it is what that ticket saved as that version. */
int content_check(ckpt_checkpoint *checkpoint, int64_t ticket, int64_t version, bool *exact);
