/* Finds, for each leaf of one source, the leaf of another that is the same thing. */
#pragma once

#include "client/files/model/weights.h"
#include "client/inspect/catalog.h"

enum side_index {
	BEFORE,
	AFTER,
};

struct pairing {
	struct catalog *catalogs[2];
	const struct leaf **partners[2]; /* for each leaf, or NULL; in the first catalog's arena */
	bool *renamed;			 /* for each leaf before */
};

/* Pairs leaves that have the same key, even if their files are named or sharded differently. */
int pairing_by_key(struct catalog *before, struct catalog *after, struct pairing *pairing,
		   struct error *err);

/* Pairs the remaining leaves as renames: wrappers added or taken away, subtrees that moved, and
 * tensors with equal elements. Reads only the tensors that might be such a pair. */
int pairing_by_rename(struct pairing *pairing, struct error *err);

const struct leaf *pairing_partner(const struct pairing *pairing, enum side_index side,
				   const struct leaf *leaf);

/* Gives the length of each key's prefix, before the whole components that both keys end in. */
void rename_prefixes(const char *from, const char *to, size_t *from_size, size_t *to_size);
