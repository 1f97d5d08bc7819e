#include "client/inspect/src.h"

#include "client/files/source_files.h"
#include "proto/name.h"

#include <dirent.h>
#include <string.h>
#include <sys/stat.h>

bool src_is_path(const char *text)
{
	return text[0] == '/' || strncmp(text, "./", 2) == 0 || strncmp(text, "../", 3) == 0;
}

int src_parse_ref(const char *text, struct arena *arena, struct source_ref *ref, struct error *err)
{
	const char *at = strchr(text, '@');
	const char *run = at ? arena_copy(arena, text, at - text) : text;
	if (!run)
		return error_memory(err);
	struct which which;
	int rc = run_name_check(run, err);
	if (rc == 0 && at && !at[1])
		rc = error_set(
			err, ERROR_INVALID,
			"\"%s\" lacks a step, latest, healthy, best, id:N or a tag after the @",
			text);
	if (rc == 0 && at)
		rc = which_parse(at + 1, &which, err);
	if (rc < 0)
		return rc;
	ref->run = run;
	ref->which = at ? at + 1 : NULL;
	return 0;
}

/* Whether the store's folder is absent or empty. Looking at a file must not create the store. */
static bool store_is_unused(const ckpt_client *client)
{
	const struct ckpt_client_options *options = client_options(client);
	if (options->socket || !options->store)
		return false;
	DIR *folder = opendir(options->store);
	if (!folder)
		return errno == ENOENT;
	size_t entries = 0;
	while (entries <= 2 && readdir(folder))
		entries++;
	closedir(folder);
	return entries <= 2;
}

int src_resolve(ckpt_client *client, const char *text, struct source_ref place,
		struct source **source, struct error *err)
{
	if (src_is_path(text))
		return source_open_path(text, source, err);

	struct stat status;
	bool on_disk = lstat(text, &status) == 0;
	struct source *stored = NULL;
	struct arena arena = { 0 };
	int rc = !place.remote && store_is_unused(client)
			 ? error_set(err, ERROR_NOT_FOUND, "the store has no runs")
			 : src_parse_ref(text, &arena, &place, err);
	if (rc == 0)
		rc = source_open_stored(client, &place, client_deadline(client, 0), &stored, err);
	arena_free(&arena);

	if (!on_disk) {
		if (rc == ERROR_NOT_FOUND && !strchr(text, '@'))
			return error_prefix(err, "\"%s\" is no file or folder", text);
		if (rc == 0)
			*source = stored;
		return rc;
	}
	source_close(stored);
	if (rc == 0 || rc == ERROR_DAMAGED)
		return error_set(
			err, ERROR_INVALID,
			"\"%s\" is both a path and a stored checkpoint; write ./%s for the "
			"path, or %.*s@%s for the checkpoint",
			text, text, (int)strcspn(text, "@"), text,
			strchr(text, '@') ? "id:N" : "latest");
	/* A file can be read where no daemon can be reached. */
	return source_open_path(text, source, err);
}
