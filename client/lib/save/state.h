/* A state is the tree that a caller builds in order to save it. Its tensors point at the
 * caller's arrays. state.c makes the nodes, state_array.c checks the arrays, state_attach.c
 * joins the nodes into a tree of bounded depth, and state_save.c copies the arrays to the
 * daemon. One thread uses a state at a time. */
#pragma once

#include "client/lib/core/api.h"
#include "client/tensor/strided.h"
#include "proto/layout.h"

/* One of the caller's arrays, which is one piece of a tensor. Tied nodes share it. */
struct state_array {
	struct tensor *tensor;
	uint32_t piece;
	struct state_array *next; /* the tensor's next piece, or NULL */
	const uint8_t *data;
	const int64_t *strides; /* NULL: row-major */
	uint64_t size_bytes;
	bool cuda;
	void *cuda_stream;
	const char *key;  /* of the node that last gave it a blob */
	uint64_t edition; /* the state's edition at that time */
};

/* What a ckpt_node of a state points at. */
struct state_node {
	struct node node;
	const ckpt_state *state;
	struct state_node *parent;
	struct state_array *array;
	uint16_t height;
	bool aside;	 /* it is a key or a dict of notes, where walks do not go */
	bool has_tensor; /* at or below it */
};

struct ckpt_state {
	struct layout layout; /* its arena owns the nodes; the rest is set by state_place */
	struct error failure;
	uint64_t edition; /* counts changes to the tree */
	const char *last_type, *last_dtype;

	/* Running totals, so that building stops at a limit and not when memory runs out. */
	uint64_t node_count, array_count, text_bytes;

	/* The children with plain string keys, hashed by parent and name. */
	struct state_node **named;
	size_t named_count, named_capacity;

	uint64_t placed_edition;
	struct buffer blobs;  /* of struct blob */
	struct buffer arrays; /* of struct state_array *, one for each blob */
	const void *device_pointer;
};

static inline struct strided state_array_form(const struct state_array *array)
{
	const struct tensor *tensor = array->tensor;
	return (struct strided){ tensor->element_size, tensor->dims,
				 tensor->pieces[array->piece].shape };
}

/* Records `cause` as the state's failure, unless it has one. The message names the key of `name`
 * under `parent`; either may be NULL. */
void state_fail(ckpt_state *state, const struct state_node *parent, const char *name,
		const struct error *cause);

/* Copies `text` into the state's arena, or gives `*last` if that is the same text. Gives NULL if
 * memory runs out. */
const char *state_intern(ckpt_state *state, const char *text, const char **last);

/* Checks a caller's array and copies its description. */
int state_array_new(ckpt_state *state, const struct ckpt_tensor *given, struct state_array **array,
		    struct error *err);

/* Makes `given` a further piece of the tensor that starts with `first`. */
int state_array_extend(ckpt_state *state, struct state_array *first,
		       const struct ckpt_tensor *given, struct error *err);

/* Whether a state can be built on: it exists and has not failed. */
static inline bool state_is_sound(const ckpt_state *state)
{
	return state && state->failure.code == 0;
}

/* Gives NULL if the state is not sound, or if memory runs out, which fails the state. */
struct state_node *state_node_new(ckpt_state *state, enum node_kind kind, const char *type);

/* ckpt_new_tensor, for a tensor whose place a failure can name. */
ckpt_node *state_tensor_new(ckpt_state *state, const char *type, const struct ckpt_tensor *tensor,
			    const struct state_node *parent, const char *name);
