/* Matches names against patterns, and keeps track of the patterns that were of use. */
#include "client/files/selection.h"

#include "proto/key_pattern.h"

#include <stdlib.h>

int selection_open(struct selection *selection, const struct ckpt_get_options *options,
		   struct error *err)
{
	*selection = (struct selection){ .globs = options->only, .count = options->only_count };
	for (size_t i = 0; i < selection->count; i++) {
		if (!selection->globs || !selection->globs[i])
			return error_set(err, ERROR_INVALID, "pattern %zu of `only` is NULL", i);
		if (key_pattern_check(selection->globs[i], err) < 0)
			return error_code(err);
	}
	selection->seen = calloc(selection->count + 1, sizeof(*selection->seen));
	return selection->seen ? 0 : error_memory(err);
}

void selection_close(struct selection *selection)
{
	free(selection->seen);
}

bool selection_has(struct selection *selection, const char *name, char separator)
{
	bool has = selection->count == 0;
	for (size_t i = 0; i < selection->count; i++) {
		unsigned match = key_matches(selection->globs[i], name, separator);
		selection->seen[i] |= match;
		has |= match != 0;
	}
	return has;
}

int selection_check(const struct selection *selection, const char *what, const char *source_name,
		    struct error *err)
{
	for (size_t i = 0; i < selection->count; i++) {
		if (key_pattern_check_seen(selection->globs[i], selection->seen[i], err) < 0)
			return error_code(err);
		if (!selection->seen[i])
			return error_set(err, ERROR_NOT_FOUND,
					 "no %s of %s matches \"%s\"; `ckpt show` lists them", what,
					 source_name, selection->globs[i]);
	}
	return 0;
}
