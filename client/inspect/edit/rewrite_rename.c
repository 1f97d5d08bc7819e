/* Renaming. A key is the same whether its dots are levels of the tree or part of one name, as in a
 * state_dict, so a rename may rewrite a name, dissolve a level, or move entries between levels. */
#include "client/inspect/edit/rewrite.h"
#include "client/inspect/ranking.h"
#include "proto/key.h"
#include "proto/key_rename.h"
#include "proto/quantity.h"

#include <string.h>

struct rename {
	struct rewrite *rewrite;
	struct key_rule rule;
	const char *old, *new; /* the rule's texts, as C strings */
	uint64_t count;
	struct error *err;
};

/* An entry on its way from a lower level. */
struct move {
	struct node *node;
	const char *path; /* below the container in which the match began */
	size_t levels;	  /* how far below that it was */
};

/* If `text` starts with the whole components of `start`, what follows their dot; else NULL. */
static const char *after_components(const char *text, const char *start)
{
	size_t size = strlen(start);
	if (strncmp(text, start, size) != 0 || (text[size] && text[size] != '.'))
		return NULL;
	return text + size + (text[size] == '.');
}

static void join(struct buffer *path, const char *components, size_t size)
{
	if (size && path->size)
		buffer_u8(path, '.');
	buffer_put(path, components, size);
}

static const char *keep(struct rename *rename, struct buffer *text)
{
	const char *kept =
		text->failed ? NULL : arena_string(rename->rewrite->arena, buffer_text(text));
	buffer_free(text);
	return kept;
}

/* NULL when memory runs out; `name` itself if nothing in it matches. */
static const char *replace_within(struct rename *rename, const char *name)
{
	struct key_parts parts;
	key_parts_split(name, &parts);
	if (name[0] && key_rule_apply(&rename->rule, &parts))
		name = arena_string(rename->rewrite->arena, buffer_text(&parts.text));
	bool failed = parts.text.failed || parts.origins.failed;
	key_parts_free(&parts);
	return failed ? NULL : name;
}

static const char *name_of(struct rename *rename, const struct node *child, uint32_t index)
{
	if (child->key && child->key->kind == NODE_STRING)
		return child->key->text.bytes;
	struct buffer name = { 0 };
	key_component(child, index, &name);
	return keep(rename, &name);
}

/* Leaves the parent empty, and gives its children as a list. */
static struct node *take_children(struct node *parent)
{
	struct node *first = parent->children.first;
	parent->children.first = parent->children.last = NULL;
	parent->child_count = 0;
	return first;
}

static void put_back(struct node *parent, struct node *child)
{
	node_append(parent, child->key, child);
}

static int refuse_position(struct rename *rename)
{
	return error_set(rename->err, ERROR_INVALID,
			 "an item of a list has a position, not a name");
}

/* An integer key stays one if its new name is a number. */
static int attach(struct rename *rename, struct node *parent, const char *name, struct node *child)
{
	struct arena *arena = rename->rewrite->arena;
	struct error ignored;
	int64_t number;
	if (!node_has_keys(parent))
		return refuse_position(rename);
	if (child->key && child->key->kind == NODE_INT && count_parse(name, &number, &ignored) == 0)
		child->key = node_new_int(arena, number);
	else
		child->key = node_new_string(arena, name);
	if (!child->key)
		return error_memory(rename->err);
	put_back(parent, child);
	return 0;
}

/* An entry that has lost its name gives its own entries to its parent. */
static int dissolve(struct rename *rename, struct node *parent, struct node *node)
{
	if (!node_has_keys(parent))
		return refuse_position(rename);
	if (!node_has_keys(node))
		return error_set(rename->err, ERROR_INVALID,
				 "it would leave a value without a name");
	if (!parent->notes && parent->kind == node->kind) {
		parent->notes = node->notes;
		parent->type = parent->type ? parent->type : node->type;
	}
	for (struct node *child = take_children(node), *next; child; child = next) {
		next = child->next;
		put_back(parent, child);
	}
	return 0;
}

/* The container among `parent`'s children that the path leads into, or NULL. */
static struct node *find_level(struct rename *rename, struct node *parent, const char **path)
{
	uint32_t index = 0;
	node_foreach(child, parent) {
		const char *name = node_has_children(child) ? name_of(rename, child, index) : NULL;
		const char *rest = name ? after_components(*path, name) : NULL;
		index++;
		if (rest && *rest) {
			*path = rest;
			return child;
		}
	}
	return NULL;
}

/* Follows levels that exist. Then a container gets a level for each component, and a value as many
 * as it had, so that a state_dict's names stay dotted. */
static int insert(struct rename *rename, struct node *parent, struct move move)
{
	if (!move.path[0])
		return dissolve(rename, parent, move.node);
	for (size_t depth = 1; strchr(move.path, '.'); depth++) {
		struct node *level = find_level(rename, parent, &move.path);
		if (!level && depth >= move.levels && !node_has_children(move.node))
			break;
		if (!level) {
			size_t size = strcspn(move.path, ".");
			const char *name = arena_copy(rename->rewrite->arena, move.path, size);
			level = node_new(rename->rewrite->arena, NODE_DICT);
			if (!name || !level)
				return error_memory(rename->err);
			if (attach(rename, parent, name, level) < 0)
				return error_code(rename->err);
			move.path += size + 1;
		}
		parent = level;
	}
	return attach(rename, parent, move.path, move.node);
}

/* Takes out of `parent` what the end of a match, `rest`, selects; `base` is the new path to it. */
static int extract(struct rename *rename, struct node *parent, const char *rest, struct move base,
		   struct buffer *moves)
{
	if (!node_has_children(parent))
		return 0;
	uint32_t index = 0;
	for (struct node *child = take_children(parent), *next; child; child = next) {
		next = child->next;
		const char *name = name_of(rename, child, index++);
		if (!name)
			return error_memory(rename->err);
		const char *tail = after_components(name, rest),
			   *deeper = after_components(rest, name);
		struct move move = { child, base.path, base.levels + 1 };
		if (!tail) {
			put_back(parent, child);
			if (deeper && extract(rename, child, deeper, move, moves) < 0)
				return error_code(rename->err);
			continue;
		}
		if (!node_has_keys(parent))
			return refuse_position(rename);
		struct buffer path = { 0 };
		join(&path, base.path, strlen(base.path));
		join(&path, tail, strlen(tail));
		move.path = keep(rename, &path);
		buffer_put(moves, &move, sizeof move);
		if (!move.path || moves->failed)
			return error_memory(rename->err);
		rename->count++;
	}
	return 0;
}

/* For a match that begins in the child's name and ends below it. */
static int extract_spanning(struct rename *rename, struct node *child, const char *name,
			    struct buffer *moves)
{
	for (const char *end = name; end; end = rename->rule.anchored ? NULL : strchr(end, '.')) {
		end += *end == '.';
		const char *rest = *end ? after_components(rename->old, end) : NULL;
		if (!rest || !*rest)
			continue;
		struct buffer path = { 0 };
		join(&path, name, end == name ? 0 : (size_t)(end - name) - 1);
		join(&path, rename->new, strlen(rename->new));
		struct move base = { .path = keep(rename, &path), .levels = 1 };
		return base.path ? extract(rename, child, rest, base, moves)
				 : error_memory(rename->err);
	}
	return 0;
}

static int rename_child(struct rename *rename, struct node *parent, struct node *child,
			uint32_t index, struct buffer *moves)
{
	const char *name = name_of(rename, child, index);
	const char *renamed = name ? replace_within(rename, name) : NULL;
	if (!renamed)
		return error_memory(rename->err);
	if (renamed == name) {
		put_back(parent, child);
		return extract_spanning(rename, child, name, moves);
	}
	rename->count++;
	if (!renamed[0])
		return dissolve(rename, parent, child);
	if (!strchr(renamed, '.') || strchr(name, '.'))
		return attach(rename, parent, renamed, child);
	/* It may go into a sibling, so it waits until all of them are back. */
	buffer_put(moves, &(struct move){ child, renamed, 1 }, sizeof(struct move));
	return moves->failed ? error_memory(rename->err) : 0;
}

static bool is_not(struct node *child, void *other)
{
	return child != other;
}

/* Removes the dicts on the way to `rest` that a move has emptied. */
static void prune(struct rename *rename, struct node *parent, const char *rest)
{
	struct node *level = find_level(rename, parent, &rest);
	if (!level)
		return;
	prune(rename, level, rest);
	if (!level->child_count && node_has_keys(parent))
		node_filter(parent, is_not, level);
}

static int rename_below(struct rename *rename, struct node *parent)
{
	if (!node_has_children(parent))
		return 0;
	/* A rule with "^" matches only from the root, where every key starts. */
	node_foreach(child, parent)
		if (!rename->rule.anchored && rename_below(rename, child) < 0)
			return error_code(rename->err);

	struct buffer moves = { 0 };
	uint32_t index = 0;
	int rc = 0;
	for (struct node *child = take_children(parent), *next; child && rc == 0; child = next) {
		next = child->next;
		rc = rename_child(rename, parent, child, index++, &moves);
	}
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&moves, struct move); i++)
		rc = insert(rename, parent, BUFFER_ITEMS(&moves, struct move)[i]);
	if (rc == 0 && moves.size)
		prune(rename, parent, rename->old);
	buffer_free(&moves);
	return rc;
}

/* A module's name in the _metadata of the state_dict at `place`, or NULL when memory runs out. */
static const char *rename_module(struct rename *rename, const char *place, const char *module)
{
	struct buffer key = { 0 };
	join(&key, place, strlen(place));
	join(&key, module, strlen(module));
	const char *whole = keep(rename, &key), *new_place = replace_within(rename, place);
	const char *renamed = whole && new_place ? replace_within(rename, whole) : NULL;
	if (!renamed || !new_place[0])
		return renamed;
	const char *inside = after_components(renamed, new_place);
	return inside ? inside : module;
}

/* load_state_dict looks up each module's version there. Later entries are the inner modules, so
 * they replace those of the wrappers whose names they take. */
static int rename_metadata(const struct key_visit *visit, void *context)
{
	struct rename *rename = context;
	struct node *metadata = node_child(visit->node->notes, "_metadata");
	if (!metadata || metadata->kind != NODE_DICT)
		return 0;
	for (struct node *entry = take_children(metadata), *next; entry; entry = next) {
		next = entry->next;
		const char *old = name_of(rename, entry, 0);
		const char *name = old ? rename_module(rename, visit->key, old) : NULL;
		if (!name)
			return -ENOMEM;
		struct node *taken = strcmp(name, old) != 0 ? node_child(metadata, name) : NULL;
		if (taken)
			node_filter(metadata, is_not, taken);
		if (attach(rename, metadata, name, entry) < 0)
			return -ENOMEM;
	}
	return 0;
}

struct census {
	struct arena *arena;
	struct ranking keys;
};

static int count_key(const struct key_visit *visit, void *context)
{
	struct census *census = context;
	const char *key = arena_string(census->arena, visit->key);
	if (key && visit->parent)
		ranking_add(&census->keys, ranking_hash_text(key, 0), key);
	return key ? 0 : -ENOMEM;
}

static int take_census(struct node *root, struct census *census, size_t *repeats, struct error *err)
{
	if (key_walk(root, count_key, census) < 0)
		return error_memory(err);
	int rc = ranking_sort(&census->keys, err);
	*repeats = 0;
	ranking_foreach(run, &census->keys)
		*repeats += run.count - 1;
	return rc;
}

static int name_collision(const struct census *before, const struct census *after,
			  struct error *err)
{
	const struct rank *first = NULL;
	ranking_foreach(run, &after->keys)
		if (run.count > 1 &&
		    run.count > ranking_find(&before->keys, run.ranks[0].hash).count &&
		    (!first || run.ranks[0].order < first->order))
			first = run.ranks;
	return error_set(err, ERROR_INVALID,
			 "two keys would collide as \"%s\"; name more of the path, or rename the "
			 "other first",
			 first ? (const char *)first->item : "");
}

int rewrite_rename(struct rewrite *rewrite, const char *old, const char *new, struct error *err)
{
	struct rename rename = { .rewrite = rewrite, .err = err };
	if (key_rule_parse(old, new, &rename.rule, err) < 0)
		return error_code(err);
	rename.old = arena_copy(rewrite->arena, rename.rule.old, rename.rule.old_size);
	rename.new = arena_copy(rewrite->arena, rename.rule.new, rename.rule.new_size);
	if (!rename.old || !rename.new)
		return error_memory(err);

	/* A tree may have 0 beside "0" from the start; only new repeats are collisions. */
	struct arena keys = { 0 };
	struct census before = { .arena = &keys }, after = { .arena = &keys };
	size_t repeats_before = 0, repeats_after = 0;
	int rc = take_census(rewrite->root, &before, &repeats_before, err);
	if (rc == 0 && key_walk(rewrite->root, rename_metadata, &rename) < 0)
		rc = error_memory(err);
	if (rc == 0)
		rc = rename_below(&rename, rewrite->root);
	if (rc == 0 && !rename.count)
		rc = error_set(err, ERROR_NOT_FOUND, "no key has \"%s\" as whole components", old);
	if (rc == 0)
		rc = take_census(rewrite->root, &after, &repeats_after, err);
	if (rc == 0 && repeats_after > repeats_before)
		rc = name_collision(&before, &after, err);
	rewrite->renamed_count += rename.count;
	ranking_free(&before.keys);
	ranking_free(&after.keys);
	arena_free(&keys);
	return rc;
}
