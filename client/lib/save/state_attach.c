/* Attaches a state's nodes to their parents, and refuses whatever would not leave a tree. */
#include "client/lib/save/state.h"

#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>

#define NAMED_CAPACITY_MIN 64

static bool has_name(const struct node *key)
{
	return key && key->kind == NODE_STRING && !key->type;
}

/* Gives the hash table's slot for this parent and name: the one in use, or else a free one. The
 * hash is FNV-1a, seeded with the parent's address. */
static struct state_node **named_entry(const ckpt_state *state, const struct state_node *parent,
				       const struct node *key)
{
	uint64_t hash = (uintptr_t)parent * 0x9e3779b97f4a7c15;
	for (size_t i = 0; i < key->text.size; i++)
		hash = (hash ^ (uint8_t)key->text.bytes[i]) * 0x100000001b3;
	for (hash ^= hash >> 32;; hash++) {
		struct state_node **entry = &state->named[hash & (state->named_capacity - 1)];
		if (!*entry)
			return entry;
		const struct node *other = (*entry)->node.key;
		if ((*entry)->parent == parent && other->text.size == key->text.size &&
		    memcmp(other->text.bytes, key->text.bytes, key->text.size) == 0)
			return entry;
	}
}

static bool named_grow(ckpt_state *state)
{
	struct state_node **old = state->named;
	size_t old_capacity = state->named_capacity;
	size_t capacity = old ? 4 * old_capacity : NAMED_CAPACITY_MIN;
	struct state_node **grown = calloc(capacity, sizeof(struct state_node *));
	if (!grown)
		return false;
	state->named = grown;
	state->named_capacity = capacity;
	for (size_t i = 0; old && i < old_capacity; i++)
		if (old[i])
			*named_entry(state, old[i]->parent, old[i]->node.key) = old[i];
	free(old);
	return true;
}

static int named_add(ckpt_state *state, const struct state_node *parent, const struct node *key,
		     struct state_node *child, struct error *err)
{
	if (2 * state->named_count >= state->named_capacity && !named_grow(state))
		return error_memory(err);
	struct state_node **entry = named_entry(state, parent, key);
	if (*entry)
		return error_set(err, ERROR_INVALID, "this name is added twice");
	*entry = child;
	state->named_count++;
	return 0;
}

static int check_own(const ckpt_state *state, const struct state_node *node, struct error *err)
{
	if (!node)
		return error_set(err, ERROR_INVALID, "the node is NULL");
	if (node->state != state)
		return error_set(err, ERROR_INVALID, "the node belongs to another state");
	return 0;
}

/* Makes `parent` the parent of `node`. A failure leaves heights wrong, but ends the building. */
static int adopt(ckpt_state *state, struct state_node *parent, struct state_node *node,
		 struct error *err)
{
	int rc = check_own(state, node, err);
	if (rc < 0)
		return rc;
	if (node->parent)
		return error_set(
			err, ERROR_INVALID,
			"the node is attached already; make another, or for a tensor a tie");

	bool aside = node->aside;
	uint16_t height = node->height;
	for (struct state_node *above = parent; above; above = above->parent) {
		if (above == node)
			return error_set(err, ERROR_INVALID, "the node would contain itself");
		if (++height > TREE_DEPTH_MAX)
			return tree_check_limits(0, height, ERROR_INVALID, err);
		if (above->height < height)
			above->height = height;
		above->has_tensor |= node->has_tensor;
		aside |= above->aside;
	}
	if (aside && node->has_tensor)
		return error_set(err, ERROR_INVALID, "a key or a note cannot hold a tensor");
	node->parent = parent;
	return 0;
}

static int attach(ckpt_state *state, struct state_node *parent, struct state_node *key,
		  struct state_node *child, struct error *err)
{
	if (!node_has_children(&parent->node))
		return error_set(err, ERROR_INVALID,
				 "the parent is a tensor or a scalar, and can have no children");
	if (node_has_keys(&parent->node) != (key != NULL))
		return error_set(
			err, ERROR_INVALID,
			"the entries of a dict or an object have keys, and others have none");

	int rc = adopt(state, parent, child, err);
	if (rc == 0 && key && (rc = check_own(state, key, err)) == 0) {
		key->aside = true;
		rc = adopt(state, parent, key, err);
	}
	struct node *key_node = key ? &key->node : NULL;
	if (rc == 0 && has_name(key_node))
		rc = named_add(state, parent, key_node, child, err);
	if (rc < 0)
		return rc;
	node_append(&parent->node, key_node, &child->node);
	state->edition++;
	return 0;
}

/* Gives the parent to add to, where NULL means the root. Gives NULL if the state has failed. */
static struct state_node *parent_or_root(ckpt_state *state, ckpt_node *given)
{
	if (!state_is_sound(state))
		return NULL;
	struct state_node *parent = given ? (void *)given : (void *)state->layout.root;
	struct error cause;
	if (check_own(state, parent, &cause) == 0)
		return parent;
	state_fail(state, NULL, NULL, &cause);
	return NULL;
}

void ckpt_attach(ckpt_state *state, ckpt_node *parent, ckpt_node *key, ckpt_node *child)
{
	struct state_node *under = parent_or_root(state, parent), *name = (struct state_node *)key;
	struct error cause;
	if (under && attach(state, under, name, (struct state_node *)child, &cause) < 0)
		state_fail(state, under,
			   name && has_name(&name->node) ? name->node.text.bytes : NULL, &cause);
}

static ckpt_node *text_new(ckpt_state *state, const char *text)
{
	/* For a NULL string, a size of 1 makes ckpt_new_text report the mistake. */
	return ckpt_new_text(state, CKPT_STRING, NULL, text, text ? strlen(text) : 1);
}

static ckpt_node *add(ckpt_state *state, ckpt_node *parent, const char *name, ckpt_node *child)
{
	ckpt_attach(state, parent, text_new(state, name), child);
	return state_is_sound(state) ? child : NULL;
}

ckpt_node *ckpt_add_dict(ckpt_state *state, ckpt_node *parent, const char *name)
{
	return add(state, parent, name, ckpt_new_node(state, CKPT_DICT, NULL));
}

ckpt_node *ckpt_add_tensor(ckpt_state *state, ckpt_node *parent, const char *name,
			   const struct ckpt_tensor *tensor)
{
	const struct state_node *under = parent_or_root(state, parent);
	return add(state, parent, name, state_tensor_new(state, NULL, tensor, under, name));
}

ckpt_node *ckpt_add_int(ckpt_state *state, ckpt_node *parent, const char *name, int64_t value)
{
	return add(state, parent, name, ckpt_new_int(state, CKPT_INT, NULL, value));
}

ckpt_node *ckpt_add_float(ckpt_state *state, ckpt_node *parent, const char *name, double value)
{
	return add(state, parent, name, ckpt_new_float(state, CKPT_FLOAT, NULL, value, 0));
}

ckpt_node *ckpt_add_string(ckpt_state *state, ckpt_node *parent, const char *name,
			   const char *value)
{
	return add(state, parent, name, text_new(state, value));
}

void ckpt_attach_note(ckpt_state *state, ckpt_node *node, const char *name, ckpt_node *value)
{
	struct state_node *owner = parent_or_root(state, node);
	if (!owner)
		return;
	if (!owner->node.notes) {
		struct state_node *notes = state_node_new(state, NODE_DICT, NULL);
		if (!notes)
			return;
		notes->aside = true;
		struct error cause;
		if (adopt(state, owner, notes, &cause) < 0)
			state_fail(state, owner, NULL, &cause);
		owner->node.notes = &notes->node;
	}
	add(state, (ckpt_node *)owner->node.notes, name, value);
}

void ckpt_state_set_root(ckpt_state *state, ckpt_node *root)
{
	struct error cause;
	if (!state_is_sound(state))
		return;
	if (check_own(state, (struct state_node *)root, &cause) < 0) {
		state_fail(state, NULL, NULL, &cause);
		return;
	}
	state->layout.root = (struct node *)root;
	state->edition++;
}
