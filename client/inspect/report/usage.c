/* Charges each blob to one tensor, and adds the charges up. */
#include "client/inspect/report/usage.h"

#include "client/inspect/datum.h"
#include "client/inspect/outline.h"
#include "client/inspect/ranking.h"
#include "proto/field.h"
#include "proto/quantity.h"

/* Of a source with more keys than this, the subtrees under this share of it are summed. */
#define SUBTREES_LISTED_MAX 65536

struct usage {
	struct catalog *catalog;
	uint64_t *charges;     /* bytes on disk, for each leaf */
	uint64_t shared_bytes; /* with other checkpoints */
	int64_t depth_max;
	uint64_t slight_implied_bytes, slight_disk_bytes; /* 0 if every subtree is listed */
};

/* Charges each blob to the largest tensor that views it. */
static int charge_blobs(struct usage *usage, struct error *err)
{
	struct catalog *catalog = usage->catalog;
	uint32_t blob_count = catalog->source->blob_count;
	const struct blob_facts *facts;
	int rc = source_blob_facts(catalog->source, &facts, err);
	if (rc < 0)
		return rc;
	const struct leaf **payers = arena_array(&catalog->arena, blob_count + 1U, sizeof(void *));
	if (!payers)
		return error_memory(err);
	catalog_foreach(leaf, catalog) {
		for (uint32_t i = 0; leaf->tensor && i < leaf->tensor->piece_count; i++) {
			const struct leaf **payer = &payers[leaf->tensor->pieces[i].blob];
			if (!*payer || tensor_bytes(leaf->tensor) > tensor_bytes((*payer)->tensor))
				*payer = leaf;
		}
	}

	/* A store keeps equal blobs once. */
	struct ranking contents = { 0 };
	for (uint32_t i = 0; i < blob_count; i++)
		ranking_add(&contents,
			    ranking_hash((const char *)facts[i].digest, sizeof facts[i].digest,
					 facts[i].known ? 0 : i + 1U),
			    &facts[i]);
	rc = ranking_sort(&contents, err);
	ranking_foreach(run, &contents) {
		size_t blob = run.ranks[0].order;
		if (payers[blob])
			usage->charges[payers[blob] - catalog->leaves] += facts[blob].stored_bytes;
		if (facts[blob].known && facts[blob].own_bytes < facts[blob].stored_bytes)
			usage->shared_bytes += facts[blob].stored_bytes - facts[blob].own_bytes;
	}
	ranking_free(&contents);
	return rc;
}

/* The least that a value takes, in any of the formats; enough to find a huge list or string. */
static uint64_t value_bytes(const struct node *node)
{
	if (node->kind == NODE_STRING || node->kind == NODE_BYTES)
		return node->text.size;
	if (node->kind == NODE_FLOAT)
		return sizeof(double);
	uint64_t size = 1;
	if (node->kind != NODE_CODE)
		node_foreach(item, node)
			size += value_bytes(item);
	return size;
}

static void charge_rows(const struct usage *usage, struct row *row)
{
	if (row->leaf)
		row->disk_bytes = row->leaf->tensor
					  ? usage->charges[row->leaf - usage->catalog->leaves]
					  : value_bytes(row->node);
	row_foreach(child, row) {
		charge_rows(usage, child);
		row->disk_bytes = bytes_add(row->disk_bytes, child->disk_bytes);
	}
}

static json_t *sizes_json(const char *label, const char *name, uint64_t implied, uint64_t disk)
{
	return json_pack("{so sI sI}", label, datum_json_text(name), "implied_bytes",
			 (json_int_t)implied, "disk_bytes", (json_int_t)disk);
}

/* Orders a ranking by falling size. */
static XXH128_hash_t largest_first(uint64_t implied, uint64_t disk)
{
	return (XXH128_hash_t){ .high64 = UINT64_MAX - disk, .low64 = UINT64_MAX - implied };
}

static json_t *subtrees_json(const struct usage *usage, const struct row *parent, int64_t depth);

/* A level with one child says nothing about sizes, so it costs no depth. */
static json_t *subtree_json(const struct usage *usage, const struct row *row, int64_t depth)
{
	struct buffer name = { 0 }, key = { 0 };
	for (; row->child_count == 1 && !row->is_tree && !row->leaf; row = row->first)
		buffer_printf(&name, "%s.", row->name);
	buffer_printf(&name, "%s", row->name);
	row_key(row, &key);
	json_t *json = sizes_json("name", buffer_text(&name), row->implied_bytes, row->disk_bytes);
	datum_json_set(&json, "key", datum_json_text(buffer_text(&key)));
	datum_json_set(&json, "tensors", json_integer((json_int_t)row->tensor_count));
	if (row->node && row->node->kind == NODE_CODE)
		datum_json_set(&json, "callable", datum_json_text(row->node->type));
	if (row->first && depth < usage->depth_max)
		datum_json_set(&json, "subtrees", subtrees_json(usage, row, depth + 1));
	buffer_free(&name);
	buffer_free(&key);
	return json;
}

static json_t *subtrees_json(const struct usage *usage, const struct row *parent, int64_t depth)
{
	struct ranking sizes = { 0 };
	struct error ignored;
	char name[32];
	struct row others = { .name = name, .is_tree = true };
	size_t other_count = 0;
	row_foreach(child, parent) {
		if (child->implied_bytes >= usage->slight_implied_bytes ||
		    child->disk_bytes >= usage->slight_disk_bytes) {
			ranking_add(&sizes, largest_first(child->implied_bytes, child->disk_bytes),
				    child);
			continue;
		}
		others.implied_bytes = bytes_add(others.implied_bytes, child->implied_bytes);
		others.disk_bytes = bytes_add(others.disk_bytes, child->disk_bytes);
		others.tensor_count += child->tensor_count;
		other_count++;
	}
	snprintf(name, sizeof name, "(%zu small)", other_count);
	if (other_count)
		ranking_add(&sizes, largest_first(others.implied_bytes, others.disk_bytes),
			    &others);
	json_t *json = ranking_sort(&sizes, &ignored) == 0 ? json_array() : NULL;
	ranking_foreach(run, &sizes)
		for (size_t i = 0; i < run.count; i++)
			datum_json_append(&json, subtree_json(usage, run.ranks[i].item, depth));
	ranking_free(&sizes);
	return json;
}

static json_t *dtypes_json(const struct usage *usage)
{
	struct ranking dtypes = { 0 };
	struct error ignored;
	catalog_foreach(leaf, usage->catalog)
		if (leaf->tensor)
			ranking_add(&dtypes, ranking_hash_text(leaf->tensor->dtype, 0), leaf);
	json_t *json = ranking_sort(&dtypes, &ignored) == 0 ? json_array() : NULL;
	ranking_foreach(run, &dtypes) {
		const struct leaf *leaf = NULL;
		uint64_t implied = 0, disk = 0;
		for (size_t i = 0; i < run.count; i++) {
			leaf = run.ranks[i].item;
			implied = bytes_add(implied, tensor_bytes(leaf->tensor));
			disk = bytes_add(disk, usage->charges[leaf - usage->catalog->leaves]);
		}
		size_t place = 0;
		while (place < json_array_size(json) &&
		       field_integer(json_array_get(json, place), "disk_bytes") >= (json_int_t)disk)
			place++;
		json_array_insert_new(json, place,
				      sizes_json("dtype", leaf->tensor->dtype, implied, disk));
	}
	ranking_free(&dtypes);
	return json;
}

int usage_of_source(struct catalog *catalog, int64_t depth_max, json_t **report,
		    uint64_t *tree_bytes, struct error *err)
{
	const struct source *source = catalog->source;
	struct usage usage = { .catalog = catalog, .depth_max = depth_max };
	struct row *root;
	usage.charges = arena_array(&catalog->arena, catalog->count + 1, sizeof(uint64_t));
	if (!usage.charges)
		return error_memory(err);
	if (charge_blobs(&usage, err) < 0 || outline_build(catalog, &root, err) < 0)
		return error_code(err);
	charge_rows(&usage, root);
	*tree_bytes = root->disk_bytes;
	if (catalog->count > SUBTREES_LISTED_MAX) {
		usage.slight_implied_bytes = root->implied_bytes / SUBTREES_LISTED_MAX + 1;
		usage.slight_disk_bytes = root->disk_bytes / SUBTREES_LISTED_MAX + 1;
	}

	uint64_t total_bytes = source->info ? root->disk_bytes : 0;
	for (uint32_t i = 0; !source->info && i < source->file_count; i++)
		total_bytes += source->files[i].size_bytes;
	json_t *json = sizes_json("source", source->name, root->implied_bytes, total_bytes);
	datum_json_set(&json, "subtrees", subtrees_json(&usage, root, 1));
	datum_json_set(&json, "dtypes", dtypes_json(&usage));
	if (source->info)
		datum_json_set(&json, "shared_bytes", json_integer((json_int_t)usage.shared_bytes));
	return datum_json_finish(0, json, report, err);
}

int usage_add_run(ckpt_client *client, const json_t *info, json_t *report, struct error *err)
{
	json_t *name = json_object_get(info, "run"), *runs = NULL, *checkpoints = NULL, *run;
	char owner[24];
	snprintf(owner, sizeof owner, "%lld", field_integer(info, "uid"));
	int rc = client_collect(client, json_pack("{ss ss}", "op", "runs", "owner", owner),
				client_deadline(client, 0), &runs, err);
	if (rc == 0)
		rc = client_collect(client,
				    json_pack("{ss sO sb ss}", "op", "list", "run", name, "sizes",
					      true, "owner", owner),
				    client_deadline(client, 0), &checkpoints, err);
	size_t index;
	json_array_foreach(runs, index, run) {
		if (rc < 0 || !json_equal(json_object_get(run, "run"), name))
			continue;
		json_t *totals =
			json_pack("{sO sI sI sO}", "run", name, "logical_bytes",
				  field_integer(run, "logical_bytes"), "stored_bytes",
				  field_integer(run, "stored_bytes"), "checkpoints", checkpoints);
		rc = json_object_set_new(report, "run", totals) < 0 ? error_memory(err) : 0;
	}
	json_decref(runs);
	json_decref(checkpoints);
	return rc;
}

int usage_of_store(ckpt_client *client, const char *owner, json_t **report, struct error *err)
{
	json_t *runs = NULL, *status = NULL, *run;
	int rc = client_collect(client,
				json_pack("{ss so}", "op", "runs", "owner", json_text(owner)),
				client_deadline(client, 0), &runs, err);
	if (rc == 0)
		rc = client_call(client,
				 json_pack("{ss so}", "op", "status", "owner", json_text(owner)),
				 client_deadline(client, 0), &status, err);
	json_int_t implied = 0, stored = 0;
	size_t index;
	json_array_foreach(runs, index, run) {
		implied += field_integer(run, "logical_bytes");
		stored += field_integer(run, "stored_bytes");
	}
	/* A run's size includes what it shares with other runs, so the sum can exceed the store. */
	if (field_integer(status, "stored_bytes") < stored)
		stored = field_integer(status, "stored_bytes");
	json_t *json = json_pack("{sI sI so sO?}", "implied_bytes", implied, "disk_bytes", stored,
				 "runs", runs, "owners", json_object_get(status, "owners"));
	json_decref(status);
	return datum_json_finish(rc, json, report, err);
}
