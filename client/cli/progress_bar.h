/* A progress bar with rate and time left, on stderr and only if that is a terminal. */
#pragma once

#include "client/lib/core/api.h"

struct progress_bar {
	const char *label;
	int64_t started_ms, drawn_ms;
	bool shown;
};

/* The hook to hand to the library. `label` is ckpt's own text. */
struct progress progress_bar_start(struct progress_bar *bar, const char *label);

/* Erases the bar; call it before printing. A later report draws it again. */
void progress_bar_clear(struct progress_bar *bar);
