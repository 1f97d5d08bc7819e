/* What torch.save wrote before PyTorch 1.6: pickles of a magic number, a version, facts about the
 * machine, the object and the storages' keys; then each storage after its element count. */
#include "client/formats/reader.h"
#include "client/formats/torch/torch.h"

#define MAGIC "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
#define FRAME_BYTES 9

enum {
	PICKLE_MAGIC,
	PICKLE_VERSION,
	PICKLE_MACHINE,
	PICKLE_OBJECT,
	PICKLE_KEYS,
	PICKLE_COUNT
};

static enum match recognize(const struct probe *probe)
{
	const uint8_t *magic = probe->head + 2 + (probe->head[1] >= 4 ? FRAME_BYTES : 0);

	return probe->head[0] == 0x80 && memcmp(magic, MAGIC, sizeof(MAGIC) - 1) == 0 ? MATCH_YES
										      : MATCH_NO;
}

/* Only the ids in the pickle tell the sizes of the elements, and so where each storage ends. */
static int list_records(struct value_pool *pool, const struct value *ids,
			struct torch_records *records)
{
	struct torch_storage_id id;
	size_t distinct = 0;

	*records = (struct torch_records){ 0 };
	records->items = value_pool_array(pool, ids->count + 1, sizeof(*records->items));
	if (!records->items)
		return scan_failure(pool->scan);
	for (uint32_t i = 0; i < ids->count; i++)
		if (torch_storage_id(ids->items[i], &id))
			records->items[records->count++] =
				(struct torch_record){ .key = id.key,
						       .element_size = id.element.size };
	torch_records_sort(records);
	for (size_t i = 0; i < records->count; i++)
		if (i == 0 || strcmp(records->items[i].key, records->items[distinct - 1].key) != 0)
			records->items[distinct++] = records->items[i];
	records->count = distinct;
	return 0;
}

static int locate_record(struct stream *in, const struct torch_records *records, const char *key)
{
	struct torch_record *record = torch_records_find(records, key);
	uint64_t count;

	if (!record)
		return scan_fail(in->scan, FAULT_INCONSISTENT, "no tensor says what type it has");

	int rc = stream_little(in, sizeof(count), &count);
	if (rc < 0)
		return rc;
	if (__builtin_mul_overflow(count, record->element_size, &record->size_bytes))
		return scan_fail(in->scan, FAULT_DAMAGED, "its size is impossibly large");
	return stream_skip(in, record->size_bytes, &record->storage);
}

int torch_legacy_parse(struct value_pool *pool, struct pickle *pickle,
		       struct torch_records *records, uint64_t *size)
{
	struct pickle pickles[PICKLE_COUNT];
	struct stream in;
	int rc = 0;

	stream_open(&in, pool->scan, &pool->span);
	for (size_t i = 0; rc == 0 && i < PICKLE_COUNT; i++)
		rc = pickle_run(pool, &in, &pickles[i]);
	if (rc == 0)
		rc = list_records(pool, pickles[PICKLE_OBJECT].persistent_ids, records);
	if (rc < 0)
		return rc;

	const struct value *keys = pickles[PICKLE_KEYS].root;
	for (uint32_t i = 0; value_item(keys, i); i++) {
		const char *key = value_text(value_item(keys, i));

		if (locate_record(&in, records, key) < 0)
			return error_prefix(pool->scan->err, "storage \"%.100s\"", key);
	}
	*pickle = pickles[PICKLE_OBJECT];
	*size = in.position;
	return 0;
}

static struct node *read_torch_legacy(struct scan *scan, const struct storage *from, uint64_t *size)
{
	struct value_pool pool;
	struct unpickler unpickler = { .scan = scan, .pool = &pool };
	struct pickle pickle;
	struct node *root = NULL;

	value_pool_open(&pool, scan, from);
	if (torch_legacy_parse(&pool, &pickle, &unpickler.records, size) == 0)
		root = pickle_tree_root(&unpickler, &pickle);
	value_pool_close(&pool);
	return root;
}

const struct reader torch_legacy_reader = { "pytorch-legacy", "legacy PyTorch",
					    .recognize = recognize,
					    .read_value = read_torch_legacy };
