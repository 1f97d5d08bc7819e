/* Finds the parts of a stored checkpoint, through the daemon or on a remote, and opens them. */
#include "client/lib/core/extra.h"
#include "client/lib/read/parts.h"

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
