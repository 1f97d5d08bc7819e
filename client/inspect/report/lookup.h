/* Finds the node that a key names, in whichever of a parsed source's files has it. */
#pragma once

#include "client/inspect/catalog.h"

struct lookup {
	struct source *source;
	const char *key, *wanted_file;	 /* a NULL file means any */
	const char *file;		 /* the result, as catalog_file_name gives it */
	const struct document *document; /* the result */
	struct node *node;		 /* the result */
};

/* A missing key is ERROR_NOT_FOUND, with a guess. A key in several files is ERROR_INVALID. */
int lookup_find(struct lookup *lookup, struct error *err);
