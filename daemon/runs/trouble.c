#include "daemon/runs/trouble.h"

#include "daemon/core/holds.h"
#include "proto/deadline.h"
#include "proto/field.h"

#include <sys/param.h>

#define STALL_INTERVALS 3
#define STALL_S_MIN 600
#define FIRST_STALL_S 7200 /* while the writer's interval is unknown */
#define MIRROR_LAG_S_MAX 3600

/* A job that has ended cannot be told from one that has crashed, so only a run that a writer still
 * holds can be stalled. */
static bool is_stalled(struct service *service, const struct run *run, const json_t *description)
{
	service_lock(service);
	struct first_save first = claim_first_save(service, run->uid, run->name);
	service_unlock(service);
	double last_s = MAX(first.time_s, field_number(description, "time"));
	int64_t intervals = field_integer(description, "newest_id") - first.id;
	double patience_s = intervals > 0
				    ? STALL_INTERVALS * (last_s - first.time_s) / (double)intervals
				    : FIRST_STALL_S;
	return first.id > 0 && clock_wall_s() - last_s > MAX(patience_s, STALL_S_MIN);
}

int trouble_describe(struct service *service, const struct run *run, json_t *description,
		     struct error *err)
{
	struct buffer list = { 0 };
	struct run_health health = { 0 };
	int64_t newest_id = field_integer(description, "newest_id");
	int rc = index_run_health(service->index, run->number, newest_id, &health, err);
	if (rc == 0 && run->mirror)
		rc = index_retention_items(service->index, run, false, &list, err);

	/* These are on the run's line, and ought to be on its mirror but are not. */
	json_int_t lacking = 0;
	double since_s = 0;
	for (size_t i = 0; i < BUFFER_COUNT(&list, struct retention_item); i++) {
		const struct retention_item *each = &BUFFER_ITEMS(&list, struct retention_item)[i];
		if (each->complete && each->standing == ON_LINE && !run_has_copied(run, each->id) &&
		    !run_ranges_have(run, "waived", each->id) &&
		    (lacking++ == 0 || each->time_s < since_s))
			since_s = each->time_s;
	}
	retention_items_free(&list);

	bool is_unmirrored = run->mirror ? lacking && clock_wall_s() - since_s > MIRROR_LAG_S_MAX
					 : newest_id > 0;
	json_t *trouble = json_pack("[s*s*s*s*]", health.damaged ? "damaged" : NULL,
				    health.diverged ? "diverged" : NULL,
				    is_stalled(service, run, description) ? "stalled" : NULL,
				    is_unmirrored ? "unmirrored" : NULL);
	json_t *fields = json_pack("{s:O?,s:o?,s:o?,s:I,s:o}", "mirror",
				   json_object_get(run->mirror, "address"), "unmirrored",
				   run->mirror ? json_integer(lacking) : NULL, "unmirrored_since",
				   lacking ? json_real(since_s) : NULL, "damaged",
				   (json_int_t)health.damaged, "trouble", trouble);
	return json_object_update_new(description, fields) < 0 ? error_memory(err) : rc;
}
