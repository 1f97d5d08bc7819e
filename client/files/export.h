/* The tensors of a source as a safetensors file: their names, its header, and their order in it.
 *
 * Any tree can be written. A tensor is named by its key, after its document's name if another
 * document has that key too, and with "#2" added if the name is still taken. A tie becomes a copy.
 * A dtype that the format lacks becomes uint8 with one more dimension. */
#pragma once

#include "client/files/selection.h"
#include "client/tensor/tensor_read.h"
#include "proto/dtype.h"

#define EXPORT_METADATA_NAME "__metadata__"

struct export_entry {
	const struct node *node;
	const struct document *document;
	const char *name;
	uint32_t rank_place;	  /* from 1, among the ranks' own values of one key; else 0 */
	const struct dtype *cast; /* the dtype to write, if it is not the tensor's own */
};

struct export_plan {
	struct arena arena;
	struct buffer entries; /* struct export_entry, in the order of key_walk */
	size_t count;
	struct buffer header;
	struct tensor_read *reads; /* in the order of their bytes, which follow the header */
	uint64_t data_bytes;
	uint64_t renamed_count; /* names that got "#2" or the like */
};

/* Fills a zeroed plan from a parsed source. Reads no tensor. */
int export_plan_make(const struct source *source, struct selection *selection,
		     struct export_plan *plan, struct error *err);
void export_plan_free(struct export_plan *plan);

/* The steps of export_plan_make, for a caller that changes the entries between them. The first
 * lists the selected tensors, named by their keys, and the second makes those names distinct. */
int export_gather(const struct source *source, struct selection *selection,
		  struct export_plan *plan, struct error *err);
int export_name(struct export_plan *plan, struct error *err);

/* Writes the header of a file of those entries into an empty buffer. `order`, which has room for
 * `count`, gets the entries in the order of their bytes, and `data_bytes` their size. */
int export_header_write(const struct source *source, const struct export_entry *entries,
			size_t count, struct buffer *header, const struct export_entry **order,
			uint64_t *data_bytes, struct error *err);

/* How many tensors are written as bytes, since the format lacks their dtype. */
uint64_t export_untyped_count(const struct export_plan *plan);

/* The entry's tensor, with the dtype that it is written in. It is not for reading. */
struct tensor export_entry_tensor(const struct export_entry *entry);
