/* Drops the keys that match a pattern, and sets or adds values. rewrite_rename.c renames. */
#include "client/inspect/edit/rewrite.h"

#include "client/inspect/datum.h"
#include "client/inspect/element.h"
#include "client/inspect/view.h"
#include "proto/key.h"
#include "proto/key_pattern.h"

#include <string.h>

struct drop {
	const char *glob;
	struct buffer key; /* of the node whose children are looked at */
	uint32_t depth;
	uint32_t index;
	unsigned seen; /* the union of the pattern's matches */
	uint64_t count;
};

static void drop_below(struct drop *drop, struct node *parent);

/* The index counts dropped children too, so a list's items match by their old positions. */
static bool is_kept(struct node *child, void *context)
{
	struct drop *drop = context;
	size_t size = drop->key.size;
	buffer_printf(&drop->key, "%s", drop->depth > 1 ? "." : "");
	key_component(child, drop->index++, &drop->key);
	unsigned match = key_matches(drop->glob, buffer_text(&drop->key), '.');
	bool matches = match != 0;
	drop->seen |= match;
	if (!matches)
		drop_below(drop, child);
	drop->key.size = size;
	drop->count += matches;
	return !matches;
}

static void drop_below(struct drop *drop, struct node *parent)
{
	if (!node_has_children(parent))
		return;
	uint32_t index = drop->index;
	drop->index = 0;
	drop->depth++;
	node_filter(parent, is_kept, drop);
	drop->depth--;
	drop->index = index;
}

int rewrite_drop(struct rewrite *rewrite, const char *glob, struct error *err)
{
	if (key_pattern_check(glob, err) < 0)
		return error_code(err);
	struct drop drop = { .glob = glob };
	drop_below(&drop, rewrite->root);
	bool failed = drop.key.failed;
	buffer_free(&drop.key);
	if (failed)
		return error_memory(err);
	if (key_pattern_check_seen(glob, drop.seen, err) < 0)
		return error_code(err);
	rewrite->dropped_count += drop.count;
	return drop.count ? 0 : error_set(err, ERROR_NOT_FOUND, "no key matches");
}

struct assignment {
	struct rewrite *rewrite;
	const char *glob;
	const char *parent_glob, *name; /* both NULL unless the last component is a plain name */
	json_t *value;
	unsigned seen; /* the union of the pattern's matches */
	uint64_t count;
	struct error *err;
};

static bool is_pattern(const char *glob)
{
	return strpbrk(glob, "*?[") != NULL;
}

static bool is_number(const struct node *node)
{
	return node->kind == NODE_INT || node->kind == NODE_FLOAT || node->kind == NODE_BOOL;
}

/* A tensor of the dtype and shape of `like`, filled with a number. */
static int make_filled(struct assignment *assignment, const struct tensor *like, const char *type,
		       struct node **value)
{
	struct rewrite *rewrite = assignment->rewrite;
	const struct dtype *dtype = element_dtype(like);
	struct filled_blob blob = { like->dtype, like->element_size, tensor_bytes(like), { 0 } };
	if (!dtype || !element_encode(dtype, *value, blob.element))
		return error_set(assignment->err, ERROR_INVALID,
				 "a tensor of dtype %s cannot hold that number", like->dtype);
	if (view_check_size(like, assignment->err) < 0)
		return error_code(assignment->err);

	uint32_t number = rewrite->first_new_blob +
			  (uint32_t)BUFFER_COUNT(&rewrite->new_blobs, struct filled_blob);
	buffer_put(&rewrite->new_blobs, &blob, sizeof blob);
	*value = node_new_tensor(rewrite->arena, like->dtype, like->element_size, like->dims,
				 like->shape, 1);
	if (!*value || rewrite->new_blobs.failed)
		return error_memory(assignment->err);
	(*value)->type = type;
	tensor_lay_out((*value)->tensor, number, 0);
	return 0;
}

/* Replaces a node's value. A tensor, a float or a tuple keeps its kind where the value allows. */
static int replace(struct assignment *assignment, struct node *node)
{
	struct node *value = datum_from_json(assignment->rewrite->arena, assignment->value);
	if (!value)
		return error_memory(assignment->err);
	if (node->kind == NODE_TENSOR && is_number(value)) {
		if (make_filled(assignment, node->tensor, node->type, &value) < 0)
			return error_code(assignment->err);
		value->notes = node->notes;
	} else if (node->kind == NODE_FLOAT && value->kind == NODE_INT) {
		value->number.real = (double)json_integer_value(assignment->value);
		value->kind = NODE_FLOAT;
	} else if (node->kind == NODE_TUPLE && value->kind == NODE_LIST) {
		value->kind = NODE_TUPLE;
	}
	value->key = node->key;
	value->next = node->next;
	*node = *value;
	assignment->count++;
	return 0;
}

static bool holds_torch_tensor(const struct node *dict)
{
	node_foreach(child, dict)
		if (child->kind == NODE_TENSOR && child->type &&
		    strncmp(child->type, "torch.", 6) == 0)
			return true;
	return false;
}

/* PyTorch's optimizers keep `step` as a float32 tensor without dimensions. */
static int add(struct assignment *assignment, struct node *dict, const char *name)
{
	static const struct tensor step = { .dtype = "float32", .element_size = sizeof(float) };
	struct node *key = node_new_string(assignment->rewrite->arena, name);
	struct node *value = datum_from_json(assignment->rewrite->arena, assignment->value);
	if (!key || !value)
		return error_memory(assignment->err);
	bool is_slot =
		is_pattern(assignment->parent_glob) || strstr(assignment->parent_glob, "state.");
	if (is_slot && strcmp(assignment->name, "step") == 0 && is_number(value) &&
	    holds_torch_tensor(dict) && make_filled(assignment, &step, "torch.Tensor", &value) < 0)
		return error_code(assignment->err);
	node_append(dict, key, value);
	assignment->count++;
	return 0;
}

/* `*` crosses dots, so a pattern also matches the levels on the way to the dicts that are meant:
 * those with values of their own. */
static bool takes_name(const struct assignment *assignment, const struct key_visit *visit)
{
	if (!key_matches_whole(assignment->parent_glob, visit->key) ||
	    (!visit->depth && assignment->parent_glob[0]))
		return false;
	node_foreach(child, visit->node)
		if (!node_has_keys(child))
			return true;
	return !visit->node->child_count || !is_pattern(assignment->parent_glob);
}

/* In a flat dict, "a.b.step" is added beside "a.b.exp_avg". */
static int add_dotted(struct assignment *assignment, const struct key_visit *visit)
{
	struct buffer key = { 0 };
	int rc = 0;
	node_foreach(child, visit->node) {
		const char *name = child->key->kind == NODE_STRING ? child->key->text.bytes : "";
		const char *dot = strrchr(name, '.');
		if (rc < 0 || !dot || node_has_keys(child))
			continue;
		key.size = 0;
		buffer_printf(&key, "%s%s", visit->key, visit->depth ? "." : "");
		size_t own = key.size;
		buffer_put(&key, name, (size_t)(dot - name));
		if (!key_matches_whole(assignment->parent_glob, buffer_text(&key)))
			continue;
		buffer_printf(&key, ".%s", assignment->name);
		if (key.failed)
			rc = error_memory(assignment->err);
		else if (!node_child(visit->node, buffer_text(&key) + own))
			rc = add(assignment, visit->node, buffer_text(&key) + own);
	}
	buffer_free(&key);
	return rc;
}

static int replace_matches(const struct key_visit *visit, void *context)
{
	struct assignment *assignment = context;
	unsigned match = visit->depth ? key_matches_whole(assignment->glob, visit->key) : 0;
	if (!match)
		return 0;
	assignment->seen |= match;
	if (replace(assignment, visit->node) < 0)
		return error_prefix(assignment->err, "%s", visit->key);
	return KEY_SKIP;
}

static int add_missing(const struct key_visit *visit, void *context)
{
	struct assignment *assignment = context;
	if (visit->depth && key_matches_whole(assignment->glob, visit->key))
		return KEY_SKIP;
	if (!node_has_keys(visit->node))
		return 0;
	if (!takes_name(assignment, visit))
		return add_dotted(assignment, visit);

	struct node *found;
	struct error absent;
	if (key_find(visit->node, assignment->name, &found, &absent) != ERROR_NOT_FOUND)
		return KEY_SKIP;
	return add(assignment, visit->node, assignment->name) < 0 ? error_code(assignment->err)
								  : KEY_SKIP;
}

int rewrite_set(struct rewrite *rewrite, const char *glob, json_t *value, struct error *err)
{
	if (key_pattern_check(glob, err) < 0)
		return error_code(err);
	struct assignment assignment = {
		.rewrite = rewrite, .glob = glob, .value = value, .err = err
	};
	const char *dot = strrchr(glob, '.'), *name = dot ? dot + 1 : glob;
	if (name[0] && !is_pattern(name)) {
		assignment.name = name;
		assignment.parent_glob =
			arena_copy(rewrite->arena, glob, dot ? (size_t)(dot - glob) : 0);
		if (!assignment.parent_glob)
			return error_memory(err);
	}
	int rc = key_walk(rewrite->root, replace_matches, &assignment);
	if (rc == 0)
		rc = key_pattern_check_seen(glob, assignment.seen, err);
	if (rc == 0 && assignment.name)
		rc = key_walk(rewrite->root, add_missing, &assignment);
	if (rc < 0)
		return rc == -ENOMEM ? error_memory(err) : rc;
	rewrite->set_count += assignment.count;
	return assignment.count ? 0
				: error_set(err, ERROR_NOT_FOUND,
					    "no key matches, and no dict is there to add it to");
}
