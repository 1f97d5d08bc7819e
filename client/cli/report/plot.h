/* Draws one quantity of a run against its steps, as SVG. page.c has the styles. */
#pragma once

#include "proto/buffer.h"

#include <jansson.h>

/* What is the same in all of a run's plots. */
struct history {
	const json_t *checkpoints; /* the complete ones, in the run's order */
	const json_t *cuts;	   /* of the newest checkpoint's lineage */
};

/* Whether a CHECKPOINT holds NaN or infinity that it should not. */
bool checkpoint_has_diverged(const json_t *checkpoint);

/* The step that the run went back to, or -1 if it began again. */
long long cut_step(const json_t *cut);

/* Plots that metric, or with NULL the checkpoints' sizes. */
void plot_draw(struct buffer *out, struct history history, const char *metric);
