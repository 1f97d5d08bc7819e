/* What PyTorch's formats share. */
#pragma once

#include "client/formats/pickle/pickle_tree.h"

/* A storage as a pickle names it. */
struct torch_storage_id {
	const char *key;
	struct element element;
	struct value *device;
	uint64_t size_bytes;
	uint64_t view_offset; /* in elements; only before PyTorch 0.4 */
};

/* False unless the value is the persistent id of a storage. */
bool torch_storage_id(const struct value *value, struct torch_storage_id *id);

/* False unless the value is a global such as torch.float32. */
bool torch_dtype(const struct value *value, struct element *element);

/* A tensor that views a blob. `offset` and `strides` count elements. */
struct node *torch_view(struct scan *scan, struct element element, uint32_t blob, uint64_t offset,
			const struct shape *shape, const uint64_t *strides,
			const char *storage_name);

void torch_records_sort(struct torch_records *records);
struct torch_record *torch_records_find(const struct torch_records *records, const char *key);

/* Reads an archive that is a range of a file. Leaves `*root` NULL for a zip of something else. */
int torch_zip_read(struct scan *scan, const struct storage *span, struct node **root);

/* Reads the pickles of a legacy file, and finds its storages. The records live in the pool.
 * `*size` is the number of bytes that all of it takes. */
int torch_legacy_parse(struct value_pool *pool, struct pickle *pickle,
		       struct torch_records *records, uint64_t *size);
