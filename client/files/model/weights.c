/* The search narrows the selected tensors in three steps: to one file, to one subtree of it, and to
 * one attribute of a Lightning module. A tensor that is ruled out loses its name. The entries are
 * in the order of key_walk, so those of a subtree are consecutive. */
#include "client/files/model/weights.h"

#include "client/files/model/companions.h"
#include "client/files/model/floats.h"
#include "client/formats/reader.h"
#include "proto/frame.h"
#include "proto/key.h"

#include <fnmatch.h>
#include <stdio.h>
#include <sys/param.h>

#define FILES_LISTED 6

/* What a name suggests that its tensors are. The first of these that a level has is taken. */
enum role {
	ROLE_MODEL,
	ROLE_ASIDE, /* an average of the weights, or the state of a loss */
	ROLE_TRAINING,
	ROLE_NOTHING,
};

/* clang-format off */
static const char *const training_names[] = {
	"*optim*", "opt", "opt_state*", "*_opt", "*scheduler", "*schedulers", "rng*", "*_rng*",
	"random_state*", "*loader*", "loops", "callbacks", NULL };
static const char *const aside_names[] = {
	"ema", "ema_*", "*_ema", "*_ema_*", "loss*", "*_loss", "criterion", "*metric*", NULL };

/* These two lists are in order of preference. */
static const char *const model_names[] = {
	"state_dict", "model", "model_state_dict", "model_state", "module", "net", NULL };
static const char *const model_files[] = {
	"model.safetensors", "adapter_model.safetensors", "diffusion_pytorch_model.safetensors",
	"pytorch_model.bin", "adapter_model.bin", "diffusion_pytorch_model.bin",
	"pytorch_model_fsdp.bin", "pytorch_model_fsdp_0", ZERO_WEIGHTS_NAME, "model", "model.pt*",
	NULL };
/* clang-format on */

#define UNLISTED SIZE_MAX

static size_t place_among(const char *const *patterns, const char *name)
{
	for (size_t i = 0; patterns[i]; i++)
		if (fnmatch(patterns[i], name, FNM_CASEFOLD) == 0)
			return i;
	return UNLISTED;
}

struct search {
	struct source *source;
	struct weights *weights;
	struct export_entry *entries;
	size_t count;
	bool is_selected; /* the user has chosen keys, so none is left out for a mere preference */
	struct buffer prefix;
	bool failed; /* for lack of memory */
};

/* Some entries that belong together: a file, a subtree, or the keys with one first component. */
struct group {
	const char *name;
	const struct node *node; /* of a subtree */
	size_t from, to;
	enum role role;
	bool holds_weights;
};

#define group_foreach(each, groups)                                                                \
	for (struct group *each = BUFFER_ITEMS(groups, struct group);                              \
	     (each) &&                                                                             \
	     (each) < BUFFER_ITEMS(groups, struct group) + BUFFER_COUNT(groups, struct group);     \
	     (each)++)

static const char *keep(struct search *search, const void *text, size_t size)
{
	const char *copy = arena_copy(&search->weights->plan.arena, text, size);
	search->failed |= !copy;
	return copy ? copy : "";
}

/* ZeRO-3 leaves empty tensors in the place of parameters, beside real buffers. */
static bool holds_weights(const struct search *search, size_t from, size_t to)
{
	size_t real = 0, empty = 0;
	for (size_t i = from; i < to; i++) {
		const struct tensor *tensor = search->entries[i].node->tensor;
		if (search->entries[i].name && tensor->dims && floats_dtype(tensor))
			*(tensor_elements(tensor) ? &real : &empty) += 1;
	}
	return real > empty;
}

static enum role role_of(struct search *search, const char *name)
{
	const char *stem = keep(search, name, strcspn(name, "."));
	if (place_among(training_names, stem) != UNLISTED)
		return ROLE_TRAINING;
	return !search->is_selected && place_among(aside_names, stem) != UNLISTED ? ROLE_ASIDE
										  : ROLE_MODEL;
}

static void group_add(struct search *search, struct buffer *groups, struct group group)
{
	group.holds_weights = holds_weights(search, group.from, group.to);
	if (group.from < group.to)
		buffer_put(groups, &group, sizeof(group));
	search->failed |= groups->failed;
}

static void group_drop(struct search *search, struct group *group, bool tells)
{
	struct buffer *left_out = &search->weights->left_out;
	size_t count = BUFFER_COUNT(left_out, const char *);
	if (tells && group->holds_weights &&
	    (!count || strcmp(BUFFER_ITEMS(left_out, const char *)[count - 1], group->name) != 0))
		buffer_put(left_out, (const void *)&group->name, sizeof(group->name));
	for (size_t i = group->from; i < group->to; i++)
		search->entries[i].name = NULL;
	group->holds_weights = false;
}

/* Drops the groups whose role comes after the first that has weights. */
static void groups_sift(struct search *search, struct buffer *groups, bool tells)
{
	enum role first = search->is_selected ? ROLE_TRAINING : ROLE_ASIDE;
	group_foreach(group, groups)
		if (group->holds_weights)
			first = MIN(first, group->role);
	group_foreach(group, groups)
		if (group->role > first)
			group_drop(search, group, tells);
}

/* Gives the group that is the model, or NULL: the only one with weights, or else the one that is
 * named as a model. Groups of one name count as one. */
static const struct group *groups_pick(const struct search *search, const struct buffer *groups,
				       bool *is_alone)
{
	const struct group *best = NULL;
	*is_alone = true;
	group_foreach(group, groups) {
		if (!group->holds_weights)
			continue;
		*is_alone &= !best || strcmp(best->name, group->name) == 0;
		if (!best ||
		    place_among(model_names, group->name) < place_among(model_names, best->name))
			best = group;
	}
	bool is_named = best && place_among(model_names, best->name) != UNLISTED;
	return *is_alone || (is_named && !search->is_selected) ? best : NULL;
}

/* Drops every other group, and adds the name to the prefix. */
static void groups_enter(struct search *search, struct buffer *groups, const char *name)
{
	group_foreach(group, groups)
		if (strcmp(group->name, name) != 0)
			group_drop(search, group, true);
	buffer_printf(&search->prefix, "%s.", name);
}

/* ---- The file ---- */

/* The shards of a set, and the one data file of a DCP folder that an adapter saved, have the name
 * of the whole. */
static const char *file_name(struct search *search, const char *name)
{
	const char *base = name_base(name), *of = strstr(base, "-of-"), *number = of;
	if (base > name && name_ends_with(name, ".distcp"))
		return keep(search, name, (size_t)(base - name - 1));
	while (number && number > base && strchr("0123456789", number[-1]))
		number--;
	if (number == of || number == base || number[-1] != '-')
		return name;
	struct buffer whole = { 0 };
	buffer_printf(&whole, "%.*s%s", (int)(number - name - 1), name,
		      of + strlen("-of-") + strspn(of + strlen("-of-"), "0123456789"));
	name = keep(search, buffer_text(&whole), whole.size);
	search->failed |= whole.failed;
	buffer_free(&whole);
	return name;
}

static size_t depth_of(const char *name)
{
	size_t depth = 0;
	for (; (name = strchr(name, '/')); name++)
		depth++;
	return depth;
}

/* Whether the first file is to be preferred: it has a usual name and lies higher, or the more usual
 * name in the same folder. */
static bool file_beats(const char *a, const char *b)
{
	size_t place_a = place_among(model_files, name_base(a));
	size_t place_b = place_among(model_files, name_base(b));
	if (place_a == UNLISTED || place_b == UNLISTED)
		return place_a < place_b;
	if (depth_of(a) != depth_of(b))
		return depth_of(a) < depth_of(b);
	return place_a < place_b && strncmp(a, b, (size_t)(name_base(a) - a)) == 0;
}

/* Lists the files. Of DeepSpeed's folders, the file "latest" says which one counts. */
static int files_list(struct search *search, struct buffer *files, struct error *err)
{
	struct buffer latest = { 0 };
	int rc = search->is_selected ? 0 : plain_file_read(search->source, "latest", &latest, err);
	const char *tag = buffer_text(&latest);
	size_t tag_size = strcspn(tag, "\r\n ");
	for (size_t from = 0, to = 0; rc == 0 && from < search->count; from = to) {
		const struct document *document = search->entries[from].document;
		const char *name = file_name(search, document->name);
		for (const struct document *last = document; to < search->count; to++) {
			const struct document *next = search->entries[to].document;
			if (next != last && strcmp(file_name(search, next->name), name) != 0)
				break;
			last = next;
		}
		struct group file = { name, .from = from, .to = to };
		file.role = search->source->document_count > 1 ? role_of(search, name_base(name))
							       : ROLE_MODEL;
		if (tag_size && strcmp(name_base(name), ZERO_WEIGHTS_NAME) == 0 &&
		    (strncmp(name, tag, tag_size) != 0 || name[tag_size] != '/'))
			file.role = ROLE_NOTHING;
		group_add(search, files, file);
	}
	buffer_free(&latest);
	return rc;
}

static int file_choose(struct search *search, struct group *chosen, struct error *err)
{
	struct buffer files = { 0 }, rivals = { 0 };
	int rc = files_list(search, &files, err);
	groups_sift(search, &files, false);
	const struct group *best = NULL;
	group_foreach(file, &files)
		if (file->holds_weights && (!best || file_beats(file->name, best->name)))
			best = file;

	size_t count = 0;
	group_foreach(file, &files) {
		if (file != best && (!file->holds_weights || file_beats(best->name, file->name)))
			group_drop(search, file, false);
		else if (count++ <= FILES_LISTED)
			buffer_printf(&rivals, "%s%s", count > 1 ? ", " : "",
				      count > FILES_LISTED ? "..." : file->name);
	}
	if (rc == 0 && count > 1)
		rc = error_set(err, ERROR_INVALID,
			       "%s has weights in several files; choose one with --only: %s",
			       search->source->name, buffer_text(&rivals));
	if (best)
		*chosen = *best;
	buffer_free(&files);
	buffer_free(&rivals);
	return rc;
}

/* ---- The subtree ---- */

/* Where the entries of a node end, if they begin at `at`. */
static size_t span_end(const struct search *search, const struct node *node, size_t at)
{
	if (at < search->count && search->entries[at].node == node)
		return at + 1;
	node_foreach(child, node)
		at = span_end(search, child, at);
	return at;
}

/* Whether the node is or holds what PyTorch's state_dict gives, in which names have dots. */
static bool holds_state_dict(const struct node *node, bool looks_below)
{
	node_foreach(child, node)
		if (child->kind == NODE_TENSOR ? child->key && child->key->kind == NODE_STRING &&
							 strchr(child->key->text.bytes, '.')
					       : looks_below && holds_state_dict(child, true))
			return true;
	return node_child(node->notes, "module") || node_child(node->notes, "_metadata");
}

static void children_list(struct search *search, const struct group *level, struct buffer *children)
{
	struct buffer name = { 0 };
	uint32_t index = 0;
	size_t at = level->from;
	node_foreach(child, level->node) {
		name.size = 0;
		key_component(child, index++, &name);
		struct group group = { .node = child, .from = at };
		group.to = at = span_end(search, child, at);
		if (group.from == group.to)
			continue;
		group.name = keep(search, buffer_text(&name), name.size);
		/* A tensor within the model may have any name. */
		if (node_child(child, "param_groups"))
			group.role = ROLE_TRAINING;
		else if (node_has_children(child) ||
			 (!search->prefix.size && !strchr(group.name, '.')))
			group.role = role_of(search, group.name);
		group_add(search, children, group);
	}
	search->failed |= name.failed;
	buffer_free(&name);
}

/* Drops the training state among the children. Gives true if it has gone on into one of them. */
static bool level_descend(struct search *search, struct group *level)
{
	if (node_child(level->node->notes, "module"))
		return false;
	struct buffer children = { 0 };
	children_list(search, level, &children);
	groups_sift(search, &children, true);

	/* Nested dicts, as JAX has them, may be layers of the model itself. So a child is entered
	 * only if something shows that it is the whole model. */
	bool is_alone;
	const struct group *child = groups_pick(search, &children, &is_alone);
	bool enters =
		child && node_has_children(child->node) && !holds_state_dict(level->node, false) &&
		(holds_state_dict(child->node, true) ||
		 (is_alone && (level->node->child_count > 1 || strcmp(child->name, "params") == 0 ||
			       place_among(model_names, child->name) != UNLISTED)));
	if (enters) {
		*level = *child;
		groups_enter(search, &children, child->name);
	}
	buffer_free(&children);
	return enters && strcmp(level->name, "params") != 0;
}

/* ---- Prefixes within dotted names ---- */

/* Lists the runs of entries whose keys go on with the same component after the prefix. */
static void components_list(struct search *search, struct buffer *groups)
{
	const struct export_entry *entries = search->entries;
	size_t skipped = search->prefix.size;
	groups->size = 0;
	for (size_t from = 0, to = 1; from < search->count; from = to++) {
		if (!entries[from].name)
			continue;
		const char *rest = entries[from].name + MIN(skipped, strlen(entries[from].name));
		size_t size = strcspn(rest, ".");
		while (to < search->count && rest[size] &&
		       (!entries[to].name ||
			strncmp(entries[to].name, entries[from].name, skipped + size + 1) == 0))
			to++;
		struct group group = { keep(search, rest, size), .from = from, .to = to };
		group.node = rest[size] ? NULL : entries[from].node;
		group.role = role_of(search, group.name);
		group_add(search, groups, group);
	}
}

/* A Lightning module has the model as an attribute, and a state that was flattened into one
 * safetensors file has the optimizer beside it. Elsewhere "model." is part of the names. */
static bool is_within_holder(const struct search *search)
{
	for (uint32_t i = 0; i < search->source->document_count; i++)
		if (node_child(search->source->documents[i].root, "pytorch-lightning_version"))
			return true;
	for (size_t i = 0; !search->prefix.size && i < search->count; i++)
		if (search->entries[i].name &&
		    fnmatch("optim*.state.*", search->entries[i].name, 0) == 0)
			return true;
	return false;
}

static void components_descend(struct search *search)
{
	struct buffer groups = { 0 };
	for (bool has_holder = is_within_holder(search);;) {
		components_list(search, &groups);
		if (has_holder)
			groups_sift(search, &groups, true);
		bool is_alone;
		const struct group *group = groups_pick(search, &groups, &is_alone);
		if (!group || group->node)
			break;
		if (!is_alone || !wrapper_origin(group->name, strlen(group->name))) {
			if (!has_holder)
				break;
			has_holder = false;
		}
		groups_enter(search, &groups, group->name);
	}
	buffer_free(&groups);
}

/* ---- The result ---- */

/* Buffers, such as batch norm's statistics, differ between the ranks of a sound job, and every
 * framework keeps rank 0's. Parameters that differ mean that no rank has the whole model. A
 * checkpoint does not say which is which, so any matrix counts as a parameter, as experts do. */
static int rank_resolve(struct search *search, struct export_entry *entry, struct error *err)
{
	const char *dot = strrchr(entry->name, '.');
	const char *name = keep(search, entry->name, dot ? (size_t)(dot - entry->name) : 0);
	if (entry->node->tensor->dims < 2 && !name_ends_with(name, "weight") &&
	    !name_ends_with(name, "bias"))
		entry->name = entry->rank_place == 1 ? name : NULL;
	else if (!search->is_selected)
		return error_set(err, ERROR_INVALID,
				 "\"%s\" differs between the ranks of %s, and is not marked as "
				 "sharded; with --only, each rank's is written under its number",
				 name, search->source->name);
	return 0;
}

int weights_find(struct source *source, struct selection *selection, struct weights *weights,
		 struct error *err)
{
	struct export_plan *plan = &weights->plan;
	int rc = export_gather(source, selection, plan, err);
	struct search search = { source, weights, BUFFER_ITEMS(&plan->entries, struct export_entry),
				 plan->count, .is_selected = selection->count > 0 };
	struct group level = { .name = "" };
	if (rc < 0 || (rc = file_choose(&search, &level, err)) < 0)
		return rc;
	weights->file = level.name;
	if (level.holds_weights) {
		/* The shards of a set are each a flat part of one state_dict. */
		const struct document *document = search.entries[level.from].document;
		level.node = document->root;
		while (document == search.entries[level.to - 1].document &&
		       level_descend(&search, &level))
			;
		components_descend(&search);
	}
	if (!holds_weights(&search, 0, search.count))
		rc = error_set(err, ERROR_NOT_FOUND,
			       "%s has no weights%s; `ckpt show` lists its keys, and --only takes "
			       "any of them",
			       source->name, search.is_selected ? " under those keys" : "");

	plan->count = 0;
	for (size_t i = 0; rc == 0 && i < search.count; i++) {
		if (search.entries[i].name && search.entries[i].rank_place)
			rc = rank_resolve(&search, &search.entries[i], err);
		if (search.entries[i].name)
			search.entries[plan->count++] = search.entries[i];
	}
	plan->entries.size = plan->count * sizeof(*search.entries);
	weights->prefix =
		keep(&search, buffer_text(&search.prefix), MAX(search.prefix.size, 1) - 1);
	if (search.failed || search.prefix.failed || weights->left_out.failed)
		rc = error_memory(err);
	buffer_free(&search.prefix);
	return rc < 0 ? rc : export_name(plan, err);
}

json_t *weights_left_out(const struct weights *weights)
{
	json_t *names = json_array();
	for (size_t i = 0; i < BUFFER_COUNT(&weights->left_out, const char *); i++)
		json_array_append_new(names,
				      json_text(BUFFER_ITEMS(&weights->left_out, const char *)[i]));
	return names;
}

void weights_free(struct weights *weights)
{
	export_plan_free(&weights->plan);
	buffer_free(&weights->left_out);
}
