/* What numpy.savez writes: a zip of npy files, stored or deflated. Any other member is its bytes,
 * as numpy.load gives it. */
#include "client/formats/numpy/npy.h"
#include "client/formats/zip.h"

#define SUFFIX ".npy"

static enum match recognize(const struct probe *probe)
{
	if (zip_begins_with_member(probe, SUFFIX))
		return MATCH_YES;

	/* With no arrays, it is nothing but the end of a directory. */
	return probe_starts_with(probe, "PK\5\6") && name_ends_with(probe->name, ".npz") ? MATCH_YES
											 : MATCH_NO;
}

static int add_member(struct zip *zip, const struct zip_member *member, struct node *root)
{
	struct scan *scan = zip->scan;
	struct storage data;
	uint64_t used = 0;

	if (!name_ends_with(member->name, SUFFIX))
		return zip_add_bytes(zip, member, member->name, root);

	int rc = zip_locate(zip, member, &data);
	if (rc < 0)
		return rc;

	struct node *array = npy_read(scan, &data, member->size_bytes, &used);
	if (!array)
		return error_prefix(scan->err, "member \"%.200s\"", member->name);
	rc = zip_check_used(zip, member, used);
	if (rc < 0)
		return rc;
	return scan_append(
		scan, root,
		scan_text(scan, NODE_STRING, member->name, strlen(member->name) - strlen(SUFFIX)),
		array);
}

static int read_npz(struct scan *scan, uint32_t file, struct document *document)
{
	struct storage whole = scan_whole_file(scan, file);
	struct zip zip;

	document->root = scan_node(scan, NODE_DICT, NULL);
	if (!document->root)
		return scan_failure(scan);

	int rc = zip_open(&zip, scan, &whole);
	for (size_t i = 0; rc == 0 && i < zip.count; i++)
		rc = add_member(&zip, &zip.members[i], document->root);
	if (rc == 0)
		rc = zip_check_end(&zip);
	zip_close(&zip);
	return rc;
}

const struct reader npz_reader = { "npz", "NumPy npz", .recognize = recognize, .read = read_npz };
