#include "daemon/runs/mirror.h"

#include "daemon/core/catalog.h"
#include "daemon/core/holds.h"
#include "daemon/runs/prune.h"
#include "daemon/save/save.h"
#include "proto/field.h"
#include "proto/rules/policy.h"

#include <linux/limits.h>
#include <string.h>
#include <sys/param.h>

#define CHANGES_MAX 50000
#define MIRROR_BYTES_MAX (24 * MIB)

int mirror_add_change(struct run *run, const json_t *checkpoint, const json_t *what,
		      struct error *err)
{
	/* A change replaces an earlier one of the same tag, or an earlier removal. */
	json_t *changes = json_object_get(run->mirror, "changes");
	const char *uuid = field_text(checkpoint, "uuid");
	for (size_t i = json_array_size(changes); i-- > 0;) {
		const json_t *earlier = json_array_get(changes, i);
		if (strcmp(field_text(earlier, "uuid"), uuid) == 0 &&
		    strcmp(field_text(earlier, "tag"), field_text(what, "tag")) == 0)
			json_array_remove(changes, i);
	}
	if (json_array_size(changes) >= CHANGES_MAX)
		return error_set(err, ERROR_BUSY,
				 "%d tags and removals of run \"%s\" have yet to reach its mirror; "
				 "run `ckpt mirror` to see why",
				 CHANGES_MAX, run->name);

	json_int_t serial = field_integer(run->mirror, "serial") + 1;
	json_t *change = json_pack("{s:I,s:I,s:s,s:I,s:{s:I}}", "serial", serial, "id",
				   field_integer(checkpoint, "id"), "uuid", uuid, "ranks",
				   field_integer(checkpoint, "ranks"), "lineage", "position",
				   (json_int_t)checkpoint_place(checkpoint).position);
	if (json_array_append_new(changes, change) < 0 ||
	    json_object_update_missing_new(change, json_deep_copy(what)) < 0 ||
	    json_object_set_new(run->mirror, "serial", json_integer(serial)) < 0)
		return error_memory(err);
	return 0;
}

/* What an agent says is about one address, and is dropped if the run has another by now. */
static int amend_record(struct run *run, const json_t *request, struct error *err)
{
	const char *address = field_text(request, "address");
	bool is_same = strcmp(address, field_text(run->mirror, "address")) == 0;
	if (strlen(address) >= PATH_MAX)
		return error_set(err, ERROR_INVALID, "the mirror's address is too long");
	if (!is_same && !field_flag(request, "move"))
		return 0;
	if (!is_same) {
		json_decref(run->mirror);
		run->mirror =
			*address ? json_pack("{s:s,s:[]}", "address", address, "changes") : NULL;
	}
	if (!run->mirror)
		return *address ? error_memory(err) : 0;

	json_t *set = json_object_get(request, "set"), *value;
	json_t *generation = json_object_get(set, "generation");
	int64_t number = field_integer(generation, "number");
	if (generation && (number <= 0 || number > GENERATION_MAX))
		return error_set(err, ERROR_INVALID, "a generation is from 1 to %d",
				 GENERATION_MAX);
	bool is_late = number < field_integer(json_object_get(run->mirror, "generation"), "number");
	const char *name;
	json_object_foreach(set, name, value) {
		bool is_known = strcmp(name, "copied") == 0 || strcmp(name, "waived") == 0 ||
				strcmp(name, "reached") == 0 || strcmp(name, "policy") == 0 ||
				(value == generation && !is_late);
		if (is_known && json_object_set_new(run->mirror, name, json_deep_copy(value)) < 0)
			return error_memory(err);
	}

	/* The run takes the mirror's policy only while nobody has given it another. */
	json_t *adopted = json_object_get(request, "adopt");
	if (adopted && policy_check(adopted, err) < 0)
		return error_code(err);
	if (adopted &&
	    (!run->policy || json_equal(run->policy, json_object_get(run->mirror, "policy")))) {
		json_decref(run->policy);
		run->policy = json_deep_copy(adopted);
		json_object_set(run->mirror, "policy", run->policy);
	}

	json_t *changes = json_object_get(run->mirror, "changes");
	for (size_t i = json_array_size(changes); i-- > 0;)
		if (field_integer(json_array_get(changes, i), "serial") ==
		    field_integer(request, "sent"))
			json_array_remove(changes, i);
	run->last_id = MAX(run->last_id, MIN(field_integer(request, "after_id"), INT64_MAX / 2));

	const json_t *change = json_object_get(request, "change");
	int rc =
		change ? mirror_add_change(run, json_object_get(request, "checkpoint"), change, err)
		       : 0;
	if (rc == 0 && json_dumpb(run->mirror, NULL, 0, JSON_COMPACT) > MIRROR_BYTES_MAX)
		rc = error_set(err, ERROR_INVALID,
			       "the record of the mirror would be above 24 MiB");
	return rc;
}

int mirror_amend(struct service *service, uid_t uid, const char *name, const json_t *request,
		 struct error *err)
{
	struct run run = { 0 };
	pthread_mutex_lock(&service->changing);
	int rc = catalog_find_or_make_run(service, uid, name, &run, err);
	json_t *before = json_deep_copy(run.mirror);
	int64_t last_id = run.last_id;
	if (rc == 0)
		rc = amend_record(&run, request, err);
	bool has_changed = (before || run.mirror) &&
			   (!json_equal(before, run.mirror) || last_id != run.last_id);
	if (rc == 0 && has_changed)
		rc = catalog_write_run(service, &run, err);
	pthread_mutex_unlock(&service->changing);

	/* An agent's own notes are no news to it. */
	if (field_flag(request, "move") || field_present(request, "change"))
		agents_notify(&service->agents, run.number);

	/* Retention has had to spare what the agent was reading. */
	if (rc == 0 && has_changed && field_present(json_object_get(request, "set"), "copied"))
		prune_by_policy(service, run.number, NULL, &(struct error){ 0 });
	json_decref(before);
	run_free(&run);
	return rc;
}

bool mirror_has_writer(struct service *service, const struct run *run)
{
	struct error busy;
	service_lock(service);
	bool has_writer = claim_check(service, run->uid, run->name, NULL, &busy) < 0 ||
			  saves_use_checkpoint(service, run, 0);
	service_unlock(service);
	return has_writer;
}

/* An agent says what it is working on before it begins, and notes the result before it says more.
 */
bool mirror_surely_lacks(struct service *service, const struct run *run,
			 const struct commit *commit)
{
	json_t *agent = agent_describe(&service->agents, run->number);
	const json_t *report = json_object_get(agent, "report");
	bool lacks = commit->ranks == 1 && !run_has_copied(run, commit->id) &&
		     field_flag(agent, "present") && field_present(report, "working_on") &&
		     field_integer(report, "working_on") != commit->id &&
		     commit->id > field_integer(report, "pushed");
	json_decref(agent);
	return lacks;
}
