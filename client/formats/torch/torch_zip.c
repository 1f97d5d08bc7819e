/* What torch.save writes: a zip of one folder, with the pickle in data.pkl and each storage in
 * data/KEY. TorchScript adds constants.pkl, of the same form, and its code. */
#include "client/formats/torch/torch.h"
#include "client/formats/zip.h"

#define PICKLE_NAME "data.pkl"
#define FACT_BYTES_MAX 63

struct archive {
	struct zip zip;
	const struct zip_member *pickle;
	size_t prefix_size; /* of the folder's name, with its slash */
	bool big_endian;
	bool *taken; /* by member */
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
	archive->big_endian = strcmp(text, "big") == 0;
	return 0;
}

/* A member's name within the archive's folder. */
static const char *inner_name(const struct archive *archive, const struct zip_member *member)
{
	bool inside = strncmp(member->name, archive->pickle->name, archive->prefix_size) == 0;

	return member->name + (inside ? archive->prefix_size : 0);
}

/* What follows a prefix in a name; NULL if the name does not begin so. */
static const char *after(const char *name, const char *prefix)
{
	return strncmp(name, prefix, strlen(prefix)) == 0 ? name + strlen(prefix) : NULL;
}

/* Takes the members that tell how the archive was written, and not what it holds. */
static int read_facts(struct archive *archive)
{
	int rc = 0;

	for (size_t i = 0; rc == 0 && i < archive->zip.count; i++) {
		const struct zip_member *member = &archive->zip.members[i];
		const char *name = inner_name(archive, member);

		archive->taken[i] = true;
		if (strcmp(name, "byteorder") == 0)
			rc = read_fact(archive, member, NULL);
		else if (strcmp(name, "version") == 0 || strcmp(name, ".data/version") == 0)
			rc = read_fact(archive, member, "pytorch_archive");
		else if (strcmp(name, ".format_version") == 0)
			rc = read_fact(archive, member, "pytorch_format");
		else
			archive->taken[i] =
				(*name == '.' && member->size_bytes <= FACT_BYTES_MAX) ||
				name_ends_with(name, ".debug_pkl");
	}
	return rc;
}

/* Reads the pickle NAME.pkl, whose storages are in NAME/. Leaves `*node` NULL if there is none. */
static int read_pickle(struct archive *archive, const char *name, struct node **node)
{
	struct zip *zip = &archive->zip;
	struct scan *scan = zip->scan;
	struct torch_records records = { .items = arena_array(&zip->arena, zip->count,
							      sizeof(struct torch_record)),
					 .big_endian = archive->big_endian };
	const struct zip_member *pickle = NULL;
	struct storage text;
	uint64_t used = 0;

	*node = NULL;
	for (size_t i = 0; !pickle && i < zip->count; i++) {
		const char *rest = after(inner_name(archive, &zip->members[i]), name);

		if (rest && strcmp(rest, ".pkl") == 0) {
			pickle = &zip->members[i];
			archive->taken[i] = true;
		}
	}
	if (!pickle)
		return 0;

	int rc = records.items ? zip_locate(zip, pickle, &text) : error_memory(scan->err);
	for (size_t i = 0; rc == 0 && i < zip->count; i++) {
		const struct zip_member *member = &zip->members[i];
		const char *rest = after(inner_name(archive, member), name);

		if (!rest || *rest != '/')
			continue;

		struct torch_record *record = &records.items[records.count++];
		record->key = rest + 1;
		record->size_bytes = member->size_bytes;
		archive->taken[i] = true;
		rc = zip_locate(zip, member, &record->storage);
	}
	if (rc < 0)
		return rc;
	torch_records_sort(&records);
	*node = pickle_tree_read(scan, &text, &records, &used);
	if (*node)
		return zip_check_used(zip, pickle, used);

	/* The directory is there, so the file was not cut: the pickle is wrong about its sizes. */
	if (scan->fault == FAULT_TRUNCATED)
		scan->fault = FAULT_DAMAGED;
	return error_prefix(scan->err, "%s.pkl", name);
}

static int read_archive(struct scan *scan, struct archive *archive, struct node **root)
{
	struct zip *zip = &archive->zip;
	struct node *tree = NULL, *constants = NULL;

	archive->prefix_size = strlen(archive->pickle->name) - strlen(PICKLE_NAME);
	archive->taken = arena_array(&zip->arena, zip->count, sizeof(bool));
	if (!archive->taken)
		return error_memory(scan->err);

	int rc = read_facts(archive);
	if (rc == 0)
		rc = read_pickle(archive, "data", &tree);
	if (rc < 0 || !tree)
		return rc;

	/* A frozen TorchScript module has all its weights among the constants of its code. */
	if (node_has_keys(tree))
		rc = read_pickle(archive, "constants", &constants);
	if (rc == 0 && constants && (constants->kind != NODE_TUPLE || constants->child_count > 0))
		rc = scan_put(scan, tree, "CONSTANTS", constants);
	for (size_t i = 0; rc == 0 && i < zip->count; i++)
		if (!archive->taken[i])
			rc = zip_add_bytes(zip, &zip->members[i],
					   inner_name(archive, &zip->members[i]), tree);
	if (rc == 0)
		rc = zip_check_end(zip);
	if (rc == 0)
		*root = tree;
	return rc;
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
