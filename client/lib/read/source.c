/* Opens a stored checkpoint as a source, and passes calls on to each kind of source. */
#include "client/lib/core/extra.h"
#include "client/lib/read/parts.h"

#include <inttypes.h>
#include <stdlib.h>

int source_open_stored(ckpt_client *client, const struct source_ref *ref, struct deadline deadline,
		       struct source **source, struct error *err)
{
	const struct extra *extra;
	struct parts *parts;
	int rc;
	if (!ref->remote && !ref->remote_only)
		rc = parts_open_daemon(client, ref, deadline, &parts, err);
	else if ((rc = extra_load(&extra, err)) == 0)
		rc = extra->parts_open_remote(client, ref, deadline, &parts, err);
	if (rc == 0)
		rc = source_open_parts(parts, source, err);
	if (rc == 0)
		(*source)->copy_threads = client_options(client)->copy_threads;
	return rc;
}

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
