#include "client/inspect/doctor/previous.h"

#include "client/files/source_files.h"
#include "client/files/step_name.h"
#include "proto/field.h"
#include "proto/rules/lineage.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int open_stored(ckpt_client *client, json_t *info, struct source **previous,
		       struct error *err)
{
	char owner[24], which[32];
	snprintf(owner, sizeof owner, "%lld", field_integer(info, "uid"));
	struct source_ref ref = { .run = field_text(info, "run"), .which = which, .owner = owner };
	json_t *checkpoints, *checkpoint;
	int rc = client_collect(
		client, json_pack("{ss ss ss}", "op", "list", "run", ref.run, "owner", owner),
		client_deadline(client, 0), &checkpoints, err);
	if (rc < 0)
		return rc;
	long long id = -1;
	size_t index;
	json_array_foreach(checkpoints, index, checkpoint)
		if (place_compare(checkpoint_place(checkpoint), checkpoint_place(info)) < 0 &&
		    field_flag(checkpoint, "abandoned") <= field_flag(info, "abandoned") &&
		    field_integer(checkpoint, "step") != field_integer(info, "step") &&
		    field_flag(checkpoint, "complete"))
			id = field_integer(checkpoint, "id");
	json_decref(checkpoints);
	snprintf(which, sizeof which, "id:%lld", id);
	return id < 0 ? 0
		      : source_open_stored(client, &ref, client_deadline(client, 0), previous, err);
}

static bool named_alike(const char *a, const char *b)
{
	static const char digits[] = "0123456789";
	for (;; a++, b++) {
		size_t in_a = strspn(a, digits), in_b = strspn(b, digits);
		a += in_a;
		b += in_b;
		if (!in_a != !in_b || *a != *b)
			return false;
		if (!*a)
			return true;
	}
}

/* Appends the sibling's path, if there is exactly one. `path` is absolute. */
static bool find_sibling(char *path, struct buffer *out)
{
	char *slash = strrchr(path, '/');
	int64_t own_step = slash ? step_from_name(slash + 1) : -1, best_step = 0;
	if (own_step < 0)
		return false;
	*slash = '\0';
	DIR *folder = opendir(slash == path ? "/" : path);
	size_t count = 0;
	for (const struct dirent *entry; folder && (entry = readdir(folder));) {
		int64_t step = step_from_name(entry->d_name);
		if (step >= own_step || step < best_step || !named_alike(entry->d_name, slash + 1))
			continue;
		count = step == best_step ? count + 1 : 1;
		best_step = step;
		out->size = 0;
		buffer_printf(out, "%s/%s", path, entry->d_name);
	}
	if (folder)
		closedir(folder);
	*slash = '/';
	return count == 1;
}

static int open_on_disk(const char *name, struct source **previous, struct error *err)
{
	char *path = realpath(name, NULL);
	if (!path)
		return 0;
	struct buffer sibling = { 0 };
	char *slash = strrchr(path, '/');
	bool found = find_sibling(path, &sibling);
	if (!found && slash) {
		*slash = '\0';
		found = find_sibling(path, &sibling);
		buffer_printf(&sibling, "/%s", slash + 1);
	}
	int rc = found ? source_open_path(buffer_text(&sibling), previous, err) : 0;
	buffer_free(&sibling);
	free(path);
	return rc;
}

int previous_open(ckpt_client *client, const struct source *source, struct source **previous,
		  struct error *err)
{
	*previous = NULL;
	return source->info ? open_stored(client, source->info, previous, err)
			    : open_on_disk(source->name, previous, err);
}
