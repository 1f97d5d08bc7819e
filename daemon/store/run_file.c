/* Reads and writes run files. */
#include "daemon/store/run_file.h"

#include "daemon/store/json_file.h"
#include "proto/name.h"
#include "proto/rules/policy.h"

#include <stdio.h>

void run_free(struct run *run)
{
	json_decref(run->policy);
	json_decref(run->mirror);
	*run = (struct run){ 0 };
}

bool run_ranges_have(const struct run *run, const char *name, int64_t id)
{
	size_t index;
	json_t *range;
	json_array_foreach(json_object_get(run->mirror, name), index, range)
		if (json_integer_value(json_array_get(range, 0)) <= id &&
		    id <= json_integer_value(json_array_get(range, 1)))
			return true;
	return false;
}

int run_file_write(struct store *store, const struct run *run, struct error *err)
{
	json_t *object = json_pack("{s:s,s:I,s:I,s:O*,s:O*}", "run", run->name, "uid",
				   (json_int_t)run->uid, "last_id", (json_int_t)run->last_id,
				   "policy", run->policy, "mirror", run->mirror);
	return json_file_write(store, STORE_KEY(SECTION_RUNS, run->number), object, err);
}

int run_file_read(struct store *store, uint64_t number, struct run *run, struct error *err)
{
	struct store_key key = STORE_KEY(SECTION_RUNS, number);
	json_t *object, *policy = NULL;
	int rc = json_file_read(store, key, &object, err);
	if (rc < 0)
		return rc;

	const char *name;
	json_int_t uid, last_id;
	if (json_unpack(object, "{s:s,s:I,s:I,s?o}", "run", &name, "uid", &uid, "last_id", &last_id,
			"policy", &policy) < 0 ||
	    run_name_check(name, err) < 0 || (policy && policy_check(policy, err) < 0)) {
		error_format(err, ERROR_DAMAGED, "it describes no run");
		rc = store_blame(store, key, err);
	} else {
		*run = (struct run){ .number = number, .uid = (uid_t)uid, .last_id = last_id };
		snprintf(run->name, sizeof(run->name), "%s", name);
		run->policy = json_incref(policy);
		run->mirror = json_incref(json_object_get(object, "mirror"));
	}
	json_decref(object);
	return rc;
}
