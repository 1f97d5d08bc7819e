/* Matches names against patterns, and keeps track of the patterns that were of use. */
#include "client/files/selection.h"

#include "proto/key.h"

#include <stdlib.h>

int selection_open(struct selection *selection, const struct ckpt_get_options *options,
		   struct error *err)
{
	*selection = (struct selection){ .globs = options->only, .count = options->only_count };
	for (size_t i = 0; i < selection->count; i++)
		if (!selection->globs || !selection->globs[i])
			return error_set(err, ERROR_INVALID, "pattern %zu of `only` is NULL", i);
	selection->used = calloc(selection->count + 1, sizeof(*selection->used));
	return selection->used ? 0 : error_memory(err);
}

void selection_close(struct selection *selection)
{
	free(selection->used);
}

bool selection_has(struct selection *selection, const char *name, char separator)
{
	bool has = selection->count == 0;
	for (size_t i = 0; i < selection->count; i++)
		if (key_matches(selection->globs[i], name, separator))
			has = selection->used[i] = true;
	return has;
}

int selection_check(const struct selection *selection, const char *what, const char *source_name,
		    struct error *err)
{
	for (size_t i = 0; i < selection->count; i++)
		if (!selection->used[i])
			return error_set(err, ERROR_NOT_FOUND,
					 "no %s of %s matches \"%s\"; `ckpt show` lists them", what,
					 source_name, selection->globs[i]);
	return 0;
}
