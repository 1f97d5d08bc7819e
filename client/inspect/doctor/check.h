/* The checks behind doctor_examine. Each adds findings, and fails only if it could not look. */
#pragma once

#include "client/inspect/outline.h"

struct checkup {
	ckpt_client *client;
	struct catalog *catalog;
	struct row *root;
	json_t *findings; /* NULL once memory has run out */
};

struct finding {
	const char *kind;
	const char *key;
	const char *file;   /* or NULL */
	const char *advice; /* what to do; NULL if the cause says so */
};

/* Adds a finding, whose cause is formatted as by printf. */
void checkup_add(struct checkup *checkup, struct finding finding, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/* Whether a key or a file's name is that of an optimizer's state. */
bool names_optimizer(const char *name);

/* check_tree.c: from metadata alone. */
int check_files(struct checkup *checkup, struct error *err);
int check_coverage(struct checkup *checkup, struct error *err);
int check_callables(struct checkup *checkup, struct error *err);
int check_views(struct checkup *checkup, struct error *err);
int check_wrappers(struct checkup *checkup, struct error *err);
int check_devices(struct checkup *checkup, struct error *err);

/* check_weights.c */
int check_weights(struct checkup *checkup, struct error *err);
int check_tails(struct checkup *checkup, struct error *err);

/* check_optimizer.c */
int check_optimizer(struct checkup *checkup, struct error *err);

/* check_elements.c: these read tensors, unless the store already knows the answer. */
int check_crcs(struct checkup *checkup, struct error *err);
int check_nan(struct checkup *checkup, struct error *err);
int check_duplicates(struct checkup *checkup, struct error *err);

/* check_progress.c: against the previous checkpoint. */
int check_progress(struct checkup *checkup, struct error *err);
