#include "client/cli/inspect/array.h"

#include "client/cli/output.h"
#include "client/files/tensor_stream.h"
#include "client/inspect/element.h"
#include "proto/limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define ELEMENTS_SHOWN 1000
#define EDGE_ITEMS 3
#define LINE_COLUMNS 100
#define FLUSH_BYTES (64 * KIB)
#define NPY_ALIGNMENT 64

struct printer {
	const struct tensor *tensor;
	const struct dtype *dtype;
	bool json;
	uint64_t
		shape[TENSOR_DIMS_MAX]; /* of what is printed; its middle is cut if it is smaller */
	uint64_t index[TENSOR_DIMS_MAX];
	size_t width, column;
	struct buffer element, text;
};

static void printer_begin(struct printer *printer, const struct tensor *tensor, bool json)
{
	*printer =
		(struct printer){ .tensor = tensor, .dtype = element_dtype(tensor), .json = json };
	for (uint32_t d = 0; d < tensor->dims; d++) {
		printer->shape[d] = tensor->shape[d];
		buffer_u8(&printer->text, '[');
	}
	printer->column = tensor->dims;
}

static int flush(struct printer *printer, struct error *err)
{
	if (printer->text.failed || printer->element.failed)
		return error_memory(err);
	size_t size = printer->text.size;
	printer->text.size = 0;
	return size ? print_bytes(printer->text.data, size, err) : 0;
}

static int printer_end(struct printer *printer, int rc, struct error *err)
{
	if (rc == 0)
		rc = flush(printer, err);
	buffer_free(&printer->text);
	buffer_free(&printer->element);
	return rc;
}

/* Prints the separator between two items of dimension `dim`. */
static void separate(struct printer *printer, uint32_t dim)
{
	uint32_t below = printer->tensor->dims - dim - 1;
	if (printer->json || (!below && printer->column + 2 * printer->width < LINE_COLUMNS)) {
		buffer_printf(&printer->text, ", ");
		printer->column += 2;
		return;
	}
	buffer_printf(&printer->text, ",\n%s%*s", below > 1 ? "\n" : "", (int)dim + 1, "");
	printer->column = printer->tensor->dims;
}

/* Moves to the next index, with the brackets and commas that lie between. */
static void advance(struct printer *printer)
{
	uint32_t dims = printer->tensor->dims, dim = dims;
	for (; dim && ++printer->index[dim - 1] == printer->shape[dim - 1]; dim--) {
		printer->index[dim - 1] = 0;
		buffer_u8(&printer->text, ']');
	}
	if (!dim--)
		return;
	separate(printer, dim);
	if (printer->shape[dim] < printer->tensor->shape[dim] &&
	    printer->index[dim] == printer->shape[dim] / 2) {
		buffer_printf(&printer->text, "...");
		separate(printer, dim);
	}
	while (++dim < dims)
		buffer_u8(&printer->text, '[');
}

static size_t spell(struct printer *printer, const uint8_t *bytes)
{
	printer->element.size = 0;
	element_text(printer->dtype, bytes, printer->tensor->element_size, printer->json,
		     &printer->element);
	return printer->element.size;
}

static int text_sink(void *context, const uint8_t *bytes, size_t size, struct error *err)
{
	struct printer *printer = context;
	int rc = 0;
	for (size_t at = 0; rc == 0 && at < size; at += printer->tensor->element_size) {
		size_t length = spell(printer, bytes + at);
		buffer_printf(&printer->text, "%*s", (int)printer->width,
			      buffer_text(&printer->element));
		printer->column += length > printer->width ? length : printer->width;
		advance(printer);
		if (printer->text.size >= FLUSH_BYTES)
			rc = flush(printer, err);
	}
	return rc;
}

static int stream(struct view view,
		  int (*sink)(void *context, const uint8_t *bytes, size_t size, struct error *err),
		  void *context, struct error *err)
{
	int rc = view_check_size(view.tensor, err);
	if (rc < 0)
		return rc;
	return tensor_stream(view.source, &(struct tensor_read){ .tensor = view.tensor }, sink,
			     context, err);
}

/* Keeps `edge` items at each end of every dimension, and returns how many elements that leaves. */
static uint64_t cut_middles(struct printer *printer, uint64_t edge)
{
	struct tensor shown = *printer->tensor;
	shown.shape = printer->shape;
	for (uint32_t d = 0; d < shown.dims; d++)
		if (shown.shape[d] > 2 * edge)
			shown.shape[d] = 2 * edge;
	return tensor_elements(&shown);
}

static int gather_shown(struct view view, const struct printer *printer, size_t count,
			struct arena *arena, uint8_t **elements, struct error *err)
{
	const struct tensor *tensor = view.tensor;
	uint64_t ones[TENSOR_DIMS_MAX];
	struct tensor_read *reads = arena_array(arena, count, sizeof *reads);
	uint64_t *starts = arena_array(arena, count, (tensor->dims + 1U) * sizeof *starts);
	*elements = arena_array(arena, count, tensor->element_size);
	if (!reads || !starts || !*elements)
		return error_memory(err);
	if (count == tensor_elements(tensor))
		return tensor_read_many(view.source,
					&(struct tensor_read){ .tensor = tensor, .out = *elements },
					1, err);

	for (size_t i = 0; i < count; i++) {
		uint64_t *start = starts + i * tensor->dims, rest = i;
		for (uint32_t d = tensor->dims; d--; rest /= printer->shape[d]) {
			ones[d] = 1;
			start[d] = rest % printer->shape[d];
			if (start[d] >= printer->shape[d] / 2)
				start[d] += tensor->shape[d] - printer->shape[d];
		}
		reads[i] = (struct tensor_read){ tensor, start, ones,
						 *elements + i * tensor->element_size, NULL };
	}
	return tensor_read_many(view.source, reads, count, err);
}

static int print_aligned(struct view view, struct printer *printer, struct error *err)
{
	uint64_t count = tensor_elements(view.tensor);
	for (uint64_t edge = EDGE_ITEMS; edge && count > ELEMENTS_SHOWN; edge--)
		count = cut_middles(printer, edge);
	if (count > ELEMENTS_SHOWN)
		return error_set(
			err, ERROR_INVALID,
			"the tensor has too many dimensions to sum up; use --slice or --all");

	struct arena arena = { 0 };
	size_t size = view.tensor->element_size;
	uint8_t *elements;
	int rc = gather_shown(view, printer, count, &arena, &elements, err);
	for (size_t i = 0; rc == 0 && i < count; i++) {
		size_t width = spell(printer, elements + i * size);
		printer->width = width > printer->width ? width : printer->width;
	}
	if (rc == 0)
		rc = text_sink(printer, elements, count * size, err);
	arena_free(&arena);
	return rc;
}

int array_print(struct view view, bool all, struct error *err)
{
	if (!tensor_bytes(view.tensor))
		return print_bytes("[]\n", 3, err);
	struct printer printer;
	printer_begin(&printer, view.tensor, false);
	int rc = all && tensor_elements(view.tensor) > ELEMENTS_SHOWN
			 ? stream(view, text_sink, &printer, err)
			 : print_aligned(view, &printer, err);
	buffer_u8(&printer.text, '\n');
	return printer_end(&printer, rc, err);
}

int array_print_json(struct view view, struct error *err)
{
	if (!tensor_bytes(view.tensor))
		return print_bytes("[]", 2, err);
	struct printer printer;
	printer_begin(&printer, view.tensor, true);
	return printer_end(&printer, stream(view, text_sink, &printer, err), err);
}

static int raw_sink(void *context, const uint8_t *bytes, size_t size, struct error *err)
{
	(void)context;
	return print_bytes(bytes, size, err);
}

int array_write_raw(struct view view, struct error *err)
{
	return stream(view, raw_sink, NULL, err);
}

/* `context` is the dtype of a real number, or of each half of a complex one. */
static int widening_sink(void *context, const uint8_t *bytes, size_t size, struct error *err)
{
	const struct dtype *dtype = context;
	size_t count = size / dtype->size;
	float *wide = malloc((count + 1) * sizeof *wide);
	if (!wide)
		return error_memory(err);
	for (size_t i = 0; i < count; i++)
		wide[i] = (float)element_number(dtype, bytes + i * dtype->size);
	int rc = print_bytes(wide, count * sizeof *wide, err);
	free(wide);
	return rc;
}

int array_write_npy(struct view view, struct error *err)
{
	static const char letters[] = { [DTYPE_BOOL] = 'b',
					[DTYPE_SIGNED] = 'i',
					[DTYPE_UNSIGNED] = 'u',
					[DTYPE_FLOAT] = 'f',
					[DTYPE_COMPLEX] = 'c' };
	const struct dtype *dtype = element_dtype(view.tensor), *half = dtype_find("float16");
	const struct dtype *narrow = NULL;
	uint32_t size = view.tensor->element_size;
	if (dtype && dtype->class == DTYPE_FLOAT && size < sizeof(float) && dtype != half)
		narrow = dtype;
	else if (dtype && dtype == dtype_find("complex32"))
		narrow = half;
	if (narrow) {
		print_diagnostic("npy has no %s; writing the same values as 32-bit floats",
				 dtype->name);
		size = size / narrow->size * (uint32_t)sizeof(float);
	}

	const struct tensor *tensor = view.tensor;
	int letter = dtype ? letters[dtype->class] : 'V';
	static const char magic[] = "\x93NUMPY\x01\x00??";
	struct buffer header = { 0 };
	buffer_put(&header, magic, sizeof magic - 1);
	buffer_printf(&header, "{'descr': '%c%c%" PRIu32 "', 'fortran_order': False, 'shape': (",
		      size == 1 || letter == 'V' ? '|' : '<', letter, size);
	for (uint32_t d = 0; d < tensor->dims; d++)
		buffer_printf(&header, "%" PRIu64 ", ", tensor->shape[d]);
	buffer_printf(&header, "), }");
	buffer_printf(&header, "%*s\n", (int)(NPY_ALIGNMENT - 1 - header.size % NPY_ALIGNMENT), "");

	uint16_t length = (uint16_t)(header.size - (sizeof magic - 1));
	if (!header.failed)
		memcpy(header.data + sizeof magic - 1 - sizeof length, &length, sizeof length);
	int rc = header.failed ? error_memory(err) : print_bytes(header.data, header.size, err);
	buffer_free(&header);
	return rc < 0 ? rc : stream(view, narrow ? widening_sink : raw_sink, (void *)narrow, err);
}
