/* The tensors of a source as a safetensors file: their names, its header, and their order in it.
 *
 * Any tree can be written. A tensor is named by its key, after its document's name if another
 * document has that key too, and with "#2" added if the name is still taken. A tie becomes a copy.
 * A dtype that the format lacks becomes uint8 with one more dimension. */
#pragma once

#include "client/files/selection.h"
#include "client/tensor/tensor_read.h"

struct export_entry {
	const struct node *node;
	const struct document *document;
	const char *name;
};

struct export_plan {
	struct arena arena;
	struct buffer entries; /* struct export_entry, in the order of key_walk */
	size_t count;
	struct buffer header;
	struct tensor_read *reads; /* in the order of their bytes, which follow the header */
	uint64_t data_bytes;
	uint64_t renamed_count, untyped_count;
};

/* Fills a zeroed plan from a parsed source. Reads no tensor. */
int export_plan_make(const struct source *source, struct selection *selection,
		     struct export_plan *plan, struct error *err);
void export_plan_free(struct export_plan *plan);
