/* Reads the index of a sharded model: JSON whose "weight_map" names the file of each tensor. The
 * index gives no tree of its own. It marks its shards as one set, and is checked against them. */
#include "client/formats/json_tree.h"
#include "client/formats/reader.h"

#include <stdlib.h>

bool name_is_shard_index(const char *name)
{
	/* A variant's is "model.safetensors.index.fp16.json". */
	return name_ends_with(name, ".json") && strncmp(name_base(name), "._", 2) != 0 &&
	       (strstr(name_base(name), ".safetensors.index.") ||
		strstr(name_base(name), ".bin.index."));
}

/* Takes the tensors that the shard really holds off the map. */
static void tick_off(json_t *weight_map, const struct document *shard, const char *listed_as)
{
	node_foreach(child, shard->root) {
		if (!child->key || child->key->kind != NODE_STRING)
			continue;

		const char *key = child->key->text.bytes;
		if (strcmp(json_tree_text(weight_map, key), listed_as) == 0)
			json_object_set_new(weight_map, key, json_null());
	}
}

static int check_entry(struct scan *scan, const char *index, const char *folder, json_t *weight_map,
		       const char *key)
{
	const char *listed_as = json_tree_text(weight_map, key);
	char name[FILE_NAME_BYTES_MAX + 1];

	if (!*listed_as)
		return 0;
	(void)snprintf(name, sizeof(name), "%s%s", folder, listed_as);
	if (scan_find(scan, "", name) == NO_FILE) {
		int rc = scan_fail(scan, FAULT_MISSING_FILE,
				   "%s lists this shard, but it is missing", index);
		return scan_report(scan, rc, name, "", true);
	}

	struct document *shard = scan_document(scan, name);
	if (!shard && scan_has_problem(scan, name))
		return 0;
	if (!shard) {
		int rc = scan_fail(scan, FAULT_DAMAGED,
				   "%s lists this shard, but it is of no known format", index);
		return scan_report(scan, rc, name, "", true);
	}
	if (shard->set != index && node_has_keys(shard->root)) {
		shard->set = index;
		tick_off(weight_map, shard, name + strlen(folder));
	}
	if (json_is_null(json_object_get(weight_map, key)))
		return 0;

	int rc = scan_fail(scan, FAULT_INCONSISTENT, "%s places the tensor here, but it is absent",
			   index);
	return scan_report(scan, rc, name, key, false);
}

int shard_index_read(struct scan *scan, uint32_t file)
{
	struct storage whole = scan_whole_file(scan, file);
	const char *index = scan_printf(scan, "%s", scan_name(scan, file));
	const char *folder = index ? scan_folder_of(scan, file) : NULL;
	json_t *json = folder ? json_tree_parse(scan, &whole) : NULL;

	if (!json)
		return scan_failure(scan);

	json_t *weight_map = json_object_get(json, "weight_map");
	int rc = json_is_object(weight_map)
			 ? 0
			 : scan_fail(scan, FAULT_DAMAGED, "it has no weight_map");
	for (void *at = json_object_iter(weight_map); at && rc == 0;
	     at = json_object_iter_next(weight_map, at))
		rc = check_entry(scan, index, folder, weight_map, json_object_iter_key(at));
	json_decref(json);
	return rc;
}

/* Hugging Face names a shard "model-00001-of-00003.safetensors", and llama.cpp likewise after any
 * stem. Gives the "-of-", or NULL. */
static const char *find_count(const char *name)
{
	const char *model = strstr(name_base(name), "model-");
	const char *number = model ? model + strlen("model-") : "";
	size_t size = strlen(name), tail = strlen("-00001-of-00003.gguf");

	if (name_ends_with(name, ".gguf") && size > tail && name[size - tail] == '-')
		number = name + size - tail + 1;

	const char *of = number + strspn(number, "0123456789");

	return of > number && strncmp(of, "-of-", strlen("-of-")) == 0 ? of : NULL;
}

/* Whether two names differ only in the number before "-of-", which is `of` in the first. */
static bool are_siblings(const char *name, const char *of, const char *other)
{
	size_t size = (size_t)(of - name), stem = size;

	while (name[stem - 1] != '-')
		stem--;
	return strlen(other) == strlen(name) && strncmp(name, other, stem) == 0 &&
	       strcmp(other + size, of) == 0;
}

int shard_names_check(struct scan *scan)
{
	const struct document *documents = BUFFER_ITEMS(&scan->documents, struct document);
	const char *checked = "";

	scan->title = NULL;
	for (size_t i = 0; i < BUFFER_COUNT(&scan->documents, struct document); i++) {
		const char *name = documents[i].name, *of = find_count(name);

		if (!of || documents[i].set || are_siblings(name, of, checked))
			continue;
		checked = name;

		const char *folder = scan_printf(scan, "%.*s", (int)(name_base(name) - name), name);
		uint64_t found = 0, stated = strtoull(of + strlen("-of-"), NULL, 10);
		uint32_t first, end;

		if (!folder)
			return scan_failure(scan);
		scan_folder_range(scan, folder, &first, &end);

		int rc = scan_work(scan, end - first);
		for (uint32_t file = first; rc == 0 && file < end; file++)
			found += are_siblings(name, of, scan_name(scan, file));
		if (rc == 0 && found < stated)
			rc = scan_fail(scan, FAULT_MISSING_FILE,
				       "it is one of %ju shards, of which only %ju are here",
				       (uintmax_t)stated, (uintmax_t)found);
		rc = scan_report(scan, rc, name, "", false);
		if (rc < 0)
			return rc;
	}
	return 0;
}
