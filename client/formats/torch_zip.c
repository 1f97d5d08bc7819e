/* What torch.save writes: a zip of one folder, with the pickle in data.pkl and each storage in
 * data/KEY. */
#include "client/formats/torch.h"
#include "client/formats/zip.h"

#define PICKLE_NAME "data.pkl"
#define FACT_BYTES_MAX 63

struct archive {
	struct zip zip;
	const struct zip_member *pickle;
	size_t prefix_size; /* of the folder's name, with its slash */
	struct torch_records records;
};

static enum match recognize(const struct probe *probe)
{
	/* A file of DCP is many archives end to end. */
	if (name_ends_with(probe->name, ".distcp"))
		return MATCH_NO;
	if (zip_begins_with_member(probe, "/" PICKLE_NAME))
		return MATCH_YES;
	return probe_starts_with(probe, "PK\3\4") ? MATCH_MAYBE : MATCH_NO;
}

static const struct zip_member *find_pickle(const struct zip *zip)
{
	for (size_t i = 0; i < zip->count; i++) {
		const char *slash = strchr(zip->members[i].name, '/');

		if (slash && strcmp(slash + 1, PICKLE_NAME) == 0)
			return &zip->members[i];
	}
	return NULL;
}

/* A member that holds one word about the archive. */
static int read_fact(struct archive *archive, const struct zip_member *member, const char *name)
{
	struct scan *scan = archive->zip.scan;
	char text[FACT_BYTES_MAX + 1] = "";
	struct storage data;

	if (member->size_bytes > FACT_BYTES_MAX)
		return 0;

	int rc = zip_locate(&archive->zip, member, &data);
	if (rc == 0)
		rc = scan_read(scan, &data, 0, text, member->size_bytes);
	if (rc < 0)
		return rc;
	text[strcspn(text, "\n")] = '\0';
	if (name)
		return scan_version(scan, name, text);
	archive->records.big_endian = strcmp(text, "big") == 0;
	return 0;
}

static int read_member(struct archive *archive, const struct zip_member *member)
{
	if (strncmp(member->name, archive->pickle->name, archive->prefix_size) != 0)
		return 0;

	const char *name = member->name + archive->prefix_size;
	if (strcmp(name, "byteorder") == 0)
		return read_fact(archive, member, NULL);
	if (strcmp(name, "version") == 0 || strcmp(name, ".data/version") == 0)
		return read_fact(archive, member, "pytorch_archive");
	if (strcmp(name, ".format_version") == 0)
		return read_fact(archive, member, "pytorch_format");
	if (strncmp(name, "data/", strlen("data/")) != 0)
		return 0;

	struct torch_record *record = &archive->records.items[archive->records.count++];
	record->key = name + strlen("data/");
	record->size_bytes = member->size_bytes;
	return zip_locate(&archive->zip, member, &record->storage);
}

static int read_archive(struct scan *scan, struct archive *archive, struct node **root)
{
	struct zip *zip = &archive->zip;
	struct storage pickle;

	archive->prefix_size = strlen(archive->pickle->name) - strlen(PICKLE_NAME);
	archive->records.items = arena_array(&zip->arena, zip->count, sizeof(struct torch_record));
	if (!archive->records.items)
		return error_memory(scan->err);

	int rc = zip_locate(zip, archive->pickle, &pickle);
	for (size_t i = 0; rc == 0 && i < zip->count; i++)
		rc = read_member(archive, &zip->members[i]);
	if (rc < 0)
		return rc;
	torch_records_sort(&archive->records);
	*root = pickle_tree_read(scan, &pickle, &archive->records);
	if (*root)
		return 0;

	/* The directory is there, so the file was not cut: the pickle is wrong about its sizes. */
	if (scan->fault == FAULT_TRUNCATED)
		scan->fault = FAULT_DAMAGED;
	return error_prefix(scan->err, PICKLE_NAME);
}

int torch_zip_read(struct scan *scan, const struct storage *span, struct node **root)
{
	struct archive archive = { 0 };

	*root = NULL;
	int rc = zip_open(&archive.zip, scan, span);
	if (rc == 0)
		archive.pickle = find_pickle(&archive.zip);
	if (archive.pickle)
		rc = read_archive(scan, &archive, root);
	zip_close(&archive.zip);
	return rc;
}

static int read_torch_zip(struct scan *scan, uint32_t file, struct document *document)
{
	struct storage whole = scan_whole_file(scan, file);

	return torch_zip_read(scan, &whole, &document->root);
}

const struct reader torch_zip_reader = { "pytorch", "PyTorch zip", .recognize = recognize,
					 .read = read_torch_zip };
