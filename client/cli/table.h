/* Tables on stdout, aligned by display width. Cells are added row by row, and are escaped. */
#pragma once

#include "client/cli/output.h"
#include "proto/buffer.h"

/* A zeroed table is empty. */
struct table {
	struct buffer columns;
	struct buffer cells;
	struct buffer text;
	bool keeps_empty_columns;
};

enum align {
	ALIGN_LEFT,
	ALIGN_RIGHT,
};

/* All columns come before the first cell. If every heading is "", no heading row is printed. A
 * column whose cells are all empty is left out, unless the table keeps such columns. */
void table_column(struct table *table, const char *heading, enum align align);

/* Adds a column for each word; ">" aligns that column to the right: "RUN >STEP". */
void table_columns(struct table *table, const char *headings);

void table_cell(struct table *table, enum style style, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/* A plain cell; NULL is an empty one. */
void table_text(struct table *table, const char *text);

/* Cells from JSON: a number, a size in bytes, and strings joined with commas. Each is empty if
 * the value is NULL or of another type. */
void table_integer(struct table *table, const json_t *value);
void table_size(struct table *table, const json_t *value);
void table_list(struct table *table, enum style style, const json_t *strings);

/* Prints the table and frees it. */
int table_print(struct table *table, struct error *err);

/* Appends a bar of `columns` columns, `fraction` of it filled and the rest blank. */
void bar_draw(struct buffer *out, double fraction, size_t columns);

/* Appends one column for each value, from the lowest to the highest; '!' for one not finite. */
void sparkline_draw(struct buffer *out, const double *values, size_t count);
