/* ckpt sql: a read-only query, as a table, JSON or CSV. */
#include "client/cli/request.h"
#include "client/cli/table.h"
#include "client/cli/text.h"

#include <stdlib.h>
#include <string.h>

/* Appends nothing for NULL. */
static void value_format(struct buffer *out, const json_t *value)
{
	if (json_is_string(value))
		buffer_put(out, json_string_value(value), json_string_length(value));
	else if (json_is_integer(value))
		buffer_printf(out, "%lld", json_integer_value(value));
	else if (json_is_real(value))
		buffer_printf(out, "%s", number_text(json_real_value(value)).text);
}

static bool column_is_numeric(const json_t *rows, size_t column)
{
	size_t index;
	json_t *row;
	json_array_foreach(rows, index, row)
		if (json_is_string(json_array_get(row, column)))
			return false;
	return true;
}

static int rows_print_table(const json_t *columns, const json_t *rows, struct error *err)
{
	struct table table = { .keeps_empty_columns = true };
	struct buffer text = { 0 };
	size_t row_index, index;
	json_t *row, *value;
	json_array_foreach(columns, index, value)
		table_column(&table, json_string_value(value),
			     column_is_numeric(rows, index) ? ALIGN_RIGHT : ALIGN_LEFT);
	json_array_foreach(rows, row_index, row) {
		json_array_foreach(row, index, value) {
			text.size = 0;
			value_format(&text, value);
			if (json_is_null(value))
				table_cell(&table, STYLE_DIM, "NULL");
			else
				table_text(&table, buffer_text(&text));
		}
	}
	table.text.failed |= text.failed;
	buffer_free(&text);
	return table_print(&table, err);
}

/* Whether a spreadsheet would run the text. One that is wholly a number, such as "-1", is safe. */
static bool is_formula(const char *text, size_t size)
{
	const char *start = text + strspn(text, " ");
	char *end;
	strtod(start, &end);
	return *start && strchr("=+-@\t\r\n", *start) && (end != text + size || *start < ' ');
}

/* RFC 4180. Empty text is quoted, which tells it from NULL, and so are the separators of other
 * locales. An apostrophe makes a spreadsheet take a formula as text. */
static void csv_field(struct buffer *out, const json_t *value)
{
	const char *text = json_string_value(value);
	size_t size = json_string_length(value);
	bool formula = text && is_formula(text, size);
	if (!text || (size > 0 && !formula && strcspn(text, ",;\t\"\r\n") == size)) {
		value_format(out, value);
		return;
	}
	buffer_u8(out, '"');
	if (formula)
		buffer_u8(out, '\'');
	for (size_t i = 0; i < size; i++) {
		if (text[i] == '"')
			buffer_u8(out, '"');
		buffer_u8(out, text[i]);
	}
	buffer_u8(out, '"');
}

static int rows_print_csv(const json_t *columns, const json_t *rows, struct error *err)
{
	struct buffer line = { 0 };
	for (size_t i = 0; i <= json_array_size(rows) && !line.failed; i++) {
		const json_t *row = i == 0 ? columns : json_array_get(rows, i - 1);
		size_t index;
		json_t *value;
		line.size = 0;
		json_array_foreach(row, index, value) {
			if (index > 0)
				buffer_u8(&line, ',');
			csv_field(&line, value);
		}
		print_exact((char *)line.data, line.size);
		print_newline();
	}
	int rc = line.failed ? error_memory(err) : 0;
	buffer_free(&line);
	return rc;
}

/* A join may give two columns one name; the later becomes "name:2". NULL if memory runs out. */
static json_t *row_object(const json_t *columns, const json_t *row)
{
	json_t *object = json_object(), *column;
	struct buffer key = { 0 };
	size_t index;
	json_array_foreach(columns, index, column) {
		key.size = 0;
		value_format(&key, column);
		for (size_t n = 2; !key.failed && json_object_get(object, buffer_text(&key)); n++) {
			key.size = json_string_length(column);
			buffer_printf(&key, ":%zu", n);
		}
		key.failed |=
			json_object_set(object, buffer_text(&key), json_array_get(row, index)) < 0;
	}
	if (key.failed) {
		json_decref(object);
		object = NULL;
	}
	buffer_free(&key);
	return object;
}

static int rows_print_json(const json_t *columns, json_t *rows, struct error *err)
{
	size_t index;
	json_t *row;
	json_array_foreach(rows, index, row)
		if (json_array_set_new(rows, index, row_object(columns, row)) < 0)
			return error_memory(err);
	return print_json(json_incref(rows), err);
}

static int sql_run(struct invocation *call, struct error *err)
{
	json_t *reply;
	if (options_exclusive(call, "json", "csv", err) < 0)
		return error_code(err);
	if (request_call(call,
			 json_pack("{ssso}", "op", "sql", "query", json_text(call->operands[0])),
			 &reply, err) < 0) {
		/* The help lists the views and their columns. */
		if (strncmp(err->message, "SQL", 3) == 0 && err->code == ERROR_INVALID)
			usage_hint(call, err);
		return error_code(err);
	}
	json_t *columns = json_object_get(reply, "columns"), *rows = json_object_get(reply, "rows");
	int rc = call->json		     ? rows_print_json(columns, rows, err)
		 : option_given(call, "csv") ? rows_print_csv(columns, rows, err)
					     : rows_print_table(columns, rows, err);
	json_decref(reply);
	return rc;
}

const struct command sql_command = {
	.name = "sql",
	.operands = "QUERY",
	.operands_min = 1,
	.operands_max = 1,
	.summary = "query runs, checkpoints, metrics and tags",
	.description =
		"One SQLite SELECT over a snapshot of the runs that you can see:\n"
		"\n"
		"  runs         run, owner, uid, checkpoints, newest_step, last_saved,\n"
		"               logical_bytes, policy, mirror, unmirrored, unmirrored_since\n"
		"  checkpoints  run, owner, uid, id, step, time, uuid, kind, complete, healthy,\n"
		"               damaged, nan_count, superseded, thinned, ranks, logical_bytes,\n"
		"               host, meta, abandoned, mirrored\n"
		"  metrics      run, owner, id, step, name, value\n"
		"  tags         run, owner, id, step, tag",
	.examples = "ckpt sql 'SELECT owner, sum(logical_bytes) FROM runs GROUP BY owner'\n"
		    "ckpt sql \"SELECT step, value FROM metrics WHERE name = 'val_loss'\" --csv",
	.options =
		(const struct option_spec[]){
			{ "csv", NULL, "print CSV, with a line of headings", false },
			{ 0 },
		},
	.run = sql_run,
};
