/* A blend is a stream of bytes, made of texts and of row-major tensors, and is read in bounded
 * memory. A tensor of floats is the weighted mean of a tensor from each source: summed in doubles,
 * in the order of the sources, and rounded once. So a cast is a blend of one source. Any other
 * tensor is copied from the lead source. */
#pragma once

#include "client/tensor/tensor_read.h"
#include "proto/dtype.h"

struct blend_source {
	struct source *source;
	double weight;

	struct buffer reads; /* private: struct tensor_read, of the tensors that are computed */
	struct tensor_cursor cursor;
};

/* Set the first three fields, zero the rest, and add the items in order. */
struct blend {
	struct blend_source *sources;
	size_t source_count, lead;
	const char *overflowed; /* the first tensor with a value that is too large for its dtype */

	/* The rest is private. */
	struct buffer items, copies, parts;
	struct tensor_cursor copy_cursor;
	size_t next_item;
	uint64_t done_elements; /* of that item */
	double *sums;
	uint8_t *in, *out;
	size_t out_bytes, given_bytes;
};

/* The text must outlive the blend. Running out of memory is reported by blend_read. */
void blend_add_text(struct blend *blend, const void *text, size_t size);

/* A tensor of the lead source, as it is. */
void blend_add_copy(struct blend *blend, const struct tensor *tensor);

/* `tensors` has one for each source, all of one dtype and shape. `cast` is the dtype that real
 * floats get, or NULL to keep theirs. */
void blend_add_tensor(struct blend *blend, const char *name, const struct tensor *const *tensors,
		      const struct dtype *cast);

/* Whether tensors like this one have a mean: they hold real or complex floats. */
bool blend_averages(const struct tensor *tensor);

/* Gives the next `size` bytes. `offset` is how many came before, or 0 to begin again. */
int blend_read(struct blend *blend, uint64_t offset, uint8_t *out, uint64_t size,
	       struct error *err);
void blend_free(struct blend *blend);
