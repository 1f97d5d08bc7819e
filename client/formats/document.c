/* Offers a file to the readers, and makes a document of what one of them reads. */
#include "client/formats/document.h"
#include "proto/key.h"

#include <sys/param.h>

#define BLOB_KEY_BYTES_MAX 1024
#define VERSIONS_MAX 32
#define NEXT_VALUE_STEPS 256 /* to tell the format of a value, and to set up its reader */

/* Formats with a long signature come before those that could be mistaken for them. */
static const struct reader *const readers[] = {
	&dcp_reader,	   &dcp_safetensors_reader, &orbax_reader, &pt2_reader,
	&gguf_reader,	   &safetensors_reader,	    &npy_reader,   &npz_reader,
	&torch_zip_reader, &torch_legacy_reader,    &bson_reader,  &pickle_reader,
	&msgpack_reader,   &equinox_reader,	    &json_reader,
};

#define READER_COUNT (sizeof(readers) / sizeof(readers[0]))

static int name_blobs(const struct key_visit *visit, void *context)
{
	struct scan *scan = context;
	struct blob *blobs = BUFFER_ITEMS(&scan->blobs, struct blob);
	const char *key = NULL;

	if (visit->node->kind != NODE_TENSOR)
		return 0;
	for (uint32_t i = 0; i < visit->node->tensor->piece_count; i++) {
		struct blob *blob = &blobs[visit->node->tensor->pieces[i].blob];

		if (blob->key && *blob->key)
			continue;
		if (!key)
			key = arena_copy(scan->arena, visit->key,
					 strnlen(visit->key, BLOB_KEY_BYTES_MAX));
		if (!key)
			return -ENOMEM;
		blob->key = key;
	}
	return 0;
}

/* Writers leave "pytorch-lightning_version", "transformers_version" and the like at the top. */
static int gather_versions(struct scan *scan, const struct node *root)
{
	node_foreach(child, root) {
		if (scan->versions && scan->versions->child_count >= VERSIONS_MAX)
			break;
		if (child->kind != NODE_STRING || !child->key || child->key->kind != NODE_STRING ||
		    !name_ends_with(child->key->text.bytes, "version"))
			continue;

		int rc = scan_version(scan, child->key->text.bytes, child->text.bytes);
		if (rc < 0)
			return rc;
	}
	return 0;
}

int document_place_blobs(struct scan *scan, struct node *root, size_t first, uint64_t *stray_bytes)
{
	struct blob *blobs = BUFFER_ITEMS(&scan->blobs, struct blob);

	if (key_walk(root, name_blobs, scan) < 0)
		return error_memory(scan->err);
	for (size_t i = first; i < BUFFER_COUNT(&scan->blobs, struct blob); i++) {
		if (blobs[i].key)
			continue;
		blobs[i].key = "";
		*stray_bytes += blobs[i].size_bytes;
	}
	return 0;
}

int document_keep(struct scan *scan, struct document *document)
{
	int rc = gather_versions(scan, document->root);
	if (rc < 0)
		return rc;
	document->versions = scan->versions;
	document->name = arena_string(scan->arena, document->name);
	if (!document->name)
		return error_memory(scan->err);
	buffer_put(&scan->documents, document, sizeof(*document));
	return scan->documents.failed ? error_memory(scan->err) : 0;
}

void document_begin(struct scan *scan, const char *title)
{
	scan->title = title;
	scan->versions = NULL;
	scan->node_count = 0;
	scan->depth = 0;
	scan->surveyed = false;
}

int probe_read(struct scan *scan, const struct storage *from, struct probe *probe)
{
	*probe = (struct probe){ .name = name_base(scan_name(scan, from->file)),
				 .size_bytes = from->stored_bytes,
				 .head_bytes = MIN(from->stored_bytes, PROBE_BYTES) };
	return scan_read(scan, from, 0, probe->head, probe->head_bytes);
}

/* Sets `*reader` to the reader of the value that `rest` begins with, or to NULL. MATCH_MAYBE is
 * enough only if the previous value had the same format. */
static int find_next_reader(struct scan *scan, const struct storage *rest,
			    const struct reader **reader)
{
	const struct reader *previous = *reader;
	struct probe probe;

	*reader = NULL;
	if (scan_work(scan, NEXT_VALUE_STEPS) < 0 || probe_read(scan, rest, &probe) < 0)
		return scan_failure(scan);
	for (size_t i = 0; !*reader && i < READER_COUNT; i++)
		if (readers[i]->read_value &&
		    readers[i]->recognize(&probe) >=
			    (readers[i] == previous ? MATCH_MAYBE : MATCH_YES))
			*reader = readers[i];
	return 0;
}

/* Several values end to end, as repeated calls of numpy.save or pickle.dump leave them, are a list.
 * `*rest` starts as the whole file, and ends as the bytes that begin no value. */
static int read_values(struct scan *scan, const struct reader *reader, struct storage *rest,
		       struct node **root)
{
	struct node *list = scan_node(scan, NODE_LIST, NULL);
	int rc = list ? 0 : scan_failure(scan);

	while (rc == 0 && reader) {
		uint64_t size = 0;

		rc = scan_append(scan, list, NULL, reader->read_value(scan, rest, &size));
		if (rc < 0 && rest->offset > 0)
			return error_prefix(scan->err, "value %u, at byte %ju", list->child_count,
					    (uintmax_t)rest->offset);
		*rest = storage_slice(rest, size, rest->stored_bytes - size);
		if (rc < 0 || rest->stored_bytes == 0)
			break;
		rc = find_next_reader(scan, rest, &reader);
	}
	if (rc == 0)
		*root = list->child_count == 1 ? list->children.first : list;
	return rc;
}

/* Reads a document, and reports whatever its reader has left out of it. */
static int read_document(struct scan *scan, const struct reader *reader, uint32_t file,
			 bool certain, struct document *document)
{
	size_t first_blob = BUFFER_COUNT(&scan->blobs, struct blob);
	size_t problems_size = scan->problems.size;
	struct storage rest = scan_whole_file(scan, file);
	uint64_t stray_bytes = 0;

	int rc = reader->read ? reader->read(scan, file, document)
			      : read_values(scan, reader, &rest, &document->root);
	if (rc < 0 || !document->root)
		return rc;
	if (!reader->read && rest.stored_bytes > 0) {
		/* Any file may begin with a few bytes that happen to be a value. */
		if (!certain && BUFFER_COUNT(&scan->blobs, struct blob) == first_blob) {
			document->root = NULL;
			return 0;
		}
		rc = scan_unread(scan, file,
				 "the last %ju bytes, from byte %ju, are of no format that can "
				 "follow, and are not read",
				 (uintmax_t)rest.stored_bytes, (uintmax_t)rest.offset);
	}
	if (rc == 0)
		rc = document_place_blobs(scan, document->root, first_blob, &stray_bytes);
	if (rc == 0 && stray_bytes > 0 && scan->problems.size == problems_size)
		rc = scan_unread(scan, file,
				 "%ju bytes of arrays have no place in the tree, as when an array "
				 "is only the key of a dict",
				 (uintmax_t)stray_bytes);
	return rc < 0 ? rc : document_keep(scan, document);
}

/* 1 if the reader gave a document or a problem, 0 if the file is not its own. */
static int try_reader(struct scan *scan, const struct reader *reader, uint32_t file, bool certain)
{
	struct document document = { .name = scan_name(scan, file), .format = reader->format };
	struct watermark mark = watermark_of(scan);

	document_begin(scan, reader->title);
	int rc = read_document(scan, reader, file, certain, &document);
	if (rc == 0 && document.root) {
		scan->claimed[file] = true;
		return 1;
	}

	/* A file that got as far as an array was no chance match. */
	certain = certain || scan->blobs.size > mark.blobs;
	watermark_restore(scan, mark);
	if (rc == 0 || (!certain && scan->fault != FAULT_NONE)) {
		scan->fault = FAULT_NONE;
		return 0;
	}
	rc = scan_report(scan, rc, scan_name(scan, file), "", true);
	return rc < 0 ? rc : 1;
}

int document_read_folder(struct scan *scan, uint32_t file)
{
	for (size_t i = 0; i < READER_COUNT; i++) {
		const struct reader *reader = readers[i];

		if (!reader->describes_folder ||
		    !reader->describes_folder(name_base(scan_name(scan, file))))
			continue;

		const char *folder = scan_folder_of(scan, file);
		uint32_t first, end;
		if (!folder)
			return scan_failure(scan);
		scan_folder_range(scan, folder, &first, &end);
		scan_budget_turn(scan, first, end);

		int rc = try_reader(scan, reader, file, true);
		if (rc > 0)
			scan->claimed[file] = true;
		return rc;
	}
	return 0;
}

int document_read_file(struct scan *scan, uint32_t file, const struct probe *probe,
		       enum match least)
{
	bool promised = name_promises_checkpoint(probe->name);
	int rc = 0;

	for (size_t i = 0; rc == 0 && i < READER_COUNT; i++) {
		enum match match = readers[i]->recognize ? readers[i]->recognize(probe) : MATCH_NO;

		if (match >= least)
			rc = try_reader(scan, readers[i], file, match == MATCH_YES || promised);
	}
	return rc;
}
