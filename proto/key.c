/* Spells the keys of a tree, and finds a node by its key. */
#include "proto/key.h"

#include "proto/frame.h"
#include "proto/spelling.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void spell(const struct node *key, bool quoted, struct buffer *out)
{
	switch (key->kind) {
	case NODE_NONE:
		buffer_printf(out, "None");
		break;
	case NODE_BOOL:
		buffer_printf(out, "%s", key->integer ? "True" : "False");
		break;
	case NODE_INT:
		buffer_printf(out, "%" PRId64, key->integer);
		break;
	case NODE_FLOAT:
		real_spell(key->number.real, false, out);
		break;
	case NODE_COMPLEX:
		buffer_printf(out, "(%g%+gj)", key->number.real, key->number.imaginary);
		break;
	case NODE_BIGINT:
	case NODE_STRING:
		if (quoted && key->kind == NODE_STRING)
			buffer_printf(out, "'%s'", key->text.bytes);
		else
			buffer_put(out, key->text.bytes, strlen(key->text.bytes));
		break;
	case NODE_BYTES:
		buffer_printf(out, "b'%s'", key->text.bytes);
		break;
	default:
		if (key->kind != NODE_TUPLE)
			buffer_printf(out, "%s", key->type ? key->type : "");
		buffer_u8(out, '(');
		node_foreach(item, key) {
			spell(item, true, out);
			if (item->next)
				buffer_printf(out, ", ");
		}
		buffer_printf(out, key->kind == NODE_TUPLE && key->child_count == 1 ? ",)" : ")");
	}
}

void key_component(const struct node *child, uint32_t index, struct buffer *out)
{
	/* A tensor has no spelling, so one that is a key goes by its position. */
	if (child->key && child->key->kind != NODE_TENSOR)
		spell(child->key, false, out);
	else
		buffer_printf(out, "%" PRIu32, index);
}

struct walk {
	struct buffer key;
	int (*visitor)(const struct key_visit *visit, void *context);
	void *context;
};

static int walk_from(struct walk *walk, struct key_visit *visit)
{
	visit->key = buffer_text(&walk->key);
	if (walk->key.failed)
		return -ENOMEM;
	int rc = walk->visitor(visit, walk->context);
	if (rc != 0)
		return rc < 0 ? rc : 0;

	size_t size = walk->key.size;
	uint32_t index = 0;
	node_foreach(child, visit->node) {
		if (visit->depth > 0)
			buffer_u8(&walk->key, '.');
		key_component(child, index, &walk->key);
		struct key_visit below = { child, visit, index++, visit->depth + 1, NULL };
		if ((rc = walk_from(walk, &below)) < 0)
			return rc;
		walk->key.size = size;
	}
	return 0;
}

int key_walk(struct node *root, int (*visitor)(const struct key_visit *visit, void *context),
	     void *context)
{
	struct walk walk = { .visitor = visitor, .context = context };
	int rc = walk_from(&walk, &(struct key_visit){ .node = root });
	buffer_free(&walk.key);
	return rc;
}

/* A component as it stands in the array form of a key. */
static json_t *component_json(const struct key_visit *visit)
{
	const struct node *key = visit->node->key;
	if (!key || key->kind == NODE_TENSOR)
		return json_integer(visit->index);
	if (key->kind == NODE_INT)
		return json_integer(key->integer);
	if (key->kind == NODE_BOOL)
		return json_boolean(key->integer);
	if (key->kind == NODE_NONE)
		return json_null();

	struct buffer text = { 0 };
	key_component(visit->node, visit->index, &text);
	json_t *component = json_text(buffer_text(&text));
	buffer_free(&text);
	return component;
}

struct search {
	const char *key;
	json_t *components; /* if the key is an array */
	struct node *found;
	size_t match_count;
	struct buffer choices;
};

static void record_match(struct search *search, const struct key_visit *visit)
{
	search->found = visit->node;
	if (search->match_count++ >= 8)
		return;
	json_t *path = json_array();
	for (; visit->parent; visit = visit->parent)
		json_array_insert_new(path, 0, component_json(visit));
	char *text = json_dumps(path, 0);
	buffer_printf(&search->choices, "%s'%s'", search->choices.size ? " or " : "",
		      text ? text : "");
	free(text);
	json_decref(path);
}

static int visit_dotted(const struct key_visit *visit, void *context)
{
	struct search *search = context;
	if (visit->depth == 0)
		return 0;
	size_t size = strlen(visit->key);
	if (strncmp(search->key, visit->key, size) != 0)
		return KEY_SKIP;
	if (search->key[size] == '\0')
		record_match(search, visit);
	return search->key[size] == '.' ? 0 : KEY_SKIP;
}

static int visit_components(const struct key_visit *visit, void *context)
{
	struct search *search = context;
	if (visit->depth > 0) {
		json_t *own = component_json(visit);
		bool equal = json_equal(own, json_array_get(search->components, visit->depth - 1));
		json_decref(own);
		if (!equal)
			return KEY_SKIP;
	}
	if (visit->depth < json_array_size(search->components))
		return 0;
	record_match(search, visit);
	return KEY_SKIP;
}

int key_find(struct node *root, const char *key, struct node **found, struct error *err)
{
	struct search search = { .key = key };
	if (key[0] == '[')
		search.components = json_loads(key, 0, NULL);
	int rc = key_walk(root, search.components ? visit_components : visit_dotted, &search);

	if (rc < 0)
		rc = error_memory(err);
	else if (search.match_count > 1)
		rc = error_set(err, ERROR_INVALID, "the key \"%s\" is ambiguous; say which: %s",
			       key, buffer_text(&search.choices));
	else if (search.match_count == 0 && key[0])
		rc = error_set(err, ERROR_NOT_FOUND, "no key \"%s\"", key);
	else
		*found = search.found ? search.found : root;
	json_decref(search.components);
	buffer_free(&search.choices);
	return rc;
}
