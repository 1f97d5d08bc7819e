/* Runs a pickle's opcodes, of protocols 2 to 5, and calls nothing: a global is a name, and a call
 * is a record of what would have been called. */
#pragma once

#include "client/formats/value.h"

struct pickle {
	struct value *root;
	struct value *persistent_ids; /* a list, in the order met */
	struct value *arrays;	      /* a list of the calls that hold the elements of an array */
	unsigned protocol;
};

/* Reads one pickle from a stream over the pool's span, and stops after it. */
int pickle_run(struct value_pool *pool, struct stream *in, struct pickle *pickle);

/* joblib pickles an instance of this class in place of an array, and then writes the elements
 * straight into the stream. pickle_joblib_elements passes over those, and gives a list whose one
 * item is their bytes, or the array itself if it holds objects. */
#define JOBLIB_CLASS "NumpyArrayWrapper"
struct value *pickle_joblib_elements(struct value_pool *pool, struct stream *in,
				     const struct value *wrapper);

/* A global's "module.name"; else "". */
const char *pickle_global(const struct value *value);

/* The global that a call names; else "". */
const char *pickle_callee(const struct value *value);

/* These give an argument of a call and an attribute of an object, or NULL if there is none. */
struct value *pickle_argument(const struct value *call, uint32_t index);
struct value *pickle_attribute(const struct value *object, const char *name);
