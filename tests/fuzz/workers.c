/* Stands in for client/remote/workers.c, with no threads, so that an input always takes one path.
 */
#include "client/remote/workers.h"

int workers_run(uint32_t threads, size_t count, workers_work *work, void *context,
		struct deadline deadline, struct error *err)
{
	int rc = 0;

	(void)threads, (void)deadline;
	for (size_t index = 0; rc == 0 && index < count; index++)
		rc = work(context, 0, index, err);
	return rc;
}
