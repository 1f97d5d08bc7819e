/* The daemon's state at a glance, as far as the caller may see it. */
#include "daemon/core/failures.h"
#include "daemon/core/space.h"
#include "daemon/runs/describe.h"
#include "daemon/save/save.h"
#include "daemon/store/reserve.h"
#include "daemon/upkeep/gc.h"
#include "proto/deadline.h"
#include "proto/frame.h"

#include <sys/param.h>

static json_t *describe_save(struct save *save)
{
	static const char *const phases[] = { "receiving", "writing", "committing", "committing" };
	pthread_mutex_lock(&save->lock);
	json_t *description =
		json_pack("{s:s,s:I,s:I,s:I,s:i,s:s,s:I,s:I,s:I,s:f}", "run", save->run, "uid",
			  (json_int_t)save->commit.uid, "id", (json_int_t)save->commit.id, "step",
			  (json_int_t)save->commit.step, "rank", (int)save->rank, "phase",
			  phases[save->phase], "total_bytes", (json_int_t)save->layout.stream_bytes,
			  "received_bytes", (json_int_t)save->filled, "done_bytes",
			  (json_int_t)stretches_done(&save->in_window, save->taken), "age",
			  (double)(clock_monotonic_ms() - save->began_ms) / 1000);
	pthread_mutex_unlock(&save->lock);
	return description;
}

static json_t *describe_activity(struct service *service, uid_t scope)
{
	json_t *saves = json_array();
	struct save *save;
	service_lock(service);
	LIST_FOREACH(save, &service->saves, link)
		if (scope == UID_ANY || save->commit.uid == scope)
			json_array_insert_new(saves, 0, describe_save(save));
	json_t *activity =
		json_pack("{s:I,s:I,s:o}", "saves_done", (json_int_t)service->saves_done,
			  "saves_failed", (json_int_t)service->saves_failed, "saves", saves);
	service_unlock(service);

	for (size_t i = 0; activity && i < json_array_size(saves); i++) {
		json_t *entry = json_array_get(saves, i);
		uid_t uid = (uid_t)json_integer_value(json_object_get(entry, "uid"));
		json_object_set_new(entry, "owner", json_text(user_name(uid).text));
	}
	return activity;
}

static json_t *describe_warnings(struct service *service, const struct caller *caller)
{
	json_t *warnings = json_array();
	struct error err;

	/* A commit that is being counted looks like one that cannot be; and status must answer even
	 * while a commit is stuck. */
	int rc = store_check_writable(&service->store, &err);
	if (pthread_mutex_trylock(&service->changing) == 0) {
		rc = gc_check_unhindered(service, caller, &err);
		pthread_mutex_unlock(&service->changing);
	}
	if (rc < 0)
		json_array_append_new(warnings, json_text(err.message));
	if (index_is_in_memory(service->index))
		json_array_append_new(
			warnings,
			json_string("the index is kept in memory, as the disk had no room "
				    "for it; `ckpt gc` moves it back once there is"));
	return warnings;
}

static void add_owners_of_failures(struct service *service, uid_t scope, struct buffer *list)
{
	for (size_t i = 0; i < BUFFER_COUNT(&service->failures, struct owner_failures); i++) {
		uid_t uid = BUFFER_ITEMS(&service->failures, struct owner_failures)[i].uid;
		bool is_wanted = scope == UID_ANY || scope == uid;
		for (size_t j = 0; j < BUFFER_COUNT(list, struct indexed_owner); j++)
			is_wanted &=
				BUFFER_ITEMS(list, struct indexed_owner)[j].headroom.uid != uid;
		if (is_wanted)
			buffer_put(list, &(struct indexed_owner){ .headroom.uid = uid },
				   sizeof(struct indexed_owner));
	}
}

int describe_owners(struct service *service, uid_t scope, json_t **owners, struct error *err)
{
	struct buffer list = { 0 };
	int rc = index_owners(service->index, scope, clock_wall_s(), &list, err);
	size_t stored_count = BUFFER_COUNT(&list, struct indexed_owner);
	service_lock(service);
	add_owners_of_failures(service, scope, &list);
	service_unlock(service);

	json_t *made = json_array();
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&list, struct indexed_owner); i++) {
		const struct indexed_owner *each = &BUFFER_ITEMS(&list, struct indexed_owner)[i];
		uid_t uid = each->headroom.uid;
		service_lock(service);
		json_t *failures = failures_of(service, uid);
		service_unlock(service);
		json_t *owner = json_pack(
			"{s:o,s:I,s:I,s:I,s:I,s:I,s:I,s:o}", "owner",
			json_text(user_name(uid).text), "uid", (json_int_t)uid, "runs",
			(json_int_t)each->runs, "checkpoints", (json_int_t)each->checkpoints,
			"logical_bytes", (json_int_t)each->logical_bytes, "stored_bytes",
			(json_int_t)each->stored_bytes, "headroom_bytes",
			(json_int_t)MAX(each->headroom.held_bytes, 0), "saves_failed", failures);
		if (json_array_insert_new(made, i < stored_count ? 0 : i, owner) < 0)
			rc = error_memory(err);
	}
	buffer_free(&list);
	if (rc < 0)
		json_decref(made);
	else
		*owners = made;
	return rc;
}

int describe_status(struct service *service, const struct caller *caller, uid_t scope,
		    json_t **status, struct error *err)
{
	const struct config *config = service->config;
	struct store_totals totals;
	struct fs_space disk = { 0 };
	uint64_t stored;
	json_t *owners;
	int rc = index_store_totals(service->index, scope, &totals, err);
	if (rc < 0 || (rc = index_stored_bytes(service->index, scope, &stored, err)) < 0 ||
	    (rc = describe_owners(service, scope, &owners, err)) < 0)
		return rc;
	fs_space(service->store.fd, &disk);

	*status = json_pack(
		"{s:s,s:i,s:o,s:f,s:I, s:I,s:I,s:I,s:I,s:I,s:I, s:I,s:I,s:I,s:I,s:I,s:I,s:o}",
		"daemon", PACKAGE_VERSION, "pid", service->self.pid, "store",
		json_text(service->store.path), "uptime",
		(double)(clock_monotonic_ms() - service->started_ms) / 1000, "workers",
		(json_int_t)config->workers, "runs", (json_int_t)totals.runs, "checkpoints",
		(json_int_t)totals.checkpoints, "damaged", (json_int_t)totals.damaged,
		"logical_bytes", (json_int_t)totals.logical_bytes, "stored_bytes",
		(json_int_t)stored, "reclaimable_bytes", (json_int_t)totals.reclaimable_bytes,
		"reserved_bytes", (json_int_t)reserve_bytes(&service->store), "free_bytes",
		(json_int_t)disk.free_bytes, "max_size", (json_int_t)config->max_size_bytes,
		"quota", (json_int_t)config->user_quota_bytes, "staging_bytes",
		(json_int_t)config->staging_bytes, "staging_used_bytes",
		(json_int_t)windows_bytes(service, UID_ANY), "warnings",
		describe_warnings(service, caller));
	json_object_update_new(*status, describe_activity(service, scope));
	json_object_update_new(
		*status, json_pack("{s:o,s:b,s:o?}", "user", json_text(user_name(caller->uid).text),
				   "is_operator", caller->is_operator, "owner",
				   scope == UID_ANY ? NULL : json_text(user_name(scope).text)));
	json_object_update_new(
		*status, json_pack("{s:I,s:I,s:o}", "disk_bytes",
				   (json_int_t)(disk.total_bytes - disk.withheld_bytes), "min_free",
				   (json_int_t)MIN(space_min_free_bytes(config, &disk), INT64_MAX),
				   "owners", owners));
	return 0;
}
