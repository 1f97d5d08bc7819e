/* ckpt edit: saves a changed copy of a checkpoint's tree. Blobs are sent whole, so the copy shares
 * their chunks with whatever the store already holds. The source is never changed. */
#include "client/cli/field.h"
#include "client/cli/inspect/catalog.h"
#include "client/cli/output.h"
#include "client/cli/progress_bar.h"
#include "client/cli/request.h"
#include "client/files/step_name.h"
#include "client/formats/reader.h"
#include "client/inspect/datum.h"
#include "client/inspect/rewrite.h"
#include "client/lib/save/save.h"
#include "proto/key.h"
#include "proto/limits.h"
#include "proto/name.h"
#include "proto/quantity.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

struct edit {
	struct invocation *call;
	struct catalog catalog;
	struct rewrite rewrite;
	struct layout layout;
	uint32_t
		*origins; /* for each blob of the layout, its number in the source or the rewrite */
	struct error *err;
};

static int apply_rename(struct edit *edit, const char *text, struct error *err)
{
	const char *equals = strchr(text, '=');
	if (!equals)
		return error_set(err, ERROR_INVALID, "write OLD=NEW; NEW may be empty");
	const char *old = arena_copy(&edit->call->arena, text, (size_t)(equals - text));
	return old ? rewrite_rename(&edit->rewrite, old, equals + 1, err) : error_memory(err);
}

static int apply_drop(struct edit *edit, const char *text, struct error *err)
{
	return rewrite_drop(&edit->rewrite, text, err);
}

/* Both a key and JSON may hold '=', so the value begins at the first one that JSON follows. */
static int apply_set(struct edit *edit, const char *text, struct error *err)
{
	for (const char *equals = text; (equals = strchr(equals, '=')); equals++) {
		json_t *value = json_loads(equals + 1, JSON_DECODE_ANY, NULL);
		if (!value)
			continue;
		const char *glob = arena_copy(&edit->call->arena, text, (size_t)(equals - text));
		int rc = glob ? rewrite_set(&edit->rewrite, glob, value, err) : error_memory(err);
		json_decref(value);
		return rc;
	}
	return error_set(err, ERROR_INVALID,
			 "write GLOB=JSON; text needs quotes, as in 'name=\"adam\"'");
}

static int apply_all(struct edit *edit, struct error *err)
{
	static const struct {
		const char *option;
		int (*apply)(struct edit *edit, const char *text, struct error *err);
	} steps[] = { { "rename", apply_rename }, { "drop", apply_drop }, { "set", apply_set } };

	for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
		size_t count;
		const char *const *texts = option_values(edit->call, steps[step].option, &count);
		for (size_t i = 0; i < count; i++)
			if (steps[step].apply(edit, texts[i], err) < 0)
				return error_prefix(err, "%s: --%s %s", edit->catalog.source->name,
						    steps[step].option, texts[i]);
	}
	return 0;
}

static const struct filled_blob *new_blobs(const struct edit *edit)
{
	return BUFFER_ITEMS(&edit->rewrite.new_blobs, struct filled_blob);
}

/* Names each blob after its first tensor, and refuses a tensor that has holes. */
static int visit_tensor(const struct key_visit *visit, void *context)
{
	struct edit *edit = context;
	const struct tensor *tensor = visit->node->kind == NODE_TENSOR ? visit->node->tensor : NULL;
	if (!tensor)
		return 0;
	if (tensor_read_check(edit->catalog.source, &(struct tensor_read){ .tensor = tensor },
			      edit->err) < 0)
		return error_prefix(edit->err, "%s", visit->key);
	for (uint32_t i = 0; i < tensor->piece_count; i++) {
		struct blob *blob = &edit->layout.blobs[tensor->pieces[i].blob];
		if (!blob->key[0] && !(blob->key = arena_string(&edit->layout.arena, visit->key)))
			return -ENOMEM;
	}
	return 0;
}

static int make_layout(struct edit *edit, struct error *err)
{
	struct layout *layout = &edit->layout;
	uint32_t old_count = edit->rewrite.first_new_blob;
	layout->kind = LAYOUT_TREE;
	layout->root = edit->rewrite.root;
	layout->blob_count =
		old_count + (uint32_t)BUFFER_COUNT(&edit->rewrite.new_blobs, struct filled_blob);
	layout->blobs = arena_array(&layout->arena, layout->blob_count + 1U, sizeof(struct blob));
	edit->origins = arena_array(&layout->arena, layout->blob_count + 1U, sizeof(uint32_t));
	if (!layout->blobs || !edit->origins)
		return error_memory(err);
	for (uint32_t i = 0; i < layout->blob_count; i++) {
		const struct filled_blob *new =
			i < old_count ? NULL : &new_blobs(edit)[i - old_count];
		layout->blobs[i] = new ? (struct blob){ .dtype = new->dtype,
							.element_size = new->element_size,
							.size_bytes = new->size_bytes }
				       : edit->catalog.source->blobs[i];
		layout->blobs[i].key = "";
	}
	int rc = key_walk(layout->root, visit_tensor, edit);
	if (rc < 0)
		return rc == -ENOMEM ? error_memory(err) : rc;
	return layout_drop_unused(layout, edit->origins, err);
}

static void fill_repeated(const struct filled_blob *blob, struct blob_read range)
{
	for (uint64_t i = 0; i < range.size_bytes; i++)
		((uint8_t *)range.out)[i] = blob->element[(range.offset + i) % blob->element_size];
}

static int fill(void *context, uint64_t offset, uint8_t *out, uint64_t size, struct error *err)
{
	struct edit *edit = context;
	struct buffer reads = { 0 };
	for (uint64_t done = 0; done < size;) {
		uint32_t index = layout_blob_at(&edit->layout, offset + done);
		const struct blob *blob = &edit->layout.blobs[index];
		struct blob_read range = { .blob = edit->origins[index],
					   .offset = offset + done - blob->stream_offset };
		range.out = out + done;
		range.size_bytes = MIN(size - done, blob->size_bytes - range.offset);
		if (range.blob < edit->rewrite.first_new_blob)
			buffer_put(&reads, &range, sizeof range);
		else
			fill_repeated(&new_blobs(edit)[range.blob - edit->rewrite.first_new_blob],
				      range);
		done += range.size_bytes;
	}
	int rc = reads.failed ? error_memory(err)
			      : source_read_blobs(edit->catalog.source,
						  BUFFER_ITEMS(&reads, struct blob_read),
						  BUFFER_COUNT(&reads, struct blob_read), err);
	buffer_free(&reads);
	return rc;
}

/* A file's step is in its name, or else perhaps in its tree. */
static int64_t source_step(const struct source *source, const struct node *root)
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

static int describe(const struct edit *edit, const char *run, int64_t step, json_t **description,
		    struct error *err)
{
	const struct source *source = edit->catalog.source;
	struct ckpt_save_options options = { .size = sizeof options };
	options.tags = option_values(edit->call, "tag", &options.tag_count);
	int rc = save_describe(run, step, &options, description, err);
	if (rc < 0)
		return rc;
	json_t *meta = json_object();
	json_object_update(meta, json_object_get(source->info, "meta"));
	datum_json_set(&meta, "edited_from", datum_json_text(source->name));
	datum_json_set(description, "meta", meta);
	datum_json_set(description, "versions", storable_versions(&edit->catalog));
	if (field_present(source->info, "metrics"))
		datum_json_set(description, "metrics",
			       json_incref(json_object_get(source->info, "metrics")));
	return *description ? 0 : error_memory(err);
}

static int report(const struct edit *edit, const json_t *result, struct error *err)
{
	const struct rewrite *rewrite = &edit->rewrite;
	json_t *checkpoint = json_object_get(result, "checkpoint");
	if (edit->call->json)
		return print_json(json_pack("{sO sI sI sI sI}", "checkpoint", checkpoint,
					    "new_bytes", field_integer(result, "new_bytes"),
					    "renamed", (json_int_t)rewrite->renamed_count,
					    "dropped", (json_int_t)rewrite->dropped_count, "set",
					    (json_int_t)rewrite->set_count),
				  err);
	print_line("Stored %s@%lld with %" PRIu64 " renamed, %" PRIu64 " dropped and %" PRIu64
		   " set, adding %s to the store.",
		   field_text(checkpoint, "run"), field_integer(checkpoint, "step"),
		   rewrite->renamed_count, rewrite->dropped_count, rewrite->set_count,
		   size_text((uint64_t)field_integer(result, "new_bytes")).text);
	return 0;
}

static int save_edited(struct edit *edit, const char *run, int64_t step, struct error *err)
{
	ckpt_client *client;
	json_t *description;
	if (request_client(edit->call, &client, err) < 0 ||
	    describe(edit, run, step, &description, err) < 0)
		return error_code(err);

	struct progress_bar bar;
	struct save_input input = { .layout = &edit->layout,
				    .fill = fill,
				    .context = edit,
				    .one_shot = true,
				    .progress = progress_bar_start(&bar, "edit") };
	ckpt_save *save = NULL;
	int rc = save_start(client, description, &input, client_deadline(client, 0), &save, err);
	progress_bar_clear(&bar);
	if (rc == 0)
		rc = report(edit, save_result(save), err);
	ckpt_save_free(save);
	json_decref(description);
	return rc;
}

static int edit_source(struct edit *edit, const char *run, struct error *err)
{
	struct source *source = edit->catalog.source;
	if (source_root(source, &edit->rewrite.root, err) < 0 ||
	    source_check_whole(source, err) < 0 || source_check_crcs(source, NULL, err) < 0)
		return error_code(err);
	int64_t step = source_step(source, edit->rewrite.root);
	edit->rewrite.arena = &edit->layout.arena;
	edit->rewrite.first_new_blob = source->blob_count;
	if (option_count(edit->call, "step", &step, err) < 0 || apply_all(edit, err) < 0 ||
	    make_layout(edit, err) < 0)
		return error_code(err);
	return save_edited(edit, run, step, err);
}

static int edit_run(struct invocation *call, struct error *err)
{
	call->needs_no_store = true;
	const char *run = option_value(call, "into");
	if (!run)
		return usage_error(call, err, "edit needs --into RUN: the source is never changed");
	if (run_name_check(run, err) < 0 || request_check_own(call, err) < 0)
		return error_code(err);

	struct edit edit = { .call = call, .err = err };
	int rc = catalog_open(call, call->operands[0], true, &edit.catalog, err);
	if (rc == 0)
		rc = edit_source(&edit, run, err);
	if (rc == 0)
		rc = catalog_note_foreign(edit.catalog.source, err);
	if (rc == 0 && name_promises_checkpoint(run))
		print_diagnostic("note: \"%s\" is a run in the store, not a file; `ckpt export` "
				 "writes a file",
				 run);
	buffer_free(&edit.rewrite.new_blobs);
	catalog_close(&edit.catalog);
	layout_free(&edit.layout);
	return rc;
}

const struct command edit_command = {
	.name = "edit",
	.operands = "SRC",
	.operands_min = 1,
	.operands_max = 1,
	.summary = "store a copy with keys renamed, dropped or set",
	.description =
		"Renames come first, then drops, then sets, and each must match something. The\n"
		"copy keeps the step and metrics, shares untouched chunks, and loads from Python.",
	.examples = "ckpt edit ./last.pt --into gpt --rename _orig_mod=\n"
		    "ckpt edit gpt@1000 --into mended --set 'optimizer.state.*.step=1000'\n"
		    "ckpt edit gpt@best --into weights --drop optimizer",
	.options =
		(const struct option_spec[]){
			{ "into", "RUN", "the run that gets the copy", false },
			{ "rename", "OLD=NEW", "replace whole components of keys; NEW may be empty",
			  true },
			{ "drop", "GLOB", "leave out the keys that match", true },
			{ "set", "GLOB=JSON", "replace values, or add a missing one", true },
			{ "step", "N", "the copy's step, if not that of SRC", false },
			{ "tag", "TAG", "name the copy, and protect it from retention", true },
			{ 0 },
		},
	.run = edit_run,
};
