#include "client/inspect/api.h"

#include "client/files/saved_folder.h"
#include "client/inspect/datum.h"
#include "client/inspect/diff/comparison.h"
#include "client/inspect/doctor/doctor.h"
#include "client/inspect/report/lookup.h"
#include "client/inspect/report/usage.h"
#include "client/inspect/src.h"
#include "proto/quantity.h"

#include <stdio.h>
#include <string.h>

#define VALUE_BYTES_SHOWN 60
#define USAGE_DEPTH 2

/* A binding has no --owner, so "@USER/RUN" is how it names another user's run. */
static int named_open(ckpt_client *client, const char *src, struct source **source,
		      struct error *err)
{
	char owner[256] = "*";
	const char *slash = *src == '@' ? strchr(src, '/') : NULL;
	if (slash)
		snprintf(owner, sizeof owner, "%.*s", (int)(slash - src - 1), src + 1);
	return src_resolve(client, slash ? slash + 1 : src, (struct source_ref){ .owner = owner },
			   source, err);
}

int inspect_open(ckpt_client *client, const char *src, struct source **source, struct error *err)
{
	struct source *opened = NULL;
	int rc = named_open(client, src, &opened, err);
	if (rc == 0 && (rc = source_parse(opened, err)) == 0)
		rc = saved_folder_unfold(opened, err);
	if (rc < 0)
		source_close(opened);
	else
		*source = opened;
	return rc;
}

static int json_give(int rc, json_t *report, char **json, struct error *err)
{
	if (rc == 0 && !(*json = json_dumps(report, JSON_COMPACT)))
		rc = error_memory(err);
	json_decref(report);
	return rc;
}

static const char *tree_name(const struct document *document)
{
	return document->set ? document->set : document->name;
}

/* The JSON files beside a model, and the recipe of a file, are no part of the state. */
static bool is_listed(const struct catalog *catalog, const struct leaf *leaf)
{
	if (document_is_json(leaf->document))
		return !catalog_holds_state(catalog->source);
	return !saved_folder_is_recipe_key(leaf->key);
}

static json_t *keys_json(const struct catalog *catalog)
{
	/* By key: the document that has it, or null if several do. */
	json_t *owners = json_object(), *keys = json_array();
	catalog_foreach(leaf, catalog) {
		const json_t *owner = json_object_get(owners, leaf->key);
		json_int_t own = leaf->document - catalog->source->documents;
		bool is_shared = owner && (json_is_null(owner) || json_integer_value(owner) != own);
		json_object_set_new_nocheck(owners, leaf->key,
					    is_shared ? json_null() : json_integer(own));
	}

	struct buffer key = { 0 }, text = { 0 };
	catalog_foreach(leaf, catalog) {
		if (!is_listed(catalog, leaf))
			continue;
		bool has_file = catalog->many_trees && *tree_name(leaf->document) &&
				(!*leaf->key || json_is_null(json_object_get(owners, leaf->key)));
		key.size = text.size = 0;
		buffer_printf(&key, "%s%s%s", has_file ? tree_name(leaf->document) : "",
			      has_file && *leaf->key ? "." : "", leaf->key);
		datum_text(leaf->node, VALUE_BYTES_SHOWN, &text);
		json_t *size = leaf->tensor ? json_integer(bytes_add(0, tensor_bytes(leaf->tensor)))
					    : json_null();
		datum_json_append(&keys,
				  json_pack("{so so so}", "key", datum_json_text(buffer_text(&key)),
					    "text", datum_json_text(buffer_text(&text)), "bytes",
					    size));
	}
	if (!owners || key.failed || text.failed)
		datum_json_append(&keys, NULL);
	buffer_free(&key);
	buffer_free(&text);
	json_decref(owners);
	return keys;
}

int inspect_keys(struct source *source, char **json, struct error *err)
{
	struct catalog catalog = { 0 };
	struct node *root;
	json_t *report = NULL;
	int rc = source_root(source, &root, err);
	if (rc == 0 && (rc = catalog_read(source, &catalog, err)) == 0) {
		json_t *problems = json_array();
		for (uint32_t i = 0; i < source->problem_count; i++)
			datum_json_append(&problems, datum_json_text(source->problems[i].message));
		report = json_pack("{so so so}", "source", datum_json_text(source->name), "keys",
				   keys_json(&catalog), "problems", problems);
	}
	catalog.source = NULL; /* it stays the caller's */
	catalog_close(&catalog);
	return json_give(rc, report, json, err);
}

int inspect_lookup(struct source *source, const char *key, const ckpt_node **node,
		   const ckpt_node **tree, struct error *err)
{
	struct lookup lookup = { source, .key = key };
	for (uint32_t i = 0; source->document_count > 1 && i < source->document_count; i++) {
		const char *name = tree_name(&source->documents[i]);
		size_t size = strlen(name);
		if (size && strncmp(key, name, size) == 0 && (!key[size] || key[size] == '.'))
			lookup = (struct lookup){ source, key + size + (key[size] == '.'),
						  .wanted_file = name };
	}
	/* A key may merely begin as the name of a file does. */
	int rc = lookup_find(&lookup, err);
	struct lookup anywhere = { source, .key = key };
	struct error ignored;
	if (rc == ERROR_NOT_FOUND && lookup.wanted_file && lookup_find(&anywhere, &ignored) == 0)
		lookup = anywhere;
	else if (rc < 0)
		return rc;
	*node = (const ckpt_node *)lookup.node;
	*tree = (const ckpt_node *)lookup.document->root;
	return 0;
}

/* As the command line opens a SRC. With `whole`, a damaged file is a failure. */
static int catalog_open(ckpt_client *client, const char *src, bool whole, struct catalog *catalog,
			struct error *err)
{
	struct source *source;
	struct buffer warnings = { 0 };
	int rc = named_open(client, src, &source, err);
	if (rc == 0 && (rc = catalog_read(source, catalog, err)) == 0 && whole)
		rc = catalog_check(source, NULL, &warnings, err);
	buffer_free(&warnings);
	return rc;
}

int ckpt_inspect(ckpt_client *client, const char *command, const char *const *sources, size_t count,
		 char **json)
{
	struct error *err = api_error();
	bool is_null = !client || !command || !json || (count && !sources);
	for (size_t i = 0; !is_null && i < count; i++)
		is_null = !sources[i];
	if (is_null)
		return error_set(err, ERROR_INVALID, "ckpt_inspect: a required argument is NULL");

	struct catalog first = { 0 }, second = { 0 };
	json_t *report = NULL;
	uint64_t tree_bytes;
	int rc;
	if (strcmp(command, "ls") == 0 && count == 0) {
		rc = client_collect(client, json_pack("{ss ss}", "op", "runs", "owner", "*"),
				    client_deadline(client, 0), &report, err);
	} else if (strcmp(command, "du") == 0 && count == 0) {
		rc = usage_of_store(client, "*", &report, err);
	} else if (strcmp(command, "du") == 0 && count == 1) {
		if ((rc = catalog_open(client, *sources, true, &first, err)) == 0)
			rc = usage_of_source(&first, USAGE_DEPTH, &report, &tree_bytes, err);
		if (rc == 0 && first.source->info && !strchr(*sources + 1, '@'))
			rc = usage_add_run(client, first.source->info, report, err);
	} else if (strcmp(command, "doctor") == 0 && count == 1) {
		rc = catalog_open(client, *sources, false, &first, err) < 0
			     ? doctor_explain_failure(&report, err)
			     : doctor_examine(&first, client, &report, err);
	} else if (strcmp(command, "diff") == 0 && count == 2) {
		if ((rc = catalog_open(client, sources[0], true, &first, err)) == 0 &&
		    (rc = catalog_open(client, sources[1], true, &second, err)) == 0)
			rc = comparison_make(&first, &second, &report, err);
	} else {
		rc = error_set(err, ERROR_INVALID,
			       "ckpt_inspect has no \"%s\" of %zu sources; it has ls, du, doctor "
			       "and diff",
			       command, count);
	}
	catalog_close(&first);
	catalog_close(&second);
	return json_give(rc, report, json, err);
}
