/* Checks the arguments of a call on a source, and passes it on to that kind of source. */
#include "client/tensor/source.h"

#include <inttypes.h>
#include <stdlib.h>

void source_close(struct source *source)
{
	if (source)
		source->ops->close(source);
}

int source_root(struct source *source, struct node **root, struct error *err)
{
	return source->ops->root(source, root, err);
}

uint64_t source_nan_count(const struct source *source, uint32_t blob)
{
	return source->ops->nan_count(source, blob);
}

static int blob_read_compare(const void *left, const void *right)
{
	const struct blob_read *a = left, *b = right;
	if (a->blob != b->blob)
		return a->blob < b->blob ? -1 : 1;
	return (a->offset > b->offset) - (a->offset < b->offset);
}

int source_read_blobs(struct source *source, struct blob_read *reads, size_t count,
		      struct error *err)
{
	if (count == 0)
		return 0;
	for (const struct blob_read *read = reads; read < reads + count; read++)
		if (read->blob >= source->blob_count ||
		    !range_fits(read->offset, read->size_bytes,
				source->blobs[read->blob].size_bytes))
			return error_set(err, ERROR_INVALID, "%s: a read leaves blob %" PRIu32,
					 source->name, read->blob);

	qsort(reads, count, sizeof(*reads), blob_read_compare);
	return source->ops->read_blobs(source, reads, count, err);
}
