/* Lists, tags and removes a run's checkpoints. Each call first waits for the client's own saves of
 * that run, so that "latest" is the one just saved. */
#include "client/lib/core/extra.h"
#include "client/lib/core/info.h"
#include "client/lib/core/lineage.h"
#include "client/lib/save/save.h"
#include "proto/name.h"

#include <stdlib.h>

struct ckpt_list {
	struct arena arena;
	size_t count;
	struct ckpt_info *items;
};

static int settle(ckpt_client *client, const char *run, struct deadline *deadline,
		  struct error *err)
{
	if (!client)
		return error_set(err, ERROR_INVALID, "the client is NULL");
	*deadline = client_deadline(client, 0);
	int rc = run_name_check(run ? run : "", err);
	return rc < 0 ? rc : save_settle(client, run, *deadline, err);
}

int list_from_json(const json_t *items, ckpt_list **list, struct error *err)
{
	ckpt_list *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	made->count = json_array_size(items);
	made->items = arena_array(&made->arena, made->count, sizeof(*made->items));
	int rc = made->items ? 0 : error_memory(err);
	for (size_t i = 0; rc == 0 && i < made->count; i++)
		rc = info_from_json(json_array_get(items, i), &made->arena, &made->items[i], err);
	if (rc < 0)
		ckpt_list_close(made);
	else
		*list = made;
	return rc;
}

int ckpt_list_open(ckpt_client *client, const char *run, ckpt_list **list)
{
	struct error *err = api_error();
	if (!list)
		return error_set(err, ERROR_INVALID, "ckpt_list_open: `list` is NULL");
	struct deadline deadline = DEADLINE_NEVER;
	json_t *items = NULL;
	int rc = settle(client, run, &deadline, err);
	const struct extra *mirror = NULL;
	if (rc == 0 && (rc = extra_for_mirror(client, &mirror, err)) == 0 && mirror)
		rc = mirror->mirror_list(client, run, deadline, &items, err);
	else if (rc == 0)
		rc = client_collect(
			client,
			json_pack("{s:s, s:s, s:b}", "op", "list", "run", run, "settle", true),
			deadline, &items, err);
	if (rc == ERROR_NOT_FOUND || (rc == 0 && json_array_size(items) == 0))
		lineage_note_absence(client, run);
	if (rc == 0)
		rc = list_from_json(items, list, err);
	json_decref(items);
	return rc;
}

size_t ckpt_list_count(const ckpt_list *list)
{
	return list ? list->count : 0;
}

const struct ckpt_info *ckpt_list_get(const ckpt_list *list, size_t index)
{
	return index < ckpt_list_count(list) ? &list->items[index] : NULL;
}

void ckpt_list_close(ckpt_list *list)
{
	if (!list)
		return;
	arena_free(&list->arena);
	free(list);
}

/* `tag` is NULL for a request that has none. */
static int change(ckpt_client *client, const char *op, const char *run, const char *which,
		  const char *tag, const char *flag, bool value)
{
	struct error *err = api_error();
	struct deadline deadline = DEADLINE_NEVER;
	int rc = tag ? tag_check(tag, err) : 0;
	if (rc == 0)
		rc = settle(client, run, &deadline, err);
	const struct extra *mirror;
	if (rc < 0 || (rc = extra_for_mirror(client, &mirror, err)) < 0)
		return rc;
	json_t *request = json_pack("{s:s, s:s, s:s, s:s*, s:b, s:b}", "op", op, "run", run,
				    "which", which ? which : "latest", "tag", tag, flag, value,
				    "local", !mirror && client_options(client)->mirror);
	if (!mirror || !request)
		return client_call(client, request, deadline, NULL, err);
	rc = mirror->mirror_change(client, request, deadline, err);
	json_decref(request);
	return rc;
}

int ckpt_tag(ckpt_client *client, const char *run, const char *which, const char *tag)
{
	return change(client, "tag", run, which, tag ? tag : "", "delete", false);
}

int ckpt_untag(ckpt_client *client, const char *run, const char *which, const char *tag)
{
	return change(client, "tag", run, which, tag ? tag : "", "delete", true);
}

int ckpt_remove(ckpt_client *client, const char *run, const char *which, bool force)
{
	return change(client, "remove", run, which, NULL, "force", force);
}
