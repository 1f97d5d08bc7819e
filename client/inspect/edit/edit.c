#include "client/inspect/edit/edit.h"

#include "client/inspect/datum.h"
#include "client/inspect/edit/derived.h"
#include "proto/key.h"

#include <sys/param.h>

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
	if (tensor_read_check(edit->catalog->source, &(struct tensor_read){ .tensor = tensor },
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
				       : edit->catalog->source->blobs[i];
		layout->blobs[i].key = "";
	}
	int rc = key_walk(layout->root, visit_tensor, edit);
	if (rc < 0)
		return rc == -ENOMEM ? error_memory(err) : rc;
	return layout_drop_unused(layout, edit->origins, err);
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
		if (range.blob < edit->rewrite.first_new_blob) {
			buffer_put(&reads, &range, sizeof range);
		} else {
			const struct filled_blob *new =
				&new_blobs(edit)[range.blob - edit->rewrite.first_new_blob];
			for (uint64_t i = 0; i < range.size_bytes; i++)
				out[done + i] =
					new->element[(range.offset + i) % new->element_size];
		}
		done += range.size_bytes;
	}
	int rc = reads.failed ? error_memory(err)
			      : source_read_blobs(edit->catalog->source,
						  BUFFER_ITEMS(&reads, struct blob_read),
						  BUFFER_COUNT(&reads, struct blob_read), err);
	buffer_free(&reads);
	return rc;
}

int edit_begin(struct edit *edit, const struct catalog *catalog, struct error *err)
{
	struct source *source = catalog->source;
	edit->catalog = catalog;
	edit->rewrite.arena = &edit->layout.arena;
	edit->rewrite.first_new_blob = source->blob_count;
	if (source_root(source, &edit->rewrite.root, err) < 0 ||
	    source_check_whole(source, err) < 0 || source_check_crcs(source, NULL, err) < 0)
		return error_code(err);
	edit->step = derived_step(source, edit->rewrite.root);
	return 0;
}

int edit_save(struct edit *edit, ckpt_client *client, const char *run,
	      const struct ckpt_save_options *options, struct progress progress, json_t **report,
	      struct error *err)
{
	const struct source *source = edit->catalog->source;
	edit->err = err;
	if (make_layout(edit, err) < 0)
		return error_code(err);
	struct derived derived = { edit->catalog, run,		edit->step,	      options,
				   "edited_from", source->name, .keeps_metrics = true };
	struct save_input input = {
		.layout = &edit->layout, .fill = fill, .context = edit, .progress = progress
	};
	json_t *json = NULL;
	int rc = derived_save(client, &derived, input, &json, err);
	datum_json_set(&json, "renamed", json_integer((json_int_t)edit->rewrite.renamed_count));
	datum_json_set(&json, "dropped", json_integer((json_int_t)edit->rewrite.dropped_count));
	datum_json_set(&json, "set", json_integer((json_int_t)edit->rewrite.set_count));
	return datum_json_finish(rc, json, report, err);
}

void edit_free(struct edit *edit)
{
	buffer_free(&edit->rewrite.new_blobs);
	layout_free(&edit->layout);
}
