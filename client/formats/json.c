/* Small JSON files: the configuration and trainer state that lie beside weights. Large ones, such
 * as vocabularies, would bury the checkpoint in any listing, and are left as plain files. */
#include "client/formats/json_tree.h"
#include "client/formats/reader.h"

#define DOCUMENT_BYTES_MAX (256 * KIB)
#define TRAINER_STATE_BYTES_MAX (4 * MIB) /* it grows by a line for each logged step */

static enum match recognize(const struct probe *probe)
{
	const char *text = (const char *)probe->head;
	bool is_trainer_state = strcmp(probe->name, "trainer_state.json") == 0;

	text += strspn(text, " \t\r\n");
	if ((*text != '{' && *text != '[') ||
	    probe->size_bytes > (is_trainer_state ? TRAINER_STATE_BYTES_MAX : DOCUMENT_BYTES_MAX))
		return MATCH_NO;

	/* JSON under a checkpoint's name is a server's error message, not the checkpoint. */
	if (name_promises_checkpoint(probe->name))
		return MATCH_NO;

	/* Other ".json" files are often JSON Lines, or have comments; only these must parse. */
	return is_trainer_state || name_ends_with(probe->name, "config.json") ? MATCH_YES
									      : MATCH_MAYBE;
}

static int read_json(struct scan *scan, uint32_t file, struct document *document)
{
	struct storage whole = scan_whole_file(scan, file);
	json_t *json = json_tree_parse(scan, &whole);

	if (!json)
		return scan_failure(scan);
	document->root = json_tree_build(scan, json);
	json_decref(json);
	return document->root ? 0 : scan_failure(scan);
}

const struct reader json_reader = { "json", "JSON", .recognize = recognize, .read = read_json };
