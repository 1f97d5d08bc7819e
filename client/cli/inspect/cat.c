/* ckpt cat: one value, a slice of a tensor, or its statistics. */
#include "client/cli/inspect/array.h"
#include "client/cli/inspect/catalog.h"
#include "client/cli/inspect/stats.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/inspect/datum.h"
#include "client/inspect/slice.h"
#include "proto/key.h"
#include "proto/spelling.h"
#include "proto/suggest.h"

#include <stdlib.h>
#include <string.h>

#define FILES_LISTED 8
#define KEYS_COMPARED_MAX 100000
#define GUESS_BYTES_MAX 256

struct lookup {
	struct source *source;
	const char *key, *wanted_file;
	const char *file;
	struct node *node;
};

static void list_file(struct buffer *list, size_t *count, const char *name)
{
	if (++*count <= FILES_LISTED)
		buffer_printf(list, "%s%s", list->size ? ", " : "", name);
	else if (*count == FILES_LISTED + 1)
		buffer_printf(list, ", ...");
}

static bool is_wanted(const struct lookup *lookup, const struct document *document)
{
	const char *wanted = lookup->wanted_file;
	return !wanted || strcmp(wanted, document->name) == 0 ||
	       (document->set && strcmp(wanted, document->set) == 0);
}

struct key_guess {
	const char *typed;
	size_t compared, distance;
	char key[GUESS_BYTES_MAX]; /* "" while nothing is close */
};

/* A key that ends with the typed one is it, with its upper levels left out. */
static int offer_key(const struct key_visit *visit, void *context)
{
	struct key_guess *guess = context;
	if (guess->compared++ > KEYS_COMPARED_MAX)
		return KEY_SKIP;
	const char *typed = guess->typed;
	size_t size = strlen(visit->key), tail = strlen(typed);
	struct suggestion one = { .typed = typed };
	if (size > tail && visit->key[size - tail - 1] == '.' &&
	    strcmp(visit->key + size - tail, typed) == 0)
		one.best = visit->key;
	else
		suggestion_offer(&one, visit->key);
	if (one.best && size < sizeof guess->key &&
	    (!guess->key[0] || one.distance < guess->distance)) {
		memcpy(guess->key, visit->key, size + 1);
		guess->distance = one.distance;
	}
	return datum_is_leaf(visit->node) ? KEY_SKIP : 0;
}

static int explain_missing_key(const struct lookup *lookup, struct error *err)
{
	const struct source *source = lookup->source;
	char dotted[GUESS_BYTES_MAX];
	snprintf(dotted, sizeof dotted, "%s", lookup->key);
	for (char *slash = dotted; (slash = strchr(slash, '/'));)
		*slash = '.';
	struct key_guess guess = { .typed = dotted };
	for (uint32_t i = 0; i < source->document_count; i++)
		if (is_wanted(lookup, &source->documents[i]) &&
		    key_walk(source->documents[i].root, offer_key, &guess) < 0)
			break;

	const char *name = lookup->wanted_file ? lookup->wanted_file : source->name;
	if (guess.key[0])
		return error_set(err, ERROR_NOT_FOUND, "%s has no key \"%s\"; did you mean \"%s\"?",
				 name, lookup->key, guess.key);
	return error_set(err, ERROR_NOT_FOUND,
			 "%s has no key \"%s\"; `ckpt show --all` lists its keys", name,
			 lookup->key);
}

static int explain_absence(const struct lookup *lookup, bool file_exists, struct error *err)
{
	const struct source *source = lookup->source;
	if (file_exists || !lookup->wanted_file)
		return explain_missing_key(lookup, err);
	struct buffer names = { 0 };
	size_t count = 0;
	for (uint32_t i = 0; i < source->document_count; i++)
		if (source->documents[i].name[0])
			list_file(&names, &count, source->documents[i].name);
	int rc = error_set(err, ERROR_NOT_FOUND, "%s has no tree in a file \"%s\"; %s%s",
			   source->name, lookup->wanted_file,
			   count ? "it has " : "leave out --file", buffer_text(&names));
	buffer_free(&names);
	return rc;
}

static int find_node(struct lookup *lookup, struct error *err)
{
	const struct source *source = lookup->source;
	struct buffer holders = { 0 };
	size_t count = 0;
	bool file_exists = false;
	int rc = 0;
	for (uint32_t i = 0; rc == 0 && i < source->document_count; i++) {
		const struct document *document = &source->documents[i];
		if (!is_wanted(lookup, document))
			continue;
		file_exists = true;
		rc = key_find(document->root, lookup->key, &lookup->node, err);
		if (rc == 0) {
			lookup->file = catalog_file_name(source, document);
			list_file(&holders, &count, document->name);
		} else if (rc == ERROR_NOT_FOUND) {
			rc = 0;
		}
	}
	if (rc == 0 && count > 1)
		rc = error_set(err, ERROR_INVALID,
			       "\"%s\" is in several files; choose with --file: %s", lookup->key,
			       buffer_text(&holders));
	else if (rc == 0 && !count)
		rc = explain_absence(lookup, file_exists, err);
	buffer_free(&holders);
	return rc;
}

static json_t *about_json(const struct lookup *lookup, const struct tensor *tensor)
{
	json_t *json = json_pack("{so so ss}", "key", datum_json_text(lookup->key), "file",
				 datum_json_text(lookup->file), "kind", datum_kind(lookup->node));
	if (tensor) {
		datum_json_set(&json, "dtype", datum_json_text(tensor->dtype));
		datum_json_set(&json, "shape", datum_json_shape(tensor));
	}
	return json;
}

/* The elements are streamed, so the object around them is opened and closed by hand. */
static int print_tensor_json(struct view view, json_t *about, struct error *err)
{
	char *head = json_dumps(about, JSON_ENSURE_ASCII);
	json_decref(about);
	if (!head)
		return error_memory(err);
	head[strlen(head) - 1] = '\0';
	print(STYLE_PLAIN, "%s, \"value\": ", head);
	free(head);
	int rc = array_print_json(view, err);
	if (rc == 0)
		print_line(", \"bytes_read\": %llu}",
			   (unsigned long long)source_bytes_read(view.source));
	return rc;
}

static int cat_stats(struct invocation *call, const struct lookup *lookup, struct view view,
		     struct error *err)
{
	int rc = view_check_size(view.tensor, err);
	if (rc < 0)
		return rc;
	if (call->json) {
		json_t *about = about_json(lookup, view.tensor);
		return about ? stats_print(view, about, err) : error_memory(err);
	}
	struct buffer shape = { 0 };
	shape_spell(view.tensor->dims, view.tensor->shape, &shape);
	print_line("%s %s", view.tensor->dtype, buffer_text(&shape));
	buffer_free(&shape);
	return stats_print(view, NULL, err);
}

static int cat_tensor(struct invocation *call, const struct lookup *lookup, struct error *err)
{
	struct view view = { lookup->source, lookup->node->tensor };
	const char *slice = option_value(call, "slice");
	if (slice && slice_apply(view.tensor, slice, &call->arena, &view.tensor, err) < 0)
		return error_prefix(err, "%s", lookup->key[0] ? lookup->key : lookup->source->name);
	if (option_given(call, "raw"))
		return array_write_raw(view, err);
	if (option_given(call, "npy"))
		return array_write_npy(view, err);
	if (option_given(call, "stats"))
		return cat_stats(call, lookup, view, err);
	if (call->json)
		return print_tensor_json(view, about_json(lookup, view.tensor), err);
	return array_print(view, slice || option_given(call, "all"), err);
}

static int write_scalar(const struct lookup *lookup, struct error *err)
{
	const struct node *node = lookup->node;
	switch (node->kind) {
	case NODE_BOOL:
		return print_bytes(&node->integer, 1, err);
	case NODE_INT:
		return print_bytes(&node->integer, sizeof node->integer, err);
	case NODE_FLOAT:
		return print_bytes(&node->number.real, sizeof node->number.real, err);
	case NODE_COMPLEX:
		return print_bytes(&node->number, sizeof node->number, err);
	case NODE_STRING:
	case NODE_BYTES:
		return print_bytes(node->text.bytes, node->text.size, err);
	default:
		return error_set(err, ERROR_INVALID, "\"%s\" (%s) has no raw form; leave out --raw",
				 lookup->key, datum_kind(node));
	}
}

static void print_value(const struct node *node)
{
	struct buffer text = { 0 };
	if (datum_is_leaf(node) || node->kind == NODE_CODE) {
		datum_text(node, SIZE_MAX, &text);
		print_line("%s", buffer_text(&text));
	}
	uint32_t index = 0;
	for (const struct node *child = datum_is_leaf(node) ? NULL : node->children.first; child;
	     child = child->next) {
		text.size = 0;
		key_component(child, index++, &text);
		buffer_printf(&text, ": ");
		datum_text(child, SIZE_MAX, &text);
		print_line("%s", buffer_text(&text));
	}
	buffer_free(&text);
}

static int cat_value(struct invocation *call, const struct lookup *lookup, struct error *err)
{
	static const char *const tensor_options[] = { "slice", "npy", "stats" };
	for (size_t i = 0; i < sizeof tensor_options / sizeof *tensor_options; i++)
		if (option_given(call, tensor_options[i]))
			return error_set(err, ERROR_INVALID,
					 "--%s needs a tensor, but the kind of \"%s\" is %s",
					 tensor_options[i], lookup->key, datum_kind(lookup->node));
	if (option_given(call, "raw"))
		return write_scalar(lookup, err);
	if (call->json) {
		json_t *json = about_json(lookup, NULL);
		datum_json_set(&json, "value", datum_json(lookup->node));
		return print_json(json, err);
	}
	print_value(lookup->node);
	return 0;
}

static int check_options(const struct invocation *call, struct error *err)
{
	int binary = option_given(call, "raw") + option_given(call, "npy");
	if (binary + option_given(call, "stats") > 1)
		return usage_error(call, err, "give only one of --raw, --npy and --stats");
	if (binary && call->json)
		return usage_error(call, err, "--raw and --npy write bytes, not JSON");
	if (binary && terminal_columns(stdout))
		return usage_error(call, err,
				   "--raw and --npy write bytes; send them to a file or a pipe");
	return 0;
}

static int cat_run(struct invocation *call, struct error *err)
{
	struct lookup lookup = { .key = call->operand_count > 1 ? call->operands[1] : "",
				 .wanted_file = option_value(call, "file") };
	int rc = check_options(call, err);
	if (rc == 0)
		rc = src_open(call, call->operands[0], &lookup.source, err);
	if (rc == 0)
		rc = source_parse(lookup.source, err);
	if (rc == 0)
		rc = catalog_check(lookup.source, lookup.wanted_file, err);
	if (rc == 0)
		rc = find_node(&lookup, err);
	if (rc == 0 && lookup.node)
		rc = lookup.node->kind == NODE_TENSOR ? cat_tensor(call, &lookup, err)
						      : cat_value(call, &lookup, err);
	source_close(lookup.source);
	return rc;
}

const struct command cat_command = {
	.name = "cat",
	.operands = "SRC [KEY]",
	.operands_min = 1,
	.operands_max = 2,
	.summary = "print a value, a slice of a tensor, or its statistics",
	.description =
		"KEY is the path through the tree, joined with dots, or a JSON array where dots\n"
		"are ambiguous. Without it, the root: the array of an npy file.",
	.examples = "ckpt cat gpt optimizer.param_groups.0.lr\n"
		    "ckpt cat ./model.pt model.head.weight --slice 0:2,-4:\n"
		    "ckpt cat gpt@best model.head.weight --npy > head.npy",
	.options =
		(const struct option_spec[]){
			{ "file", "NAME", "look only in this file of a folder", false },
			{ "slice", "SLICE", "a part of the tensor, as Python writes it: 0:2,::4,-1",
			  false },
			{ "all", NULL, "print every element of a large tensor", false },
			{ "raw", NULL, "write row-major little-endian elements", false },
			{ "npy", NULL, "write a NumPy file", false },
			{ "stats", NULL, "print statistics and a histogram", false },
			{ 0 },
		},
	.run = cat_run,
};
