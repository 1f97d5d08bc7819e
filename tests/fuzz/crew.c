/* Stands in for client/remote/crew.c, with no threads, so that an input always takes one path. */
#include "client/remote/crew.h"

int crew_run(uint32_t lanes, size_t count, crew_work *work, void *context, struct deadline deadline,
	     struct error *err)
{
	int rc = 0;

	(void)lanes, (void)deadline;
	for (size_t index = 0; rc == 0 && index < count; index++)
		rc = work(context, 0, index, err);
	return rc;
}
