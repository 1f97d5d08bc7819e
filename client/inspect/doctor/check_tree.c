/* The checks that need only a checkpoint's metadata. */
#include "client/inspect/diff/pairing.h"
#include "client/inspect/doctor/check.h"
#include "proto/field.h"
#include "proto/limits.h"
#include "proto/quantity.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#define VIEW_WASTE_BYTES_MIN KIB

int check_files(struct checkup *checkup, struct error *err)
{
	struct source *source = checkup->catalog->source;
	(void)err;
	for (uint32_t i = 0; i < source->problem_count; i++) {
		const struct problem *problem = &source->problems[i];
		checkup_add(checkup,
			    (struct finding){ problem->kind, problem->key, problem->file, NULL },
			    "%s", problem->message);
	}

	if (!source->problem_count && !catalog_holds_state(source))
		checkup_add(
			checkup,
			(struct finding){ "unsupported", "", NULL,
					  "ckpt stores any file, but looks only inside the formats "
					  "of PyTorch, JAX, NumPy and a few others." },
			"%s holds no checkpoint in a format that ckpt reads", source->name);

	if (source->info && !field_flag(source->info, "complete"))
		checkup_add(checkup,
			    (struct finding){ "unfinished", "", NULL,
					      "Resume from a complete checkpoint; `ckpt ls RUN` "
					      "names the ranks that are missing." },
			    "not all of its %lld ranks have saved their part",
			    field_integer(source->info, "ranks"));
	if (field_flag(source->info, "damaged"))
		checkup_add(
			checkup,
			(struct finding){ "damaged", "", NULL,
					  "`ckpt verify` names the tensors; saving the same data "
					  "again heals them." },
			"the store has found damage in it");
	return 0;
}

/* A lost or damaged file leaves a hole in every tensor that it had a shard of. */
static bool was_reported(const struct source *source, const struct leaf *leaf)
{
	for (uint32_t i = 0; i < source->problem_count; i++)
		if (strcmp(source->problems[i].key, leaf->key) == 0 ||
		    problem_loses_data(&source->problems[i]))
			return true;
	return false;
}

int check_coverage(struct checkup *checkup, struct error *err)
{
	const struct source *source = checkup->catalog->source;
	catalog_foreach(leaf, checkup->catalog) {
		if (!leaf->tensor ||
		    tensor_read_check(source, &(struct tensor_read){ .tensor = leaf->tensor },
				      err) == 0)
			continue;
		if (err->code == -ENOMEM)
			return error_code(err);
		if (!was_reported(source, leaf))
			checkup_add(checkup,
				    (struct finding){ "inconsistent", leaf->key, leaf->file,
						      "Find the missing shards, or resume from an "
						      "earlier checkpoint." },
				    "its shards do not cover its shape");
	}
	return 0;
}

static void add_row_finding(struct checkup *checkup, const struct row *row, const char *kind,
			    const char *advice, const char *cause)
{
	struct buffer key = { 0 };
	row_key(row, &key);
	checkup_add(checkup,
		    (struct finding){ kind, buffer_text(&key),
				      catalog_file_name(checkup->catalog->source, row->document),
				      advice },
		    "%s", cause);
	buffer_free(&key);
}

/* Whether a callable only names a type, such as a defaultdict's factory, and so is harmless. */
static bool is_plain_name(const struct node *node)
{
	static const char *const modules[] = { "numpy.", "ml_dtypes.", "jax.numpy.",
					       "collections." };
	static const char *const builtins[] = {
		"bool", "int", "float", "str", "list", "dict", "set"
	};
	const char *dot = node->type && !node->child_count ? strrchr(node->type, '.') : NULL;
	for (size_t i = 0; dot && i < sizeof modules / sizeof *modules; i++)
		if (strncmp(modules[i], node->type, strlen(modules[i])) == 0)
			return true;
	for (size_t i = 0; dot && i < sizeof builtins / sizeof *builtins; i++)
		if (strcmp(builtins[i], dot + 1) == 0)
			return true;
	return false;
}

/* A pickled object is code already, so a function that it merely names adds nothing. */
static void find_callables(struct checkup *checkup, const struct row *row, bool inside_object)
{
	const struct node *node = row->node;
	if (!node || node->kind != NODE_CODE) {
		row_foreach(child, row)
			find_callables(checkup, child,
				       inside_object || (node && node->kind == NODE_OBJECT));
		return;
	}
	if (is_plain_name(node) || (inside_object && !row->tensor_count))
		return;
	struct buffer cause = { 0 };
	buffer_printf(&cause, "the %s %s is saved as state",
		      node_child(node->notes, "bound") ? "bound method" : "callable",
		      node->type ? node->type : "?");
	if (row->tensor_count)
		buffer_printf(&cause, ", and drags in %" PRIu64 " tensor%s of %s",
			      row->tensor_count, row->tensor_count == 1 ? "" : "s",
			      size_text(row->implied_bytes).text);
	add_row_finding(
		checkup, row, "callable",
		"Leave it out when saving, or remove it with `ckpt edit --drop`: loading it "
		"runs code.",
		buffer_text(&cause));
	buffer_free(&cause);
}

int check_callables(struct checkup *checkup, struct error *err)
{
	(void)err;
	find_callables(checkup, checkup->root, false);
	return 0;
}

struct blob_use {
	const struct leaf *first;
	uint64_t viewed_bytes;
};

static void add_use(const struct leaf *leaf, const struct piece *piece, struct blob_use *use)
{
	uint64_t from = 0, to = 0, size = tensor_bytes(leaf->tensor);
	piece_span(leaf->tensor, piece, &from, &to);
	if (size > to - from)
		size = to - from;
	/* The chunks at the edge of a chunked array are padded, and that is nobody's mistake. */
	if (leaf->tensor->piece_count > 1)
		size = INT64_MAX;
	use->viewed_bytes = bytes_add(use->viewed_bytes, size);
	if (!use->first)
		use->first = leaf;
}

int check_views(struct checkup *checkup, struct error *err)
{
	struct catalog *catalog = checkup->catalog;
	const struct source *source = catalog->source;
	struct blob_use *uses = arena_array(&catalog->arena, source->blob_count + 1U, sizeof *uses);
	if (!uses)
		return error_memory(err);
	catalog_foreach(leaf, catalog)
		for (uint32_t i = 0; leaf->tensor && !leaf->tie && i < leaf->tensor->piece_count;
		     i++)
			add_use(leaf, &leaf->tensor->pieces[i],
				&uses[leaf->tensor->pieces[i].blob]);

	for (uint32_t i = 0; i < source->blob_count; i++) {
		uint64_t size = source->blobs[i].size_bytes, viewed = uses[i].viewed_bytes;
		if (!uses[i].first || viewed > size / 2 || size - viewed < VIEW_WASTE_BYTES_MIN)
			continue;
		checkup_add(
			checkup,
			(struct finding){ "large-storage", uses[i].first->key, uses[i].first->file,
					  "Save tensor.clone() in its place; `ckpt export` writes "
					  "only what is viewed." },
			"a view of %s holds a storage of %s", size_text(viewed).text,
			size_text(size).text);
	}
	return 0;
}

/* "module" is also an ordinary name, so it counts only as the prefix of a whole state_dict. */
static const char *wrapper_of(const struct row *row)
{
	if (!row->parent || !row->tensor_count || !row->first)
		return NULL;
	if (strcmp(row->name, "module") == 0 && row->parent->child_count > 1)
		return NULL;
	return wrapper_origin(row->name, strlen(row->name));
}

static void find_wrappers(struct checkup *checkup, const struct row *row, struct buffer *text)
{
	const char *origin = wrapper_of(row);
	if (origin) {
		char cause[128];
		snprintf(cause, sizeof cause, "keys carry \"%s\" from %s", row->name, origin);
		text->size = 0;
		buffer_printf(text,
			      "A model without the wrapper matches none of them. Strip it with "
			      "`ckpt edit SRC --into RUN --rename %s=`.",
			      row->name);
		add_row_finding(checkup, row, "wrapper-prefix", buffer_text(text), cause);
	}
	/* A model's own attribute may be called "module"; a wrapper's stands first in its keys. */
	row_foreach(child, row)
		if (row->node || origin || strcmp(child->name, "module") != 0)
			find_wrappers(checkup, child, text);
}

int check_wrappers(struct checkup *checkup, struct error *err)
{
	struct buffer text = { 0 };
	(void)err;
	find_wrappers(checkup, checkup->root, &text);
	buffer_free(&text);
	return 0;
}

static const char *device_of(const struct leaf *leaf)
{
	const struct node *device = leaf->tensor ? node_child(leaf->node->notes, "device") : NULL;
	if (!device || device->kind != NODE_STRING || strcmp(device->text.bytes, "cpu") == 0)
		return NULL;
	return device->text.bytes;
}

/* Only torch.load acts on a device; in a stored tree it is a note. */
int check_devices(struct checkup *checkup, struct error *err)
{
	const struct catalog *catalog = checkup->catalog;
	(void)err;
	for (size_t i = 0; i < catalog->count;) {
		const struct leaf *first = &catalog->leaves[i++];
		if (!device_of(first) || strncmp(first->document->format, "pytorch", 7) != 0)
			continue;
		uint64_t count = 1;
		for (; i < catalog->count && catalog->leaves[i].document == first->document; i++)
			count += device_of(&catalog->leaves[i]) != NULL;
		checkup_add(
			checkup,
			(struct finding){ "device", first->key, first->file,
					  "torch.load sends every rank to that device, and fails "
					  "without it: pass map_location=\"cpu\"." },
			"tagged with the device %s; %" PRIu64 " tensor%s in all %s such a tag",
			device_of(first), count, count == 1 ? "" : "s",
			count == 1 ? "has" : "have");
	}
	return 0;
}
