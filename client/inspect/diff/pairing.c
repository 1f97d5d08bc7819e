#include "client/inspect/diff/pairing.h"

#include "client/inspect/ranking.h"

#include <string.h>

#define PREFIX_COMPONENTS_MAX 16

void rename_prefixes(const char *from, const char *to, size_t *from_size, size_t *to_size)
{
	size_t a = strlen(from), b = strlen(to);
	*from_size = a;
	*to_size = b;
	while (a && b && from[a - 1] == to[b - 1]) {
		a--;
		b--;
		if ((!a || from[a - 1] == '.') && (!b || to[b - 1] == '.')) {
			*from_size = a;
			*to_size = b;
		}
	}
}

const struct leaf *pairing_partner(const struct pairing *pairing, enum side_index side,
				   const struct leaf *leaf)
{
	return pairing->partners[side][leaf - pairing->catalogs[side]->leaves];
}

static void pair(struct pairing *pairing, const struct leaf *before, const struct leaf *after,
		 bool renamed)
{
	size_t index = (size_t)(before - pairing->catalogs[BEFORE]->leaves);
	pairing->partners[BEFORE][index] = after;
	pairing->partners[AFTER][after - pairing->catalogs[AFTER]->leaves] = before;
	pairing->renamed[index] = renamed;
}

/* Pairs the leaves of equal hashes in their order, and frees both rankings. */
static int pair_ranked(struct pairing *pairing, struct ranking sides[2], bool renamed, int rc,
		       struct error *err)
{
	for (int side = BEFORE; rc == 0 && side <= AFTER; side++)
		rc = ranking_sort(&sides[side], err);
	if (rc == 0) {
		ranking_foreach(run, &sides[BEFORE]) {
			struct rank_run others = ranking_find(&sides[AFTER], run.ranks[0].hash);
			for (size_t i = 0; i < run.count && i < others.count; i++)
				pair(pairing, run.ranks[i].item, others.ranks[i].item, renamed);
		}
	}
	ranking_free(&sides[BEFORE]);
	ranking_free(&sides[AFTER]);
	return rc;
}

static int pair_by_name(struct pairing *pairing, void (*name)(const struct leaf *, struct buffer *),
			bool renamed, struct error *err)
{
	struct ranking sides[2] = { 0 };
	struct buffer text = { 0 };
	for (int side = BEFORE; side <= AFTER; side++) {
		catalog_foreach(leaf, pairing->catalogs[side]) {
			if (pairing_partner(pairing, side, leaf))
				continue;
			text.size = 0;
			name(leaf, &text);
			ranking_add(&sides[side], ranking_hash_text(buffer_text(&text), 0), leaf);
		}
	}
	int rc = text.failed ? error_memory(err) : 0;
	buffer_free(&text);
	return pair_ranked(pairing, sides, renamed, rc, err);
}

/* Names a leaf as `ckpt edit` would, which makes a folder's files into one tree. */
static void name_with_tree(const struct leaf *leaf, struct buffer *out)
{
	buffer_printf(out, "%s%s%s", leaf->tree, leaf->tree[0] && leaf->key[0] ? "." : "",
		      leaf->key);
}

/* A JSON file's keys are common words, which mean something else in another file. */
static void name_alone(const struct leaf *leaf, struct buffer *out)
{
	buffer_printf(out, "%s%s", document_is_json(leaf->document) ? leaf->tree : "", leaf->key);
}

static void name_unwrapped(const struct leaf *leaf, struct buffer *out)
{
	buffer_printf(out, "%s", document_is_json(leaf->document) ? leaf->tree : "");
	for (const char *rest = leaf->key; *rest;) {
		size_t size = strcspn(rest, "."), dot = rest[size] == '.';
		if (!dot || !wrapper_origin(rest, size))
			buffer_put(out, rest, size + dot);
		rest += size + dot;
	}
}

int pairing_by_key(struct catalog *before, struct catalog *after, struct pairing *pairing,
		   struct error *err)
{
	*pairing = (struct pairing){
		.catalogs = { before, after },
		.partners = { arena_array(&before->arena, before->count + 1, sizeof(void *)),
			      arena_array(&before->arena, after->count + 1, sizeof(void *)) },
		.renamed = arena_array(&before->arena, before->count + 1, sizeof(bool)),
	};
	if (!pairing->partners[BEFORE] || !pairing->partners[AFTER] || !pairing->renamed)
		return error_memory(err);
	int rc = pair_by_name(pairing, name_with_tree, false, err);
	return rc < 0 ? rc : pair_by_name(pairing, name_alone, false, err);
}

/* The first `size` bytes of a leaf's key, which are empty or end in a dot. */
struct prefix {
	const struct leaf *leaf;
	size_t size;
};

static size_t list_prefixes(const struct leaf *leaf, struct prefix out[PREFIX_COMPONENTS_MAX])
{
	size_t count = 0;
	out[count++] = (struct prefix){ leaf, 0 };
	for (const char *dot = leaf->key;
	     count < PREFIX_COMPONENTS_MAX && (dot = strchr(dot, '.'));)
		out[count++] = (struct prefix){ leaf, (size_t)(++dot - leaf->key) };
	return count;
}

static XXH128_hash_t prefix_hash(const struct prefix *prefix)
{
	return ranking_hash(prefix->leaf->key, prefix->size, 0);
}

static uint64_t leaf_form(const struct leaf *leaf)
{
	return leaf->tensor ? view_form(leaf->tensor) : 0;
}

/* Adds the rule that renames `from` to `to`: the new prefix, under the hash of the old prefix. */
static void add_rule(struct pairing *pairing, struct ranking *rules, const struct leaf *from,
		     const struct leaf *to)
{
	struct prefix old = { .leaf = from };
	struct prefix *new = arena_array(&pairing->catalogs[BEFORE]->arena, 1, sizeof *new);
	if (!new) {
		rules->ranks.failed = true;
		return;
	}
	new->leaf = to;
	rename_prefixes(from->key, to->key, &old.size, &new->size);
	if (from->key[old.size])
		ranking_add(rules, prefix_hash(&old), new);
}

static void try_rules(struct pairing *pairing, const struct leaf *leaf, const struct ranking *rules,
		      const struct ranking *targets, struct buffer *key)
{
	struct prefix prefixes[PREFIX_COMPONENTS_MAX];
	size_t count = list_prefixes(leaf, prefixes);
	for (size_t i = 0; i < count; i++) {
		struct rank_run rule = ranking_find(rules, prefix_hash(&prefixes[i]));
		if (!rule.count)
			continue;
		const struct prefix *new = rule.ranks[0].item;
		key->size = 0;
		buffer_put(key, new->leaf->key, new->size);
		buffer_printf(key, "%s", leaf->key + prefixes[i].size);
		struct rank_run found =
			ranking_find(targets, ranking_hash_text(buffer_text(key), 0));
		if (found.count && !pairing_partner(pairing, AFTER, found.ranks[0].item)) {
			pair(pairing, leaf, found.ranks[0].item, true);
			return;
		}
	}
}

/* Pairs the unpaired leaves whose keys a rule turns into each other, and frees the rules. */
static int apply_rules(struct pairing *pairing, struct ranking *rules, struct error *err)
{
	struct ranking targets = { 0 };
	struct buffer key = { 0 };
	catalog_foreach(leaf, pairing->catalogs[AFTER])
		if (!pairing_partner(pairing, AFTER, leaf))
			ranking_add(&targets, ranking_hash_text(leaf->key, 0), leaf);
	int rc = ranking_sort(&targets, err);
	if (rc == 0)
		rc = ranking_sort(rules, err);
	catalog_foreach(leaf, pairing->catalogs[BEFORE])
		if (rc == 0 && !pairing_partner(pairing, BEFORE, leaf))
			try_rules(pairing, leaf, rules, &targets, &key);
	buffer_free(&key);
	ranking_free(&targets);
	ranking_free(rules);
	return rc;
}

/* Adds a subtree under a hash of its contents, as one leaf that equal subtrees choose alike. */
static void sign_subtree(struct rank_run members, struct ranking *signatures)
{
	XXH128_hash_t signature = { 0 };
	const struct leaf *chosen = NULL;
	uint64_t highest = 0;
	bool has_tensor = false;
	for (size_t i = 0; i < members.count; i++) {
		const struct prefix *prefix = members.ranks[i].item;
		XXH128_hash_t hash = ranking_hash_text(prefix->leaf->key + prefix->size,
						       leaf_form(prefix->leaf));
		signature.low64 += hash.low64;
		signature.high64 += hash.high64;
		has_tensor |= prefix->leaf->tensor != NULL;
		if (hash.low64 >= highest) {
			highest = hash.low64;
			chosen = prefix->leaf;
		}
	}
	if (members.count > 1 && has_tensor)
		ranking_add(signatures, signature, chosen);
}

static int sign_subtrees(struct pairing *pairing, enum side_index side, struct ranking *signatures,
			 struct error *err)
{
	struct arena arena = { 0 };
	struct ranking subtrees = { 0 };
	catalog_foreach(leaf, pairing->catalogs[side]) {
		if (pairing_partner(pairing, side, leaf))
			continue;
		struct prefix *prefixes =
			arena_array(&arena, PREFIX_COMPONENTS_MAX, sizeof *prefixes);
		subtrees.ranks.failed |= !prefixes;
		for (size_t i = 0, count = prefixes ? list_prefixes(leaf, prefixes) : 0; i < count;
		     i++)
			ranking_add(&subtrees, prefix_hash(&prefixes[i]), &prefixes[i]);
	}
	int rc = ranking_sort(&subtrees, err);
	ranking_foreach(members, &subtrees)
		sign_subtree(members, signatures);
	ranking_free(&subtrees);
	arena_free(&arena);
	return rc < 0 ? rc : ranking_sort(signatures, err);
}

/* A subtree has moved if exactly one on each side has its names, dtypes and shapes. */
static int pair_moved_subtrees(struct pairing *pairing, struct error *err)
{
	struct ranking signatures[2] = { 0 }, rules = { 0 };
	int rc = sign_subtrees(pairing, BEFORE, &signatures[BEFORE], err);
	if (rc == 0)
		rc = sign_subtrees(pairing, AFTER, &signatures[AFTER], err);
	if (rc == 0) {
		ranking_foreach(run, &signatures[BEFORE]) {
			struct rank_run others =
				ranking_find(&signatures[AFTER], run.ranks[0].hash);
			if (run.count == 1 && others.count == 1)
				add_rule(pairing, &rules, run.ranks[0].item, others.ranks[0].item);
		}
		rc = apply_rules(pairing, &rules, err);
	}
	ranking_free(&signatures[BEFORE]);
	ranking_free(&signatures[AFTER]);
	return rc;
}

/* Single numbers are equal by chance too often. */
static bool may_pair_by_content(const struct pairing *pairing, enum side_index side,
				const struct leaf *leaf)
{
	return leaf->tensor && tensor_elements(leaf->tensor) > 1 &&
	       !pairing_partner(pairing, side, leaf);
}

static int rank_contents(struct pairing *pairing, enum side_index side, bool by_reading,
			 struct ranking *contents, struct error *err)
{
	enum side_index other = side == BEFORE ? AFTER : BEFORE;
	struct ranking forms = { 0 };
	catalog_foreach(leaf, pairing->catalogs[other])
		if (may_pair_by_content(pairing, other, leaf))
			ranking_add(&forms, (XXH128_hash_t){ .low64 = leaf_form(leaf) }, leaf);
	int rc = ranking_sort(&forms, err);

	catalog_foreach(leaf, pairing->catalogs[side]) {
		if (rc < 0 || !may_pair_by_content(pairing, side, leaf) ||
		    !ranking_find(&forms, (XXH128_hash_t){ .low64 = leaf_form(leaf) }).count)
			continue;
		struct view view = { pairing->catalogs[side]->source, leaf->tensor };
		struct view_content content;
		bool known = true;
		rc = by_reading ? view_read_content(view, &content, err)
				: view_digest(view, &content.hash, &known, err);
		if (rc == 0 && known)
			ranking_add(contents, content.hash, leaf);
	}
	ranking_free(&forms);
	return rc;
}

static int pair_by_content(struct pairing *pairing, bool by_reading, struct error *err)
{
	struct ranking sides[2] = { 0 };
	int rc = rank_contents(pairing, BEFORE, by_reading, &sides[BEFORE], err);
	if (rc == 0)
		rc = rank_contents(pairing, AFTER, by_reading, &sides[AFTER], err);
	return pair_ranked(pairing, sides, true, rc, err);
}

int pairing_by_rename(struct pairing *pairing, struct error *err)
{
	if (pair_by_name(pairing, name_unwrapped, true, err) < 0 ||
	    pair_moved_subtrees(pairing, err) < 0 || pair_by_content(pairing, false, err) < 0 ||
	    pair_by_content(pairing, true, err) < 0)
		return error_code(err);

	/* The neighbours of a renamed leaf have probably been renamed in the same way. */
	struct ranking rules = { 0 };
	const struct catalog *before = pairing->catalogs[BEFORE];
	for (size_t i = 0; i < before->count; i++)
		if (pairing->renamed[i])
			add_rule(pairing, &rules, &before->leaves[i], pairing->partners[BEFORE][i]);
	return apply_rules(pairing, &rules, err);
}
