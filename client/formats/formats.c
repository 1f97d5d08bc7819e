/* Goes through the files of a folder and the members of archives in the order that their formats
 * need, and gathers the documents, blobs and problems into a reading. */
#include "client/formats/archive/archive.h"
#include "client/formats/document.h"

#include <stdlib.h>
#include <sys/param.h>

/* A file that no reader took, and whose format is known all the same. */
struct leftover {
	uint32_t file;
	const char *what;
	const struct archive_format *archive; /* or NULL */
	bool promised;			      /* by its name, to be a checkpoint */
};

static int read_file(struct scan *scan, uint32_t file, struct buffer *leftovers)
{
	struct storage whole = scan_whole_file(scan, file);
	struct probe probe;

	scan_budget_turn(scan, file, file + 1);
	document_begin(scan, NULL);
	if (probe_read(scan, &whole, &probe) < 0)
		return scan_report(scan, scan_failure(scan), scan_name(scan, file), "", true);

	struct leftover left = { file, probe_foreign(&probe), archive_recognize(&probe),
				 name_promises_checkpoint(probe.name) };

	/* A tar begins with a member's name, which could pass for anything. */
	bool is_tar = left.archive && left.archive->list == tar_list;
	int rc = document_read_file(scan, file, &probe, is_tar ? MATCH_YES : MATCH_MAYBE);
	if (rc != 0)
		return MIN(rc, 0);
	document_begin(scan, NULL);

	/* Of the archives, impostor_check knows all but zlib's wrapper by their first bytes. */
	rc = left.archive && !left.what ? 0 : impostor_check(scan, &probe);
	if (rc == 0 && (left.what || left.archive))
		buffer_put(leftovers, &left, sizeof(left));
	if (leftovers->failed)
		return error_memory(scan->err);
	return scan_report(scan, rc, scan_name(scan, file), "", true);
}

static int read_index(struct scan *scan, uint32_t file)
{
	if (!name_is_shard_index(scan_name(scan, file)))
		return 0;
	scan_budget_turn(scan, file, file + 1);
	scan->claimed[file] = true;
	document_begin(scan, "index of shards");
	return scan_report(scan, shard_index_read(scan, file), scan_name(scan, file), "", true);
}

static bool is_unclaimed(const struct scan *scan, uint32_t file)
{
	return !scan->claimed[file] && scan->files->files[file].kind == FILE_REGULAR;
}

static int each_unclaimed(struct scan *scan, int (*read)(struct scan *scan, uint32_t file))
{
	for (uint32_t file = scan->first; file < scan->end; file++) {
		int rc = is_unclaimed(scan, file) ? read(scan, file) : 0;

		if (rc < 0)
			return rc;
	}
	return 0;
}

static int compare_documents(const void *left, const void *right)
{
	return strcmp(((const struct document *)left)->name,
		      ((const struct document *)right)->name);
}

static void sort_documents(struct scan *scan)
{
	if (scan->documents.size > 0)
		qsort(scan->documents.data, BUFFER_COUNT(&scan->documents, struct document),
		      sizeof(struct document), compare_documents);
}

/* Whether the documents are more than JSON files, which only ever lie beside a checkpoint. */
static bool holds_state(const struct scan *scan)
{
	for (size_t i = 0; i < BUFFER_COUNT(&scan->documents, struct document); i++)
		if (BUFFER_ITEMS(&scan->documents, struct document)[i].format != json_reader.format)
			return true;
	return false;
}

/* What the scan's current files are: a folder, an archive's members, or a single file. */
struct level {
	bool is_folder;
	const char *name; /* of the folder or archive; "" for the one that the caller gave */
};

static int read_level(struct scan *scan, struct level level);

/* The members that are no part of a document, such as a tokenizer, become one document of bytes.
 * Unlike the files of a folder, they could not otherwise be seen or compared. */
static int add_other_members(struct scan *scan, struct document *document, size_t prefix_size)
{
	size_t first_blob = BUFFER_COUNT(&scan->blobs, struct blob);
	uint64_t stray_bytes = 0;

	document_begin(scan, document->format);
	document->root = scan_node(scan, NODE_DICT, NULL);
	for (uint32_t file = scan->first; document->root && file < scan->end; file++) {
		struct storage whole = scan_whole_file(scan, file);

		if (scan->claimed[file] || scan_has_problem(scan, scan_name(scan, file)))
			continue;
		if (scan_put(scan, document->root, scan_name(scan, file) + prefix_size,
			     scan_stored_text(scan, NODE_BYTES, &whole, whole.stored_bytes)) < 0)
			document->root = NULL;
	}
	if (!document->root ||
	    document_place_blobs(scan, document->root, first_blob, &stray_bytes) < 0)
		return scan_failure(scan);
	return document->root->child_count > 0 ? document_keep(scan, document) : 0;
}

/* Reads the members of an archive, which have just become the scan's files. */
static int read_members(struct scan *scan, const struct leftover *left, struct level level,
			const char *prefix)
{
	struct document others = { scan_name(scan, left->file), .format = left->archive->name };

	if (scan_find(scan, prefix, "sys_info") != NO_FILE &&
	    scan_find(scan, prefix, "storages") != NO_FILE)
		return scan_fail(scan, FAULT_UNSUPPORTED,
				 "this is the first format of torch.save, which no reader opens");

	int rc = read_level(scan, level);
	if (rc < 0 || !level.is_folder || !holds_state(scan))
		return rc;
	return add_other_members(scan, &others, strlen(prefix));
}

/* An archive is read as a folder of that name, and a gzip file as the file inside it. If it holds
 * no checkpoint, it leaves no document, and stays unclaimed. */
static int read_archive(struct scan *scan, const struct leftover *left, struct level outer)
{
	const struct archive_format *format = left->archive;
	const char *name = scan_name(scan, left->file);
	struct level level = { !format->is_stream, outer.is_folder ? name : outer.name };
	const char *prefix =
		format->is_stream ? name
				  : scan_printf(scan, "%s%s", level.name, *level.name ? "/" : "");
	struct buffer documents = scan->documents;
	struct watermark mark = watermark_of(scan);
	uint32_t first = scan->first, end = scan->end, inner_first, inner_end;
	int rc = prefix ? 0 : scan_failure(scan);

	scan_budget_turn(scan, left->file, left->file + 1);
	document_begin(scan, format->name);
	scan->documents = (struct buffer){ 0 };
	if (rc == 0 && scan->archive_depth == ARCHIVE_DEPTH_MAX)
		rc = scan_fail(scan, FAULT_TOO_LARGE, "archives nest more than %d deep",
			       ARCHIVE_DEPTH_MAX);
	if (rc == 0)
		rc = archive_open(scan, format, left->file, prefix, &inner_first, &inner_end);
	if (rc == 0) {
		scan->first = inner_first;
		scan->end = inner_end;
		scan->archive_depth++;
		rc = read_members(scan, left, level, prefix);
		scan->archive_depth--;
		scan->first = first;
		scan->end = end;
	}

	scan->claimed[left->file] = rc == 0 && holds_state(scan);
	if (scan->claimed[left->file])
		buffer_put(&documents, scan->documents.data, scan->documents.size);
	else
		watermark_restore(scan, mark);
	buffer_free(&scan->documents);
	scan->documents = documents;
	scan->title = format->name;
	return documents.failed ? error_memory(scan->err) : scan_report(scan, rc, name, "", true);
}

/* Opens the archives and names the foreign files: those whose names promise a checkpoint, or the
 * others. */
static int read_leftovers(struct scan *scan, const struct buffer *leftovers, struct level level,
			  bool promised)
{
	const struct leftover *all = BUFFER_ITEMS(leftovers, struct leftover);
	size_t count = BUFFER_COUNT(leftovers, struct leftover);
	bool *explained = calloc(count + 1, sizeof(bool));
	int rc = explained ? 0 : error_memory(scan->err);

	for (size_t i = 0; rc == 0 && i < count; i++) {
		size_t problems_size = scan->problems.size;

		if (all[i].promised == promised && all[i].archive)
			rc = read_archive(scan, &all[i], level);
		explained[i] = all[i].promised != promised || scan->claimed[all[i].file] ||
			       scan->problems.size > problems_size;
	}

	/* Any file may be stored, so its format matters only to one who looks for a checkpoint. */
	bool is_wanted = promised || (!scan->files->raw_only && !holds_state(scan));
	scan->title = NULL;
	for (size_t i = 0; rc == 0 && is_wanted && i < count; i++) {
		if (explained[i] || (all[i].archive && scan->files->raw_only))
			continue;
		if (all[i].archive)
			rc = scan_fail(scan, FAULT_UNSUPPORTED,
				       "this %s file holds no checkpoint of a format that is read",
				       all[i].archive->name);
		else
			rc = scan_fail(scan, FAULT_UNSUPPORTED, "this is %s, which no reader opens",
				       all[i].what);
		rc = scan_report(scan, rc, scan_name(scan, all[i].file), "", true);
	}
	free(explained);
	return rc;
}

/* A model in one of these forms is complete in itself. Beside other tensors it is a conversion of
 * them, or a helper such as a scaler, and no part of their checkpoint. */
static bool stands_alone(const char *name)
{
	static const char *const endings[] = { ".gguf", ".nemo", ".pt2", ".keras", ".joblib" };

	for (size_t i = 0; i < sizeof(endings) / sizeof(endings[0]); i++)
		if (name_ends_with(name, endings[i]))
			return true;
	return false;
}

/* Reads the files that stand alone, or the others, and opens the archives among them whose names
 * promise a checkpoint. */
static int read_files(struct scan *scan, struct level level, bool alone, struct buffer *leftovers)
{
	int rc = 0;

	for (uint32_t file = scan->first; rc == 0 && file < scan->end; file++) {
		const char *name = scan_name(scan, file);

		if (is_unclaimed(scan, file) && stands_alone(name) == alone &&
		    !(level.is_folder && name_is_shard_index(name)))
			rc = read_file(scan, file, leftovers);
	}
	if (rc == 0 && level.is_folder) {
		sort_documents(scan);
		rc = each_unclaimed(scan, read_index);
		if (rc == 0)
			rc = shard_names_check(scan);
		if (rc == 0 && !alone)
			rc = zero_join(scan);
	}
	return rc < 0 ? rc : read_leftovers(scan, leftovers, level, true);
}

/* Folders go first, since they claim their files. Other archives go last, since one that merely
 * lies beside a checkpoint, such as a copy of the code or the data, is no part of it. */
static int read_level(struct scan *scan, struct level level)
{
	struct buffer leftovers = { 0 }, lone_leftovers = { 0 };
	size_t problems_size = scan->problems.size, blobs_size = scan->blobs.size;

	int rc = level.is_folder ? each_unclaimed(scan, document_read_folder) : 0;
	size_t folder_documents = BUFFER_COUNT(&scan->documents, struct document);
	if (rc == 0 && level.is_folder)
		rc = unfinished_report(scan);
	if (rc == 0)
		rc = read_files(scan, level, false, &leftovers);
	if (rc == 0 && scan->blobs.size == blobs_size)
		rc = read_files(scan, level, true, &lone_leftovers);
	if (rc == 0 && !holds_state(scan) && scan->problems.size == problems_size)
		rc = read_leftovers(scan, &leftovers, level, false);
	buffer_free(&leftovers);
	buffer_free(&lone_leftovers);
	if (folder_documents == 1 && BUFFER_COUNT(&scan->documents, struct document) == 1)
		BUFFER_ITEMS(&scan->documents, struct document)->name = level.name;
	return rc;
}

static void *keep_array(struct arena *arena, const struct buffer *items)
{
	void *copy = arena_array(arena, items->size + 1, 1);

	if (copy && items->size > 0)
		memcpy(copy, items->data, items->size);
	return copy;
}

static int publish(struct scan *scan, struct reading *reading)
{
	reading->documents = keep_array(scan->arena, &scan->documents);
	reading->blobs = keep_array(scan->arena, &scan->blobs);
	reading->storages = keep_array(scan->arena, &scan->storages);
	reading->problems = keep_array(scan->arena, &scan->problems);
	reading->checksums = keep_array(scan->arena, &scan->checksums);
	if (!reading->documents || !reading->blobs || !reading->storages || !reading->problems ||
	    !reading->checksums)
		return error_memory(scan->err);
	reading->document_count = (uint32_t)BUFFER_COUNT(&scan->documents, struct document);
	reading->blob_count = (uint32_t)BUFFER_COUNT(&scan->blobs, struct blob);
	reading->problem_count = (uint32_t)BUFFER_COUNT(&scan->problems, struct problem);
	reading->checksum_count = (uint32_t)BUFFER_COUNT(&scan->checksums, struct checksum);
	return 0;
}

static int finish(struct scan *scan, int rc, struct reading *reading)
{
	members_finish(scan);
	reading->members = scan->members;
	reading->claimed = scan->claimed;
	if (rc == 0)
		rc = publish(scan, reading);
	if (rc < 0)
		reading_free(reading);
	buffer_free(&scan->documents);
	buffer_free(&scan->blobs);
	buffer_free(&scan->storages);
	buffer_free(&scan->problems);
	buffer_free(&scan->checksums);
	return rc;
}

int formats_read(const struct file_set *files, struct reading *reading, struct error *err)
{
	struct scan scan = { files, &reading->arena, .end = files->count, .err = err };

	scan.claimed = arena_array(scan.arena, (size_t)files->count + 1, sizeof(bool));
	if (!scan.claimed)
		return error_memory(err);
	scan_budget_open(&scan);
	return finish(&scan, read_level(&scan, (struct level){ files->is_folder, "" }), reading);
}

int formats_join(const struct document *documents, uint32_t count, struct reading *reading,
		 struct error *err)
{
	struct scan scan = { .files = &(struct file_set){ 0 },
			     .arena = &reading->arena,
			     .err = err };

	/* There are no files whose size would give a budget, so the fixed limits alone hold. */
	scan.memory.reserve = scan.work.reserve = PARSED_BYTES_MAX;
	buffer_put(&scan.documents, documents, count * sizeof(*documents));
	sort_documents(&scan);
	return finish(&scan, scan.documents.failed ? error_memory(err) : zero_join(&scan), reading);
}

uint64_t reading_stored_bytes(const struct reading *reading, uint32_t blob)
{
	uint64_t bytes = reading->storages[blob].stored_bytes;

	members_origin(reading->members, reading->storages[blob].file, &bytes);
	return bytes;
}

void reading_free(struct reading *reading)
{
	if (!reading)
		return;
	members_free(reading->members);
	arena_free(&reading->arena);
	*reading = (struct reading){ 0 };
}
