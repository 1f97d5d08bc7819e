/* A stored checkpoint as a source. Each rank saved one part, and the source numbers their blobs in
 * one sequence, in order of rank. If the parts hold files, this source only reads their blobs, and
 * client/files wraps it in a source that reads the files. */
#pragma once

#include "client/lib/read/parts.h"

struct stored_part {
	struct layout layout; /* its pieces and extents use the source's numbers for blobs */
	uint32_t first_blob;
};

struct stored {
	struct source source; /* first, so that a pointer to it is a pointer to this struct */
	struct arena arena, unfolded; /* the second is for saved_folder_unfold */
	struct parts *parts;
	struct stored_part *by_rank; /* zeroed for a part that the reader does not use */
	struct buffer nan_counts;    /* uint64_t, by blob */
	struct document document;
	const struct blob_facts *facts; /* kept here by source_blob_facts */
};
