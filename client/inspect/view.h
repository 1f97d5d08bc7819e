/* A view is a tensor together with the source that holds its bytes. These functions find facts
 * about its elements, from metadata or in one pass with bounded memory. */
#pragma once

#include "client/files/source_files.h"
#include "client/tensor/tensor_read.h"

#include <xxhash.h>

struct view {
	struct source *source;
	const struct tensor *tensor;
};

bool view_same_shape(const struct tensor *a, const struct tensor *b);
bool view_same_dtype(const struct tensor *a, const struct tensor *b);

/* A hash of the dtype and the shape. */
uint64_t view_form(const struct tensor *tensor);

/* Hashes a tensor from the store's digests of its blobs, and reads no element. Equal hashes mean
 * equal tensors. `known` is false if a blob has no digest, as on disk. */
int view_digest(struct view view, XXH128_hash_t *digest, bool *known, struct error *err);

/* Refuses a tensor that is broadcast from few bytes to so many that a pass would not end soon. */
int view_check_size(const struct tensor *tensor, struct error *err);

/* Appends the element of a tensor that has just one, as Python prints it. */
int view_scalar_text(struct view view, struct buffer *out, struct error *err);

struct view_content {
	XXH128_hash_t hash; /* of the dtype, the shape and the elements */
	bool two_valued;    /* a constant or a mask: no three elements differ */
};

int view_read_content(struct view view, struct view_content *content, struct error *err);

/* How many elements are of each sort. All are 0 unless the dtype is a float or a complex one. */
struct census {
	uint64_t nan, infinite, zero, other;
	uint64_t minus_infinite; /* of the infinite ones */
};

/* Counts the elements of the pieces that are present, skipping those in which the store found no
 * divergence. An element that is broadcast counts once. */
int view_take_census(struct view view, struct census *census, struct error *err);
