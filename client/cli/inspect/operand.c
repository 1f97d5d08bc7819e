#include "client/cli/inspect/operand.h"

#include "client/cli/output.h"

#define LEFT_OUT_SHOWN 8

int operand_open(struct invocation *call, const char *src, bool whole, struct catalog *catalog,
		 struct error *err)
{
	struct source *source;
	int rc = src_open(call, src, &source, err);
	if (rc == 0)
		rc = catalog_read(source, catalog, err);
	return rc < 0 || !whole ? rc : operand_check(source, NULL, err);
}

int operand_check(const struct source *source, const char *file, struct error *err)
{
	struct buffer warnings = { 0 };
	int rc = catalog_check(source, file, &warnings, err);
	for (size_t i = 0; i < BUFFER_COUNT(&warnings, const char *); i++)
		print_diagnostic("warning: %s", BUFFER_ITEMS(&warnings, const char *)[i]);
	buffer_free(&warnings);
	return rc;
}

int operand_note_foreign(struct source *source, struct error *err)
{
	for (uint32_t i = 0; i < source->file_count; i++) {
		const char *what;
		if (catalog_foreign_format(source, i, &what, err) < 0)
			return error_code(err);
		if (what)
			print_diagnostic("note: %s is %s, and is not read", source->files[i].name,
					 what);
	}
	return 0;
}

void operand_print_left_out(const json_t *keys)
{
	size_t count = json_array_size(keys);
	for (size_t i = 0; i < count && i < LEFT_OUT_SHOWN; i++)
		print(STYLE_PLAIN, "%s%s",
		      i ? ", " : "Left out: ", json_string_value(json_array_get(keys, i)));
	if (count > LEFT_OUT_SHOWN)
		print(STYLE_PLAIN, " and %zu more", count - LEFT_OUT_SHOWN);
	if (count)
		print_line(".");
}
