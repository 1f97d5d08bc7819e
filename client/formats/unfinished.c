/* Reports the traces that frameworks leave in a folder whose save did not finish. */
#include "client/formats/json_tree.h"
#include "client/formats/reader.h"

#define ORBAX_TEMPORARY ".orbax-checkpoint-tmp"

static int check_orbax_name(struct scan *scan, uint32_t file, const char **reported)
{
	const char *name = scan_name(scan, file);
	const char *mark = strstr(name, ORBAX_TEMPORARY);

	if (!mark)
		return 0;

	int size = (int)(strchrnul(mark, '/') - name);
	if (*reported && strncmp(*reported, name, strlen(*reported)) == 0)
		return 0;
	*reported = scan_printf(scan, "%.*s", size, name);
	if (!*reported)
		return scan_failure(scan);
	scan->title = ORBAX_TITLE;
	int rc = scan_fail(scan, FAULT_UNFINISHED,
			   "this is the temporary folder of a save that was never committed");
	return scan_report(scan, rc, *reported, "", false);
}

/* Orbax adds the time of the commit last. */
static int check_orbax_commit(struct scan *scan, uint32_t file)
{
	struct storage whole = scan_whole_file(scan, file);

	scan->title = ORBAX_TITLE;
	scan->claimed[file] = true;
	if (strstr(scan_name(scan, file), ORBAX_TEMPORARY))
		return 0;

	json_t *metadata = json_tree_parse(scan, &whole);
	if (!metadata)
		return scan_failure(scan);

	bool pending = json_is_null(json_object_get(metadata, "commit_timestamp_nsecs"));
	json_decref(metadata);
	return pending ? scan_fail(scan, FAULT_UNFINISHED, "the save was never committed") : 0;
}

static int check_file(struct scan *scan, uint32_t file)
{
	const char *name = name_base(scan_name(scan, file));

	if (strcmp(name, "checkpoint-is-incomplete.txt") == 0) {
		scan->title = "Hugging Face Trainer";
		return scan_fail(scan, FAULT_UNFINISHED,
				 "this file marks a checkpoint whose save has not finished");
	}
	if (strcmp(name, "_CHECKPOINT_METADATA") == 0)
		return check_orbax_commit(scan, file);
	/* These differ between any two saves by Orbax, and hold no state. */
	if (strcmp(name, "_ROOT_METADATA") == 0 || strcmp(name, "commit_success.txt") == 0)
		scan->claimed[file] = true;

	bool is_dcp = name_ends_with(name, ".distcp");
	if (!is_dcp && strcmp(name, "manifest.ocdbt") != 0)
		return 0;

	/* One problem stands for all the data files of a folder that lacks its description. */
	const char *folder = scan_folder_of(scan, file);
	uint32_t first, end;

	if (!folder)
		return scan_failure(scan);
	scan_folder_range(scan, folder, &first, &end);
	for (uint32_t i = first; i < end; i++)
		if (strstr(scan_name(scan, i) + strlen(folder), is_dcp ? ".distcp" : "ocdbt"))
			scan->claimed[i] = true;
	scan->title = is_dcp ? DCP_TITLE : ORBAX_TITLE;
	return scan_fail(scan, FAULT_UNFINISHED,
			 "there is data but no %s, the file that names the tensors",
			 is_dcp ? ".metadata" : "_METADATA");
}

int unfinished_report(struct scan *scan)
{
	const char *reported = NULL;
	int rc = 0;

	for (uint32_t file = scan->first; rc == 0 && file < scan->end; file++) {
		const char *name = scan_name(scan, file);

		rc = check_orbax_name(scan, file, &reported);
		if (rc == 0 && !scan->claimed[file] &&
		    scan->files->files[file].kind == FILE_REGULAR)
			rc = scan_report(scan, check_file(scan, file), name, "",
					 name_ends_with(name, ".distcp") ||
						 name_ends_with(name, ".ocdbt"));
	}
	return rc;
}
