/* A tag is a new commit of the same parts, and a removal is a prune of one checkpoint, so both keep
 * to the rules of attempt.h. */
#include "client/remote/revise.h"

#include "client/remote/attempt.h"
#include "client/remote/hold.h"
#include "client/remote/lookup.h"
#include "client/remote/marks.h"
#include "client/remote/sweep.h"
#include "client/remote/tags.h"
#include "proto/field.h"
#include "proto/limits.h"
#include "proto/name.h"
#include "proto/rules/annotation.h"

#include <string.h>

/* A garbled commit has no UUID to hold against the caller's. */
static int uuid_check(const struct remote_run *run, const char *uuid, const json_t *checkpoint,
		      struct error *err)
{
	const char *own = field_text(checkpoint, "uuid");
	if (!uuid || !*own || strcmp(uuid, own) == 0)
		return 0;
	return error_set(err, ERROR_CONFLICT, "%s@id:%lld in %s has the UUID %s, and not %s",
			 run->name, field_integer(checkpoint, "id"), run->remote->address, own,
			 uuid);
}

static int gone(const struct remote_run *run, const json_t *checkpoint, struct error *err)
{
	return error_set(err, ERROR_NOT_FOUND, "%s@%lld was deleted from %s meanwhile", run->name,
			 field_integer(checkpoint, "step"), run->remote->address);
}

/* Somebody deleted the commit just before it was written anew. Left there without its parts, it
 * could pass for a damaged newest checkpoint. */
static int commit_retract(const struct attempt *attempt, const json_t *checkpoint,
			  struct error *err)
{
	const struct remote_run *run = attempt->run;
	json_t *now = NULL;
	int rc = commit_object_read(run, attempt->id, &now, err);
	if (rc == 0 && json_equal(now, attempt->commit))
		rc = run->remote->ops->remove(run->remote, commit_object_key(run, attempt->id).text,
					      err);
	json_decref(now);
	return rc < 0 && rc != -ENOENT ? rc : gone(run, checkpoint, err);
}

/* A prune may name in its notice the parts of a commit that it has yet to see, and will then spare
 * them. So a notice alone does not say that a checkpoint is gone. Only a removal of the newest
 * names its own parts, but any prune may name its sources. */
static int doubt_check(const struct attempt *attempt, const json_t *checkpoint, struct error *err)
{
	const struct remote_run *run = attempt->run;
	struct survey survey;
	int rc = survey_take(run, &survey, err);
	for (size_t i = 0; rc == 0 && i < survey.count; i++)
		if (survey.items[i].id == attempt->id && survey.items[i].complete &&
		    (i + 1 < survey.count || attempt->doubts_source))
			rc = error_set(
				err, ERROR_BUSY,
				"a prune of %s is looking at the parts of %s@%lld; try again, or "
				"if that prune was killed, push the checkpoint again",
				run->remote->address, run->name, field_integer(checkpoint, "step"));
	survey_free(&survey);
	return rc;
}

static int commit_renew(const struct remote_run *run, const json_t *checkpoint, struct error *err)
{
	struct attempt attempt;
	int rc = attempt_open(&attempt, run, checkpoint, err);
	if (rc == 0 && !attempt.commit)
		rc = gone(run, checkpoint, err);
	if (rc == 0)
		rc = attempt_commit(&attempt, checkpoint, NULL, err);
	bool written = rc == -ESTALE;
	if ((written || rc == ERROR_PART_MISSING) &&
	    (rc = doubt_check(&attempt, checkpoint, err)) == 0)
		rc = written ? commit_retract(&attempt, checkpoint, err)
			     : gone(run, checkpoint, err);
	attempt_close(&attempt);
	return rc;
}

int revise_tag(struct remote *remote, struct revision revision, const char *tag, bool deleting,
	       json_t **checkpoint, struct error *err)
{
	struct remote_run run;
	json_t *commit;
	int rc;
	if ((rc = tag_check(tag, err)) < 0 ||
	    (rc = remote_run_init(&run, remote, revision.run, err)) < 0 ||
	    (rc = lookup_commit(&run, revision.which, false, &commit, err)) < 0)
		return rc;
	json_t *found = json_object_get(commit, "checkpoint");
	if ((rc = uuid_check(&run, revision.uuid, found, err)) == 0 &&
	    (rc = tags_change(found, tag, deleting, err)) == 0 &&
	    (rc = commit_renew(&run, found, err)) == 0 &&
	    (!deleting || (rc = tag_object_remove(&run, found, tag, err)) == 0))
		*checkpoint = json_incref(found);
	json_decref(commit);
	return rc;
}

int revise_annotate(struct remote *remote, struct revision revision, const json_t *other,
		    json_t **checkpoint, struct error *err)
{
	struct remote_run run;
	json_t *commit;
	int rc;
	if ((rc = remote_run_init(&run, remote, revision.run, err)) < 0 ||
	    (rc = lookup_commit(&run, revision.which, false, &commit, err)) < 0)
		return rc;
	json_t *found = json_object_get(commit, "checkpoint");
	if ((rc = uuid_check(&run, revision.uuid, found, err)) == 0 &&
	    (rc = annotations_merge(found, other, err)) == 0 &&
	    (rc = commit_renew(&run, found, err)) == 0)
		*checkpoint = json_incref(found);
	json_decref(commit);
	return rc;
}

static int removable_check(const struct remote_run *run, const json_t *checkpoint,
			   const json_t *held, struct error *err)
{
	if (holds_include(held, field_integer(checkpoint, "id")))
		return error_set(err, ERROR_BUSY,
				 "%s@%lld in %s is being read by a follower; wait, or use --force",
				 run->name, field_integer(checkpoint, "step"),
				 run->remote->address);
	const json_t *tag = json_array_get(json_object_get(checkpoint, "tags"), 0);
	if (!json_is_string(tag))
		return 0;
	return error_set(err, ERROR_BUSY,
			 "%s@%lld in %s is tagged \"%s\"; delete the tag first, or use --force",
			 run->name, field_integer(checkpoint, "step"), run->remote->address,
			 json_string_value(tag));
}

static int commit_delete(const struct remote_run *run, const struct survey *survey, size_t index,
			 struct error *err)
{
	int64_t id = survey->items[index].id;
	json_t *parts = commit_objects(json_array_get(survey->commits, index)), *size;
	int rc = parts ? 0 : error_memory(err);
	const char *name;
	json_object_foreach(survey->objects, name, size)
		if (rc == 0 &&
		    (object_name_id(name, ".part") == id ||
		     object_name_id(name, ".damaged") == id) &&
		    json_object_set(parts, name, size) < 0)
			rc = error_memory(err);

	/* A source's mark of damage goes with the source. */
	json_object_foreach(survey->objects, name, size)
		if (rc == 0 && json_object_get(parts, name) &&
		    damage_is_marked(survey->objects, name) &&
		    json_object_set_new(parts, damage_name(name).text, json_integer(0)) < 0)
			rc = error_memory(err);
	for (size_t other = 0; other < survey->count; other++)
		if (other != index)
			sweep_spare(parts, json_array_get(survey->commits, other));
	if (rc == 0)
		rc = run->remote->ops->remove(run->remote, commit_object_key(run, id).text, err);
	if (rc == 0)
		rc = sweep_parts(run, parts, err);
	json_object_foreach(survey->objects, name, size)
		if (rc == 0 && object_name_id(name, ".tag") == id)
			rc = run->remote->ops->remove(
				run->remote, object_key(run, SECTION_OF_PARTS, name).text, err);
	json_decref(parts);
	return rc;
}

/* A commit that lost its race with a prune is no checkpoint, but as the newest it would be listed
 * as a damaged one. So those right below the newest go before it does. */
static int commits_delete(const struct remote_run *run, const struct survey *survey, size_t index,
			  struct error *err)
{
	size_t first = index;
	while (index + 1 == survey->count && first > 0 &&
	       !field_flag(survey_checkpoint(survey, first - 1), "complete"))
		first--;
	int rc = 0;
	for (; rc == 0 && first <= index; first++)
		rc = commit_delete(run, survey, first, err);
	return rc;
}

/* A full remote has no room for the mark, and must still be freed. */
static int mark_dropped(const struct remote_run *run, const json_t *checkpoint, struct error *err)
{
	json_t *marks = NULL;
	int rc = *field_text(checkpoint, "uuid") ? marks_list(run, &marks, err) : 0;
	if (field_integer(marks, "generation") > 0)
		rc = mark_put(run, MARK_DROPPED, checkpoint, err);
	json_decref(marks);
	return rc == ERROR_FULL ? 0 : rc;
}

int revise_remove(struct remote *remote, struct revision revision, bool force, json_t **checkpoint,
		  struct error *err)
{
	struct remote_run run;
	struct survey survey;
	size_t index = 0;
	int rc;
	if ((rc = remote_run_init(&run, remote, revision.run, err)) < 0 ||
	    (rc = lookup_in_survey(&run, revision.which, false, &survey, &index, err)) < 0)
		return rc;
	json_t *found = survey_checkpoint(&survey, index);
	if ((rc = uuid_check(&run, revision.uuid, found, err)) == 0 &&
	    (force || (rc = removable_check(&run, found, survey.held, err)) == 0) &&
	    (revision.leaves_no_mark || (rc = mark_dropped(&run, found, err)) == 0) &&
	    (rc = commits_delete(&run, &survey, index, err)) == 0)
		*checkpoint = json_incref(found);
	survey_free(&survey);
	return rc;
}
