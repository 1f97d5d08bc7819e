/* ckpt diff: what was added, removed, renamed and changed between two checkpoints. */
#include "client/cli/field.h"
#include "client/cli/inspect/operand.h"
#include "client/cli/table.h"
#include "client/cli/text.h"
#include "client/inspect/datum.h"
#include "client/inspect/diff/comparison.h"
#include "client/inspect/diff/pairing.h"

#include <string.h>

#define LINES_SHOWN 40 /* of each sort */
#define VALUE_BYTES_SHOWN 40

struct listing {
	struct table table;
	struct buffer text;
	size_t lines_max;
};

/* Adds a row, whose last cell is the text gathered in `listing->text`. */
static void add_line(struct listing *listing, enum style style, const char *what, const char *file,
		     const char *key)
{
	table_cell(&listing->table, style, "%s", what);
	table_cell(&listing->table, STYLE_PLAIN, "%s%s%s", file, file[0] ? ": " : "",
		   key[0] ? key : "(root)");
	table_text(&listing->table, buffer_text(&listing->text));
	listing->text.size = 0;
}

static void add_rest(struct listing *listing, size_t count)
{
	if (count <= listing->lines_max)
		return;
	table_text(&listing->table, NULL);
	table_cell(&listing->table, STYLE_DIM, "(%zu more: --all)", count - listing->lines_max);
	table_text(&listing->table, NULL);
}

static void add_names(struct listing *listing, enum style style, const char *what, json_t *names)
{
	for (size_t i = 0; i < json_array_size(names) && i < listing->lines_max; i++)
		add_line(listing, style, what, "", json_string_value(json_array_get(names, i)));
	add_rest(listing, json_array_size(names));
}

/* Gives {"old prefix*\nnew prefix*": [renames]}, in the order of their first members. */
static json_t *group_renames(json_t *renamed)
{
	json_t *groups = json_object(), *rename;
	struct buffer name = { 0 };
	size_t index;
	json_array_foreach(renamed, index, rename) {
		const char *from = field_text(rename, "from"), *to = field_text(rename, "to");
		size_t from_size, to_size;
		rename_prefixes(from, to, &from_size, &to_size);
		name.size = 0;
		buffer_printf(&name, "%.*s*\n%.*s*", (int)from_size, from, (int)to_size, to);
		if (groups && !json_object_get(groups, buffer_text(&name)))
			datum_json_set(&groups, buffer_text(&name), json_array());
		json_array_append(json_object_get(groups, buffer_text(&name)), rename);
	}
	buffer_free(&name);
	return groups;
}

static void add_renames(struct listing *listing, json_t *renamed)
{
	json_t *groups = group_renames(renamed), *members;
	struct buffer old = { 0 };
	const char *name;
	size_t lines = 0;
	json_object_foreach(groups, name, members) {
		if (lines++ >= listing->lines_max)
			continue;
		const char *from = field_text(json_array_get(members, 0), "from");
		const char *to = field_text(json_array_get(members, 0), "to");
		size_t count = json_array_size(members), from_size = strlen(from),
		       to_size = strlen(to);
		if (count > 1)
			rename_prefixes(from, to, &from_size, &to_size);
		old.size = 0;
		buffer_printf(&old, "%.*s%s", (int)from_size, from, count > 1 ? "*" : "");
		buffer_printf(&listing->text, "-> %.*s", (int)to_size, to);
		if (count > 1)
			buffer_printf(&listing->text, "* (%zu keys)", count);
		add_line(listing, STYLE_CYAN, "renamed", "", buffer_text(&old));
	}
	add_rest(listing, lines);
	buffer_free(&old);
	json_decref(groups);
}

static void spell_value(json_t *value, struct buffer *out)
{
	struct arena arena = { 0 };
	bool is_tensor = json_is_object(value) && json_object_size(value);
	const struct node *node =
		datum_from_json(&arena, is_tensor ? json_object_get(value, "shape") : value);
	if (is_tensor)
		buffer_printf(out, "%s ", field_text(value, "dtype"));
	if (node)
		datum_text(node, VALUE_BYTES_SHOWN, out);
	arena_free(&arena);
}

/* Long lists are cut off, so their first difference is picked out. */
static void spell_both(json_t *before, json_t *after, struct buffer *out)
{
	size_t size = json_array_size(before), index = 0;
	if (size > 4 && size == json_array_size(after)) {
		while (index + 1 < size &&
		       json_equal(json_array_get(before, index), json_array_get(after, index)))
			index++;
		buffer_printf(out, "first at item %zu: ", index);
		before = json_array_get(before, index);
		after = json_array_get(after, index);
	}
	spell_value(before, out);
	buffer_printf(out, " -> ");
	spell_value(after, out);
}

static bool only_moved(const json_t *change)
{
	return strcmp(field_text(change, "change"), "elements") == 0;
}

static void add_change(struct listing *listing, json_t *change)
{
	struct buffer *text = &listing->text;
	json_t *before = json_object_get(change, "before"),
	       *after = json_object_get(change, "after");
	bool one_number = only_moved(change) && field_present(before, "text");
	if (one_number)
		buffer_printf(text, "%s -> %s", field_text(before, "text"),
			      field_text(after, "text"));
	else if (only_moved(change))
		buffer_printf(text, "%lld of %lld elements",
			      field_integer(change, "changed_elements"),
			      field_integer(change, "elements"));
	else if (strcmp(field_text(change, "change"), "bytes") == 0)
		buffer_printf(text, "%lld bytes -> %lld other bytes",
			      field_integer(change, "before"), field_integer(change, "after"));
	else
		spell_both(before, after, text);
	if (!one_number && field_present(change, "max_abs"))
		buffer_printf(text, ", max %.3g, relative %.3g",
			      json_metric_value(json_object_get(change, "max_abs")),
			      json_metric_value(json_object_get(change, "relative")));
	add_line(listing, STYLE_YELLOW, "changed", field_text(change, "file"),
		 field_text(change, "key"));
}

/* In training every tensor moves, and that must not crowd out the other changes. */
static void add_changes(struct listing *listing, json_t *changes, bool moved)
{
	size_t index, lines = 0;
	json_t *change;
	json_array_foreach(changes, index, change)
		if (only_moved(change) == moved && lines++ < listing->lines_max)
			add_change(listing, change);
	add_rest(listing, lines);
}

static void add_versions(struct listing *listing, json_t *versions)
{
	json_t *before = json_object_get(versions, "before"),
	       *after = json_object_get(versions, "after");
	const char *name;
	json_t *version;
	json_object_foreach(before, name, version) {
		if (!field_present(after, name) ||
		    json_equal(version, json_object_get(after, name)))
			continue;
		buffer_printf(&listing->text, "%s -> %s", field_text(before, name),
			      field_text(after, name));
		add_line(listing, STYLE_DIM, "version", "", name);
	}
}

static size_t count_of(const json_t *report, const char *name)
{
	return json_array_size(json_object_get(report, name));
}

static size_t file_differences(const json_t *report)
{
	const json_t *files = json_object_get(report, "files");
	return count_of(files, "added") + count_of(files, "removed") + count_of(files, "changed");
}

static int print_report(const struct invocation *call, json_t *report, struct error *err)
{
	struct listing listing = { .lines_max =
					   option_given(call, "all") ? SIZE_MAX : LINES_SHOWN };
	json_t *files = json_object_get(report, "files");
	for (int column = 0; column < 3; column++)
		table_column(&listing.table, "", ALIGN_LEFT);
	add_versions(&listing, json_object_get(report, "versions"));
	add_renames(&listing, json_object_get(report, "renamed"));
	add_names(&listing, STYLE_RED, "removed", json_object_get(report, "removed"));
	add_names(&listing, STYLE_GREEN, "added", json_object_get(report, "added"));
	add_changes(&listing, json_object_get(report, "changed"), false);
	add_changes(&listing, json_object_get(report, "changed"), true);
	add_names(&listing, STYLE_RED, "file removed", json_object_get(files, "removed"));
	add_names(&listing, STYLE_GREEN, "file added", json_object_get(files, "added"));
	add_names(&listing, STYLE_YELLOW, "file changed", json_object_get(files, "changed"));
	buffer_free(&listing.text);
	int rc = table_print(&listing.table, err);

	print(STYLE_BOLD, "%zu added, %zu removed, %zu renamed, %zu changed, %lld equal",
	      count_of(report, "added"), count_of(report, "removed"), count_of(report, "renamed"),
	      count_of(report, "changed"), field_integer(report, "same"));
	if (file_differences(report))
		print(STYLE_BOLD, "; %zu other file%s", file_differences(report),
		      plural(file_differences(report)));
	print_newline();
	return rc;
}

static int diff_run(struct invocation *call, struct error *err)
{
	struct catalog before = { 0 }, after = { 0 };
	json_t *report = NULL;
	int rc = operand_open(call, call->operands[0], true, &before, err);
	if (rc == 0)
		rc = operand_open(call, call->operands[1], true, &after, err);
	if (rc == 0)
		rc = comparison_make(&before, &after, &report, err);
	catalog_close(&before);
	catalog_close(&after);
	if (rc == 0)
		rc = call->json ? print_json(json_incref(report), err)
				: print_report(call, report, err);
	if (rc == 0 && (count_of(report, "added") || count_of(report, "removed") ||
			count_of(report, "renamed") || count_of(report, "changed") ||
			file_differences(report)))
		rc = COMMAND_FOUND;
	json_decref(report);
	return rc;
}

const struct command diff_command = {
	.name = "diff",
	.operands = "SRC SRC",
	.operands_min = 2,
	.operands_max = 2,
	.summary = "compare two checkpoints, of any formats",
	.description =
		"Lists keys that were added, removed or renamed, and values, shapes and dtypes\n"
		"that changed, with how far each tensor moved. Exits with 1 if there are any.",
	.examples = "ckpt diff gpt@1000 gpt@2000\n"
		    "ckpt diff ./old.pt gpt",
	.options =
		(const struct option_spec[]){
			{ "all", NULL, "list every difference, however many", false },
			{ 0 },
		},
	.run = diff_run,
};
