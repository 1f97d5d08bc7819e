#include "client/mirror/view.h"

#include "client/remote/marks.h"
#include "client/remote/survey.h"
#include "proto/field.h"
#include "proto/frame.h"

#include <string.h>
#include <sys/param.h>

int view_store(ckpt_client *client, const char *run, bool settle, struct deadline deadline,
	       json_t **view, struct error *err)
{
	/* A removal is recorded before its checkpoint goes, so the record is read second. */
	json_t *checkpoints = NULL, *made = NULL;
	int rc = client_collect(
		client, json_pack("{s:s,s:s,s:b}", "op", "list", "run", run, "settle", settle),
		deadline, &checkpoints, err);
	if (rc == 0 || rc == ERROR_NOT_FOUND)
		rc = client_call(client, json_pack("{s:s,s:s}", "op", "mirror", "run", run),
				 deadline, &made, err);
	if (rc == 0 &&
	    json_object_set_new(made, "checkpoints",
				checkpoints ? json_incref(checkpoints) : json_array()) < 0)
		rc = error_memory(err);
	if (rc == 0)
		*view = json_incref(made);
	json_decref(made);
	json_decref(checkpoints);
	return rc;
}

bool ranks_have(const json_t *ranks, int64_t rank)
{
	for (size_t i = 0; i < json_array_size(ranks); i++)
		if (json_integer_value(json_array_get(ranks, i)) == rank)
			return true;
	return false;
}

static json_int_t last_part_id(json_t *objects)
{
	int64_t id = 0;
	const char *name;
	json_t *size;
	json_object_foreach(objects, name, size)
		id = MAX(id, object_name_id(name, ".part"));
	return id;
}

static json_t *uploaded_parts(json_t *objects)
{
	json_t *uploaded = json_object(), *size;
	const char *text;
	json_object_foreach(objects, text, size) {
		struct part_name name;
		if (!part_name_parse(text, &name))
			continue;
		if (!json_object_get(uploaded, name.uuid))
			json_object_set_new(uploaded, name.uuid, json_array());

		/* A part that has been uploaded again has several objects. */
		json_t *ranks = json_object_get(uploaded, name.uuid);
		if (!ranks_have(ranks, name.rank))
			json_array_append_new(ranks, json_integer(name.rank));
	}
	return uploaded;
}

/* {uuid, ranks}: the checkpoint that ought to be pushed again whole, and its ranks that share. */
static json_t *burden_of(const struct survey *survey)
{
	json_t *commit = survey_find_burden(survey), *ranks = commit ? json_array() : NULL, *part;
	size_t rank;
	json_array_foreach(json_object_get(commit, "parts"), rank, part)
		if (field_present(part, "sources"))
			json_array_append_new(ranks, json_integer((json_int_t)rank));
	return json_pack("{s:s,s:o}", "uuid",
			 field_text(json_object_get(commit, "checkpoint"), "uuid"), "ranks", ranks);
}

int view_remote(const struct remote_run *run, json_t **view, struct error *err)
{
	/* Likewise, a removal is marked before its commit goes. */
	struct survey survey;
	json_t *marks;
	int rc = survey_take(run, &survey, err);
	if (rc < 0)
		return rc;
	if ((rc = marks_list(run, &marks, err)) == 0 &&
	    !(*view = json_pack("{s:o,s:o,s:O*,s:o,s:o,s:I,s:b,s:o*,s:O}", "checkpoints",
				survey_listed(&survey), "address", json_text(run->remote->address),
				"policy", survey_policy(&survey), "marks", marks, "uploaded",
				uploaded_parts(survey.objects), "last_id",
				last_part_id(survey.objects), "missing",
				remote_is_missing(run->remote), "burden", burden_of(&survey),
				"held", survey.held)))
		rc = error_memory(err);
	survey_free(&survey);
	return rc;
}

bool view_is_empty(const json_t *remote)
{
	const json_t *marks = json_object_get(remote, "marks");
	return json_array_size(view_checkpoints(remote)) == 0 &&
	       field_integer(marks, "generation") == 0;
}

json_t *view_newest(const json_t *remote)
{
	for (size_t i = json_array_size(view_checkpoints(remote)); i-- > 0;)
		if (field_present(json_array_get(view_checkpoints(remote), i), "uuid"))
			return json_array_get(view_checkpoints(remote), i);
	return NULL;
}

int64_t view_generation(const json_t *view)
{
	int64_t taken = field_integer(json_object_get(view, "marks"), "generation");
	int64_t own = field_integer(json_object_get(json_object_get(view, "mirror"), "generation"),
				    "number");
	int64_t newest =
		position_generation(checkpoint_place(last_of(view_checkpoints(view))).position);
	return MAX(MAX(taken, own), newest);
}

int64_t highest_id(const json_t *checkpoints)
{
	int64_t id = 0;
	for (size_t i = 0; i < json_array_size(checkpoints); i++)
		id = MAX(id, field_integer(json_array_get(checkpoints, i), "id"));
	return id;
}

int record_amend(ckpt_client *client, const char *run, const char *address, json_t *fields,
		 struct deadline deadline, struct error *err)
{
	json_t *request =
		json_pack("{s:s,s:s,s:s}", "op", "mirror", "run", run, "address", address);
	if (!request) {
		json_decref(fields);
		return error_set(err, ERROR_INVALID, "the mirror's address is not UTF-8 text");
	}
	if (json_object_update_new(request, fields) < 0) {
		json_decref(request);
		return error_memory(err);
	}
	return client_call(client, request, deadline, NULL, err);
}

int view_check_intact(const json_t *record, const json_t *remote, const char *run,
		      struct error *err)
{
	const char *address = field_text(remote, "address");
	if (strcmp(field_text(record, "address"), address) != 0 || !field_flag(record, "reached") ||
	    !view_is_empty(remote))
		return 0;
	return error_set(
		err, ERROR_UNREACHABLE,
		"%s had run \"%s\", and now has nothing of it. Mount its share, or if it was "
		"emptied on purpose, run `ckpt mirror` with this run and --to",
		address, run);
}
