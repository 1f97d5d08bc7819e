/* Resolves owners, runs and references. */
#include "daemon/runs/resolve.h"

#include "proto/name.h"

#include <inttypes.h>
#include <string.h>

#define STEPS_SHOWN 8
#define TAGS_SHOWN 8

static int find_any_owner(struct service *service, const struct caller *caller, const char *name,
			  uid_t *uid, struct error *err)
{
	struct buffer numbers = { 0 };
	int rc = index_run_numbers(service->index, caller->uid, name, 0, &numbers, err);
	if (rc == 0 && numbers.size == 0) {
		struct run run = { 0 };
		rc = index_run_numbers(service->index, UID_ANY, name, 0, &numbers, err);
		if (rc == 0 && BUFFER_COUNT(&numbers, uint64_t) > 1)
			rc = error_set(err, ERROR_INVALID,
				       "several users have a run \"%s\"; say whose with --owner",
				       name);
		else if (rc == 0 && numbers.size > 0 &&
			 (rc = index_run_get(service->index, *BUFFER_ITEMS(&numbers, uint64_t),
					     &run, err)) == 0)
			*uid = run.uid;
		run_free(&run);
	}
	buffer_free(&numbers);
	return rc;
}

int resolve_owner(struct service *service, const struct caller *caller, const char *owner,
		  const char *name, uid_t *uid, struct error *err)
{
	*uid = caller->uid;
	if (!owner)
		return 0;
	if (strcmp(owner, "*") == 0)
		return caller->is_operator && name ? find_any_owner(service, caller, name, uid, err)
						   : 0;
	int rc = user_find(owner, uid, err);
	if (rc == 0 && *uid != caller->uid && !caller->is_operator)
		return error_set(err, ERROR_DENIED,
				 "only root and operators may reach the runs of %s", owner);
	return rc;
}

int resolve_run(struct service *service, uid_t uid, const char *name, struct run *run,
		struct error *err)
{
	int rc = index_run_find(service->index, uid, name, run, err);
	if (rc == ERROR_NOT_FOUND)
		return error_set(err, rc, "there is no run \"%s\" in %s; `ckpt ls` lists the runs",
				 name, service->store.path);
	return rc;
}

/* "800, 1000 and 1200": the newest few. */
static void list_steps(struct service *service, const struct run *run, bool by_id,
		       struct buffer *out)
{
	struct buffer ids = { 0 };
	struct error ignored;
	index_checkpoint_ids(service->index, run->number, 0, -(STEPS_SHOWN + 1), &ids, &ignored);
	size_t count = BUFFER_COUNT(&ids, int64_t);
	if (count > STEPS_SHOWN)
		buffer_printf(out, "...");
	for (size_t i = count > STEPS_SHOWN; i < count; i++) {
		struct commit commit = { 0 };
		const char *joint = i + 1 < count ? ", " : " and ";
		if (index_checkpoint_get(service->index, run->number,
					 BUFFER_ITEMS(&ids, int64_t)[i], &commit, &ignored) == 0 &&
		    (by_id || !commit.superseded))
			buffer_printf(out, "%s%s%" PRId64 "%s", out->size ? joint : "",
				      by_id ? "id:" : "", by_id ? commit.id : commit.step,
				      commit.complete ? "" : " (incomplete)");
		commit_free(&commit);
	}
	buffer_printf(out, "%s", out->size ? "" : "none");
	buffer_free(&ids);
}

static void list_tags(struct service *service, const struct run *run, struct buffer *out)
{
	struct buffer names = { 0 };
	struct error ignored;
	index_tag_names(service->index, run->number, TAGS_SHOWN + 1, &names, &ignored);
	for (size_t at = 0, shown = 0; at < names.size; shown++) {
		const char *name = (const char *)names.data + at;
		at += strlen(name) + 1;
		const char *joint = at < names.size ? ", " : " and ";
		if (shown == TAGS_SHOWN)
			buffer_printf(out, " and more");
		else
			buffer_printf(out, "%s\"%s\"", shown ? joint : "", name);
	}
	buffer_printf(out, "%s", out->size ? "" : "no tags");
	buffer_free(&names);
}

static int explain_absence(struct service *service, const struct run *run, const char *text,
			   struct which which, bool unthinned, struct error *err)
{
	const char *whole = unthinned ? ", unthinned" : "";
	struct buffer wanted = { 0 }, present = { 0 };
	if (which.kind == WHICH_LATEST || which.kind == WHICH_HEALTHY)
		buffer_printf(&wanted, "%s%s checkpoint",
			      which.kind == WHICH_LATEST ? "complete" : "healthy", whole);
	else if (which.kind == WHICH_BEST)
		buffer_printf(&wanted, "best checkpoint, which takes a healthy one with a loss, or "
				       "with the metric of its keep-best rule");
	else if (which.kind == WHICH_TAG)
		buffer_printf(&wanted, "tag \"%s\"", text);
	else
		buffer_printf(&wanted, "%s%s", which.kind == WHICH_STEP ? "step " : "", text);

	if (which.kind == WHICH_TAG)
		list_tags(service, run, &present);
	else
		list_steps(service, run, which.kind == WHICH_ID, &present);
	error_format(err, ERROR_NOT_FOUND, "run \"%s\" has no %s; it has %s", run->name,
		     buffer_text(&wanted), buffer_text(&present));
	buffer_free(&wanted);
	buffer_free(&present);
	return error_code(err);
}

static int find_best(struct service *service, const struct run *run, int64_t *id, struct error *err)
{
	struct buffer list = { 0 };
	int rc = index_retention_items(service->index, run, true, &list, err);
	const struct retention_item *items = BUFFER_ITEMS(&list, struct retention_item);
	ptrdiff_t best = retention_best(resolve_policy(service, run), items,
					BUFFER_COUNT(&list, struct retention_item));
	if (rc == 0 && best >= 0)
		*id = items[best].id;
	retention_items_free(&list);
	return rc == 0 && best < 0 ? ERROR_NOT_FOUND : rc;
}

int resolve_checkpoint(struct service *service, const struct run *run, const char *which,
		       bool unthinned, struct commit *commit, struct error *err)
{
	struct which parsed;
	which = which ? which : "latest";
	int rc = which_parse(which, &parsed, err);
	if (rc < 0)
		return rc;

	struct checkpoint_query query = { QUERY_LATEST, unthinned, parsed.number, .text = which };
	if (parsed.kind == WHICH_HEALTHY)
		query.by = QUERY_HEALTHY;
	else if (parsed.kind != WHICH_LATEST)
		query.by = parsed.kind == WHICH_STEP ? QUERY_STEP : QUERY_TAG;

	int64_t id = parsed.number;
	if (parsed.kind == WHICH_BEST)
		rc = find_best(service, run, &id, err);
	else if (parsed.kind != WHICH_ID)
		rc = index_checkpoint_find(service->index, run->number, query, &id, err);
	if (rc == 0)
		rc = index_checkpoint_get(service->index, run->number, id, commit, err);
	return rc == ERROR_NOT_FOUND ? explain_absence(service, run, which, parsed, unthinned, err)
				     : rc;
}
