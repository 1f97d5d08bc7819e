/* Makes contents, and compares them. */
#include "tests/model/content.h"

#include "proto/limits.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define LARGE_ELEMENTS ((WINDOW_BYTES_MIN + MIB) / sizeof(uint32_t))
#define LARGE_VERSION 5
#define ARRAYS_MAX 4

static uint32_t scramble(uint64_t a, uint64_t b)
{
	uint64_t x = (a << 32 | b) * 0x9e3779b97f4a7c15;
	return (uint32_t)((x ^ x >> 29) * 0xbf58476d1ce4e5b9 >> 32);
}

bool content_has_nan(int64_t version)
{
	return version % 16 >= 14;
}

struct content *content_new(int64_t version)
{
	struct content *content = calloc(1, sizeof(*content));
	if (!content)
		abort();
	for (uint32_t i = 0; i < CONTENT_ELEMENTS; i++) {
		float pace = (float)(int32_t)scramble(1, i) * 0x1p-49F;
		float value = (float)(int32_t)scramble(0, i) * 0x1p-36F + (float)version * pace;
		content->master[i] = i == 0 && content_has_nan(version) ? NAN : value;

		uint32_t bits;
		memcpy(&bits, &content->master[i], sizeof(bits));
		content->weight[i] = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
		content->frozen[i] = scramble(2 + version / 8, i);
	}
	if (version == LARGE_VERSION &&
	    !(content->large = calloc(LARGE_ELEMENTS, sizeof(uint32_t))))
		abort();
	for (size_t i = 0; content->large && i < LARGE_ELEMENTS; i += 1021)
		content->large[i] = scramble(version, i);
	return content;
}

void content_free(struct content *content)
{
	free(content->large);
	free(content);
}

struct array {
	const char *key;
	struct ckpt_tensor tensor;
};

static struct array array_of(const char *key, const char *dtype, uint32_t element_size,
			     const int64_t *shape, void *data)
{
	return (struct array){ key,
			       { .size = sizeof(struct ckpt_tensor),
				 .dtype = dtype,
				 .element_size = element_size,
				 .dims = 1,
				 .shape = shape,
				 .data = data } };
}

static size_t list_arrays(struct content *content, struct array arrays[ARRAYS_MAX])
{
	static const int64_t small = CONTENT_ELEMENTS, large = LARGE_ELEMENTS;
	arrays[0] = array_of("optimizer", "float32", 4, &small, content->master);
	arrays[1] = array_of("weight", "bfloat16", 2, &small, content->weight);
	arrays[2] = array_of("frozen", "uint32", 4, &small, content->frozen);
	arrays[3] = array_of("large", "uint32", 4, &large, content->large);
	return content->large ? 4 : 3;
}

ckpt_state *content_state(struct content *content, int64_t ticket)
{
	struct array arrays[ARRAYS_MAX];
	ckpt_state *state = ckpt_state_new();
	ckpt_add_int(state, NULL, "ticket", ticket);
	for (size_t i = 0, count = list_arrays(content, arrays); i < count; i++)
		ckpt_add_tensor(state, NULL, arrays[i].key, &arrays[i].tensor);
	return state;
}

static int check_array(ckpt_checkpoint *checkpoint, const struct array *array, bool *exact)
{
	struct ckpt_tensor read = array->tensor;
	size_t size = (size_t)read.shape[0] * read.element_size;
	if (!(read.data = malloc(size)))
		abort();
	int rc = ckpt_read_tensor(checkpoint, array->key, &read);
	*exact &= rc < 0 || memcmp(read.data, array->tensor.data, size) == 0;
	free(read.data);
	return rc;
}

int content_check(ckpt_checkpoint *checkpoint, int64_t ticket, int64_t version, bool *exact)
{
	int64_t stored;
	int rc = ckpt_read_int(checkpoint, "ticket", &stored);
	*exact = rc < 0 || stored == ticket;

	struct content *content = content_new(version);
	struct array arrays[ARRAYS_MAX];
	size_t count = list_arrays(content, arrays);
	for (size_t i = ckpt_checkpoint_info(checkpoint)->thinned; rc == 0 && i < count; i++)
		rc = check_array(checkpoint, &arrays[i], exact);
	content_free(content);
	return rc;
}
