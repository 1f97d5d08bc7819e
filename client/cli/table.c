#include "client/cli/table.h"

#include "client/cli/text.h"
#include "proto/quantity.h"

#include <math.h>
#include <string.h>

#define COLUMN_GAP 2

/* A wider cell pushes the rest of its own row aside, so one long name cannot spoil every row. */
#define COLUMN_WIDTH_MAX 72

struct cell {
	size_t offset; /* in the table's text */
	size_t width;
	enum style style;
};

struct column {
	struct cell heading;
	enum align align;
	size_t width;
	bool used;
};

/* Ends the text that was appended from `offset` on. */
static struct cell cell_finish(struct table *table, size_t offset, enum style style)
{
	buffer_u8(&table->text, 0);
	size_t width = table->text.failed ? 0 : text_width((char *)table->text.data + offset);
	return (struct cell){ .offset = offset, .width = width, .style = style };
}

static void column_add(struct table *table, const char *heading, size_t size, enum align align)
{
	size_t offset = table->text.size;
	text_escape(&table->text, heading, size);
	struct column column = {
		.heading = cell_finish(table, offset, STYLE_BOLD),
		.align = align,
		.used = table->keeps_empty_columns,
	};
	buffer_put(&table->columns, &column, sizeof(column));
}

void table_column(struct table *table, const char *heading, enum align align)
{
	column_add(table, heading, strlen(heading), align);
}

void table_columns(struct table *table, const char *headings)
{
	while (*headings) {
		bool right = *headings == '>';
		size_t size = strcspn(headings, " ");
		column_add(table, headings + right, size - right, right ? ALIGN_RIGHT : ALIGN_LEFT);
		headings += size + (headings[size] == ' ');
	}
}

void table_cell(struct table *table, enum style style, const char *format, ...)
{
	size_t offset = table->text.size;
	va_list arguments;
	va_start(arguments, format);
	text_escape_format(&table->text, format, arguments);
	va_end(arguments);
	struct cell cell = cell_finish(table, offset, style);
	buffer_put(&table->cells, &cell, sizeof(cell));
}

void table_text(struct table *table, const char *text)
{
	table_cell(table, STYLE_PLAIN, "%s", text ? text : "");
}

void table_integer(struct table *table, const json_t *value)
{
	if (json_is_integer(value))
		table_cell(table, STYLE_PLAIN, "%lld", json_integer_value(value));
	else
		table_text(table, NULL);
}

void table_size(struct table *table, const json_t *value)
{
	table_text(table, json_is_integer(value) ? size_text(json_integer_value(value)).text : "");
}

void table_list(struct table *table, enum style style, const json_t *strings)
{
	struct buffer text = { 0 };
	size_t index;
	json_t *string;
	json_array_foreach(strings, index, string)
		if (json_is_string(string))
			buffer_printf(&text, "%s%s", index ? ", " : "", json_string_value(string));
	table->text.failed |= text.failed;
	table_cell(table, style, "%s", buffer_text(&text));
	buffer_free(&text);
}

static void column_fit(struct column *column, const struct cell *cell)
{
	if (cell->width > column->width && cell->width <= COLUMN_WIDTH_MAX)
		column->width = cell->width;
}

/* `gap` counts blanks that are printed only once text follows, so that no line ends in any. */
static void cell_print(const struct table *table, const struct column *column,
		       const struct cell *cell, size_t *gap)
{
	if (!column->used)
		return;
	const char *text = (char *)table->text.data + cell->offset;
	size_t slack = column->width > cell->width ? column->width - cell->width : 0;
	if (column->align == ALIGN_RIGHT)
		*gap += slack;
	if (*text) {
		print(STYLE_PLAIN, "%*s", (int)*gap, "");
		print(cell->style, "%s", text);
		*gap = 0;
	}
	*gap += COLUMN_GAP + (column->align == ALIGN_LEFT ? slack : 0);
}

static void table_free(struct table *table)
{
	buffer_free(&table->columns);
	buffer_free(&table->cells);
	buffer_free(&table->text);
}

int table_print(struct table *table, struct error *err)
{
	if (table->columns.failed || table->cells.failed || table->text.failed) {
		table_free(table);
		return error_memory(err);
	}
	struct column *columns = BUFFER_ITEMS(&table->columns, struct column);
	const struct cell *cells = BUFFER_ITEMS(&table->cells, struct cell);
	size_t column_count = BUFFER_COUNT(&table->columns, struct column);
	size_t cell_count = column_count ? BUFFER_COUNT(&table->cells, struct cell) : 0;

	for (size_t i = 0; i < cell_count; i++) {
		column_fit(&columns[i % column_count], &cells[i]);
		columns[i % column_count].used |= table->text.data[cells[i].offset] != 0;
	}
	size_t gap = 0;
	bool printed = false;
	for (size_t i = 0; i < column_count; i++) {
		column_fit(&columns[i], &columns[i].heading);
		cell_print(table, &columns[i], &columns[i].heading, &gap);
		printed |= columns[i].used && columns[i].heading.width > 0;
	}
	if (printed)
		print_newline();
	gap = 0;
	for (size_t i = 0; i < cell_count; i++) {
		cell_print(table, &columns[i % column_count], &cells[i], &gap);
		if ((i + 1) % column_count == 0 || i + 1 == cell_count) {
			print_newline();
			gap = 0;
		}
	}
	table_free(table);
	return 0;
}

void bar_draw(struct buffer *out, double fraction, size_t columns)
{
	static const char *const blocks[] = { " ", "▏", "▎", "▍", "▌", "▋", "▊", "▉", "█" };
	size_t eighths = fraction > 0 ? (size_t)lround(fmin(fraction, 1) * 8 * columns) : 0;
	for (size_t i = 0; i < columns; i++) {
		size_t here = eighths < 8 ? eighths : 8;
		buffer_printf(out, "%s", blocks[here]);
		eighths -= here;
	}
}

void sparkline_draw(struct buffer *out, const double *values, size_t count)
{
	static const char *const blocks[] = { "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" };
	double low = INFINITY, high = -INFINITY;
	for (size_t i = 0; i < count; i++) {
		if (isfinite(values[i])) {
			low = fmin(low, values[i]);
			high = fmax(high, values[i]);
		}
	}
	double half_range = high / 2 - low / 2; /* the whole range could overflow */
	for (size_t i = 0; i < count; i++) {
		double height = half_range > 0 ? (values[i] / 2 - low / 2) / half_range : 0;
		buffer_printf(out, "%s", isfinite(values[i]) ? blocks[lround(height * 7)] : "!");
	}
}
