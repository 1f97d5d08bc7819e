/* Makes a state and its nodes. Nothing here makes a system call or touches an array's elements. */
#include "client/lib/save/state.h"

#include "proto/key.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>

ckpt_state *ckpt_state_new(void)
{
	ckpt_state *state = calloc(1, sizeof(*state));
	struct state_node *root = state_node_new(state, NODE_DICT, NULL);
	if (!root) {
		error_format(api_error(), -ENOMEM, "out of memory");
		ckpt_state_free(state);
		return NULL;
	}
	state->layout.root = &root->node;
	state->edition = 1;
	return state;
}

void ckpt_state_free(ckpt_state *state)
{
	if (!state)
		return;
	layout_free(&state->layout);
	buffer_free(&state->blobs);
	buffer_free(&state->arrays);
	free(state->named);
	free(state);
}

/* Appends the node's dotted key, starting at the topmost node that it is attached to so far. */
static void path_append(const struct state_node *node, struct buffer *path)
{
	if (!node || !node->parent)
		return;
	path_append(node->parent, path);
	uint32_t index = 0;
	node_foreach(sibling, &node->parent->node) {
		if (sibling == &node->node) {
			buffer_printf(path, "%s", path->size ? "." : "");
			key_component(sibling, index, path);
		}
		index++;
	}
}

void state_fail(ckpt_state *state, const struct state_node *parent, const char *name,
		const struct error *cause)
{
	if (!state_is_sound(state))
		return;
	struct buffer path = { 0 };
	path_append(parent, &path);
	if (name)
		buffer_printf(&path, "%s%s", path.size ? "." : "", name);

	/* A long path would push the cause out of the message. */
	state->failure = *cause;
	if (path.size)
		error_format_prefix(&state->failure, "at \"%.300s\"", buffer_text(&path));
	buffer_free(&path);
	*api_error() = state->failure;
}

static ckpt_node *refuse(ckpt_state *state, int code, const char *function, const char *message)
{
	struct error cause;
	error_format(&cause, code, "%s: %s", function, message);
	state_fail(state, NULL, NULL, &cause);
	return NULL;
}

const char *state_intern(ckpt_state *state, const char *text, const char **last)
{
	if (!*last || strcmp(*last, text) != 0)
		*last = arena_string(&state->layout.arena, text);
	return *last;
}

struct state_node *state_node_new(ckpt_state *state, enum node_kind kind, const char *type)
{
	if (!state_is_sound(state))
		return NULL;
	struct error cause;
	if (tree_check_limits(++state->node_count, 0, ERROR_INVALID, &cause) < 0) {
		state_fail(state, NULL, NULL, &cause);
		return NULL;
	}
	struct state_node *made = arena_array(&state->layout.arena, 1, sizeof(*made));
	if (!made || (type && !(made->node.type = state_intern(state, type, &state->last_type)))) {
		refuse(state, -ENOMEM, "build a state", "out of memory");
		return NULL;
	}
	made->node.kind = kind;
	made->state = state;
	return made;
}

ckpt_node *ckpt_new_node(ckpt_state *state, enum ckpt_kind kind, const char *type)
{
	if (kind != CKPT_NONE && (kind < CKPT_LIST || kind > CKPT_OBJECT))
		return refuse(state, ERROR_INVALID, __func__,
			      "the kind must be CKPT_NONE, or a list, tuple, set, dict or object");
	return (ckpt_node *)state_node_new(state, (enum node_kind)kind, type);
}

ckpt_node *ckpt_new_int(ckpt_state *state, enum ckpt_kind kind, const char *type, int64_t value)
{
	if (kind != CKPT_BOOL && kind != CKPT_INT)
		return refuse(state, ERROR_INVALID, __func__,
			      "the kind must be CKPT_BOOL or CKPT_INT");
	struct state_node *made = state_node_new(state, (enum node_kind)kind, type);
	if (made)
		made->node.integer = kind == CKPT_BOOL ? value != 0 : value;
	return (ckpt_node *)made;
}

ckpt_node *ckpt_new_float(ckpt_state *state, enum ckpt_kind kind, const char *type, double real,
			  double imaginary)
{
	if (kind != CKPT_COMPLEX && (kind != CKPT_FLOAT || imaginary != 0))
		return refuse(
			state, ERROR_INVALID, __func__,
			"the kind must be CKPT_COMPLEX, or CKPT_FLOAT with no imaginary part");
	struct state_node *made = state_node_new(state, (enum node_kind)kind, type);
	if (made) {
		made->node.number.real = real;
		made->node.number.imaginary = imaginary;
	}
	return (ckpt_node *)made;
}

static bool is_integer_text(const char *text, size_t size)
{
	size_t sign = text[0] == '-';
	return size > sign && strspn(text + sign, "0123456789") == size - sign;
}

ckpt_node *ckpt_new_text(ckpt_state *state, enum ckpt_kind kind, const char *type,
			 const void *bytes, size_t size)
{
	if (kind != CKPT_BIGINT && kind != CKPT_STRING && kind != CKPT_BYTES)
		return refuse(state, ERROR_INVALID, __func__,
			      "the kind must be CKPT_STRING, CKPT_BYTES or CKPT_BIGINT");
	if (size && !bytes)
		return refuse(state, ERROR_INVALID, __func__, "`bytes` is NULL");
	struct state_node *made = state_node_new(state, (enum node_kind)kind, type);
	if (!made)
		return NULL;

	struct error cause;
	if (layout_check_bytes(size, &cause) < 0 ||
	    layout_check_bytes(state->text_bytes += size, &cause) < 0) {
		state_fail(state, NULL, NULL, &cause);
		return NULL;
	}
	made->node.text.bytes = arena_copy(&state->layout.arena, bytes, size);
	made->node.text.size = size;
	if (!made->node.text.bytes)
		return refuse(state, -ENOMEM, __func__, "out of memory");
	if (kind == CKPT_BIGINT && !is_integer_text(made->node.text.bytes, size))
		return refuse(state, ERROR_INVALID, __func__,
			      "a CKPT_BIGINT is decimal digits, perhaps after a minus");
	return (ckpt_node *)made;
}

static ckpt_node *view(ckpt_state *state, const char *type, struct state_array *array)
{
	struct state_node *made = state_node_new(state, NODE_TENSOR, type);
	if (made) {
		made->node.tensor = array->tensor;
		made->array = array;
		made->has_tensor = true;
	}
	return (ckpt_node *)made;
}

ckpt_node *state_tensor_new(ckpt_state *state, const char *type, const struct ckpt_tensor *tensor,
			    const struct state_node *parent, const char *name)
{
	if (!state_is_sound(state))
		return NULL;
	struct error cause;
	struct state_array *array;
	if (state_array_new(state, tensor, &array, &cause) == 0)
		return view(state, type, array);
	state_fail(state, parent, name, &cause);
	return NULL;
}

ckpt_node *ckpt_new_tensor(ckpt_state *state, const char *type, const struct ckpt_tensor *tensor)
{
	return state_tensor_new(state, type, tensor, NULL, NULL);
}

static struct state_array *array_of(ckpt_state *state, const ckpt_node *tensor,
				    const char *function)
{
	const struct state_node *node = (const struct state_node *)tensor;
	if (node && node->state == state && node->array)
		return node->array;
	refuse(state, ERROR_INVALID, function, "the node is not a tensor of this state");
	return NULL;
}

ckpt_node *ckpt_new_tie(ckpt_state *state, const char *type, const ckpt_node *tensor)
{
	struct state_array *array = array_of(state, tensor, __func__);
	return array ? view(state, type, array) : NULL;
}

void ckpt_add_shard(ckpt_state *state, ckpt_node *tensor, const struct ckpt_tensor *shard)
{
	struct state_array *first = array_of(state, tensor, __func__);
	if (!first || !state_is_sound(state))
		return;
	struct error cause;
	if (state_array_extend(state, first, shard, &cause) < 0)
		state_fail(state, (struct state_node *)tensor, NULL, &cause);
	state->edition++;
}

void ckpt_omit(ckpt_state *state, ckpt_node *tensor)
{
	struct state_array *array = array_of(state, tensor, __func__);
	if (!array)
		return;
	array->tensor->piece_count = 0;
	state->edition++;
}
