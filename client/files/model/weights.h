/* Finds a model's weights among all that a checkpoint holds, and gives them the names that the bare
 * model has for them. docs/export.md has the rules. Reads no tensor. */
#pragma once

#include "client/files/export.h"

struct weights {
	struct export_plan plan; /* its entries are the weights */
	const char *file;	 /* that they are in; a set of shards is named as one file */
	const char *prefix;	 /* the components that all their keys begin with, or "" */
	struct buffer left_out;	 /* const char *: keys beside them that hold floats too */
};

/* Fills zeroed weights from the selected tensors of a source whose saved folder, if it is one, has
 * been unfolded. The names are still the source's keys. */
int weights_find(struct source *source, struct selection *selection, struct weights *weights,
		 struct error *err);

/* Applies the rules OLD=NEW to the names. With `strips`, it then takes away what is left of the
 * prefix, and the components that wrappers have added. */
int weights_rename(struct weights *weights, const char *const *rules, size_t rule_count,
		   bool strips, struct error *err);

/* `left_out` as an array; NULL if memory runs out. */
json_t *weights_left_out(const struct weights *weights);
void weights_free(struct weights *weights);

/* The wrapper, such as torch.compile, that puts this component into keys; NULL if none does. */
const char *wrapper_origin(const char *component, size_t size);
