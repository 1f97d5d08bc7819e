/* Threads for work that waits: a request, a commit, a GC. Each errand has a thread to itself, so
 * none queues behind another. Threads are kept a while for the next one. */
#pragma once

#include "proto/error.h"

#include <sys/queue.h>

struct errand {
	void (*run)(void *context); /* may free the errand */
	void *context;
	TAILQ_ENTRY(errand) link;
};

struct errands;

int errands_new(struct errands **errands, struct error *err);

/* Waits for every errand, and for those that they start. */
void errands_free(struct errands *errands);

/* Never waits. If no thread can be made, the errand takes the next one that comes free. */
void errands_start(struct errands *errands, struct errand *errand);
