#include "client/inspect/edit/derived.h"

#include "client/files/step_name.h"
#include "client/inspect/datum.h"
#include "proto/field.h"
#include "proto/limits.h"
#include "proto/name.h"

/* A stored checkpoint states its step. That of a file is in its name, or perhaps in its tree. */
int64_t derived_step(const struct source *source, const struct node *root)
{
	if (source->info)
		return field_integer(source->info, "step");
	int64_t step = step_from_path(source->name);
	const struct node *saved = node_child(root, "step");
	if (!saved)
		saved = node_child(root, "global_step");
	if (step < 0 && saved && saved->kind == NODE_INT)
		step = saved->integer;
	return step < 0 ? CKPT_NEXT_STEP : step;
}

/* A file may say anything of its writer; a store takes only short, printable names. */
static json_t *storable_versions(const struct catalog *catalog)
{
	json_t *all = catalog_versions(catalog), *kept = json_object(), *version;
	const char *name;
	struct error ignored;
	json_object_foreach(all, name, version)
		if (label_check(name, "", &ignored) == 0 &&
		    json_string_length(version) <= LABEL_BYTES_MAX &&
		    json_object_size(kept) < TAGS_MAX)
			json_object_set(kept, name, version);
	json_decref(all);
	return kept;
}

int derived_save(ckpt_client *client, const struct derived *derived, struct save_input input,
		 json_t **report, struct error *err)
{
	const json_t *info = derived->from->source->info;
	json_t *description;
	if (save_describe(derived->run, derived->step, derived->options, &description, err) < 0)
		return error_code(err);
	json_t *meta = json_object();
	json_object_update(meta, json_object_get(info, "meta"));
	datum_json_set(&meta, derived->meta_name, datum_json_text(derived->meta_value));
	datum_json_set(&description, "meta", meta);
	datum_json_set(&description, "versions", storable_versions(derived->from));
	if (derived->keeps_metrics && field_present(info, "metrics"))
		datum_json_set(&description, "metrics",
			       json_incref(json_object_get(info, "metrics")));
	if (!description)
		return error_memory(err);

	ckpt_save *save = NULL;
	input.one_shot = true;
	int rc = save_start(client, description, &input, client_deadline(client, 0), &save, err);
	const json_t *result = rc == 0 ? save_result(save) : NULL;
	json_t *json = json_pack("{sO sI}", "checkpoint", json_object_get(result, "checkpoint"),
				 "new_bytes", field_integer(result, "new_bytes"));
	ckpt_save_free(save);
	json_decref(description);
	return datum_json_finish(rc, json, report, err);
}
