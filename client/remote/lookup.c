/* Answers from a survey. */
#include "client/remote/lookup.h"

#include "client/remote/tags.h"
#include "proto/field.h"
#include "proto/name.h"
#include "proto/quantity.h"

#include <string.h>

#define HISTORY_VALUES 32
#define STEPS_SHOWN 8

static int run_add(const struct remote_run *run, struct survey *survey, void *runs,
		   struct error *err)
{
	json_t *checkpoints = survey_listed(survey), *history = json_array(), *checkpoint;
	const json_t *newest = survey_checkpoint(survey, survey->count - 1);
	json_t *policy = survey_policy(survey);
	const char *metric = retention_metric(policy, json_object_get(newest, "metrics"));
	long long logical_bytes = 0, damaged = 0;
	bool has_diverged = false; /* the last that is listed */
	size_t index, count = json_array_size(checkpoints);
	json_array_foreach(checkpoints, index, checkpoint) {
		logical_bytes =
			bytes_add(logical_bytes, field_integer(checkpoint, "logical_bytes"));
		damaged += field_flag(checkpoint, "damaged");
		has_diverged =
			!field_flag(checkpoint, "healthy") && !field_flag(checkpoint, "damaged");
		if (metric && count - index <= HISTORY_VALUES)
			json_array_append(
				history,
				json_object_get(json_object_get(checkpoint, "metrics"), metric));
	}
	json_decref(checkpoints);
	json_t *item = json_pack(
		"{s:s,s:s,s:I,s:I,s:I,s:O?,s:I,s:I,s:O?,s:s?,s:o,s:I,s:[s*,s*]}", "run", run->name,
		"owner", field_text(newest, "owner"), "checkpoints", (json_int_t)count, "newest_id",
		field_integer(newest, "id"), "newest_step", field_integer(newest, "step"), "time",
		json_object_get(newest, "time"), "logical_bytes", logical_bytes, "stored_bytes",
		survey->stored_bytes, "policy", policy, "metric", metric, "history", history,
		"damaged", damaged, "trouble", damaged ? "damaged" : NULL,
		has_diverged ? "diverged" : NULL);
	return json_array_append_new(runs, item) < 0 ? error_memory(err) : 0;
}

int lookup_runs(struct remote *remote, json_t **runs, struct error *err)
{
	json_t *made = json_array();
	int rc = made ? survey_each_run(remote, false, run_add, made, err) : error_memory(err);
	if (rc < 0)
		json_decref(made);
	else
		*runs = made;
	return rc;
}

int lookup_checkpoints(const struct remote_run *run, json_t **checkpoints, struct error *err)
{
	struct survey survey;
	int rc = survey_take(run, &survey, err);
	if (rc == 0 && survey.count == 0)
		rc = survey_absent(run, err);
	if (rc == 0 && !(*checkpoints = survey_listed(&survey)))
		rc = error_memory(err);
	survey_free(&survey);
	return rc;
}

static bool matches(const json_t *checkpoint, const char *text, struct which which, bool unthinned)
{
	if (!field_flag(checkpoint, "complete"))
		return false;
	if (which.kind == WHICH_STEP || which.kind == WHICH_ID)
		return field_integer(checkpoint, which.kind == WHICH_ID ? "id" : "step") ==
		       which.number;
	if (which.kind == WHICH_TAG)
		return tags_find(checkpoint, text) >= 0;
	return !(unthinned && field_flag(checkpoint, "thinned")) &&
	       !field_flag(checkpoint, "abandoned") &&
	       (which.kind == WHICH_LATEST || field_flag(checkpoint, "healthy"));
}

static ptrdiff_t choose(const struct survey *survey, const char *text, struct which which,
			bool unthinned)
{
	if (which.kind == WHICH_BEST)
		return retention_best(survey_policy(survey), survey->items, survey->count);

	/* Of the saves of one step, one on the line comes before a later one that is abandoned. */
	ptrdiff_t chosen = -1;
	for (size_t i = 0; i < survey->count; i++)
		if (matches(survey_checkpoint(survey, i), text, which, unthinned) &&
		    (which.kind != WHICH_STEP || chosen < 0 || !survey->items[i].superseded))
			chosen = (ptrdiff_t)i;
	return chosen;
}

static int explain_absence(const struct remote_run *run, const struct survey *survey,
			   const char *text, struct which which, struct error *err)
{
	json_t *checkpoints = survey_listed(survey);
	struct buffer steps = { 0 };
	size_t count = json_array_size(checkpoints);
	bool by_id = which.kind == WHICH_ID;
	if (count > STEPS_SHOWN)
		buffer_printf(&steps, "...");
	for (size_t i = count > STEPS_SHOWN ? count - STEPS_SHOWN : 0; i < count; i++)
		buffer_printf(&steps, "%s%s%lld",
			      !steps.size     ? ""
			      : i + 1 < count ? ", "
					      : " and ",
			      by_id ? "id:" : "",
			      field_integer(json_array_get(checkpoints, i), by_id ? "id" : "step"));
	error_format(err, ERROR_NOT_FOUND, "%s has no %s@%s; it has %s", run->remote->address,
		     run->name, text, buffer_text(&steps));
	buffer_free(&steps);
	json_decref(checkpoints);
	return error_code(err);
}

static int commit_check_whole(const struct remote_run *run, const json_t *commit, struct error *err)
{
	const json_t *checkpoint = json_object_get(commit, "checkpoint");
	const json_t *missing = json_array_get(json_object_get(checkpoint, "missing_ranks"), 0);
	if (field_present(commit, "problem"))
		return error_set(err, ERROR_DAMAGED, "%s; push it again, or take %s@healthy",
				 field_text(commit, "problem"), run->name);
	if (!field_flag(checkpoint, "damaged"))
		return 0;
	if (missing)
		error_format(err, ERROR_DAMAGED,
			     "the part of rank %lld is gone, or an earlier part that it builds on",
			     json_integer_value(missing));
	else
		error_format(err, ERROR_DAMAGED,
			     "a part has the wrong size, or has failed its check");
	return error_prefix(err, "%s@%lld in %s is damaged; push it again, or take %s@healthy",
			    run->name, field_integer(checkpoint, "step"), run->remote->address,
			    run->name);
}

int lookup_in_survey(const struct remote_run *run, const char *which, bool unthinned,
		     struct survey *survey, size_t *index, struct error *err)
{
	struct which parsed;
	which = which ? which : "latest";
	int rc;
	if ((rc = which_parse(which, &parsed, err)) < 0 || (rc = survey_take(run, survey, err)) < 0)
		return rc;
	ptrdiff_t chosen = choose(survey, which, parsed, unthinned);
	if (chosen >= 0) {
		*index = (size_t)chosen;
		return 0;
	}
	rc = survey->count ? explain_absence(run, survey, which, parsed, err)
			   : survey_absent(run, err);
	survey_free(survey);
	return rc;
}

int lookup_commit(const struct remote_run *run, const char *which, bool unthinned, json_t **commit,
		  struct error *err)
{
	struct survey survey;
	size_t index = 0;
	int rc = lookup_in_survey(run, which, unthinned, &survey, &index, err);
	if (rc < 0)
		return rc;
	rc = commit_check_whole(run, json_array_get(survey.commits, index), err);
	if (rc == 0)
		*commit = json_incref(json_array_get(survey.commits, index));
	survey_free(&survey);
	return rc;
}

int lookup_healthy_before(const struct remote_run *run, struct place place, json_t **commit,
			  struct error *err)
{
	struct survey survey;
	int rc = survey_take(run, &survey, err);
	if (rc < 0)
		return rc;
	size_t end = 0;
	while (end < survey.count && place_compare(retention_place(&survey.items[end]), place) < 0)
		end++;
	while (end > 0 &&
	       (survey.items[end - 1].standing != ON_LINE || !survey.items[end - 1].healthy))
		end--;
	if (end > 0)
		*commit = json_incref(json_array_get(survey.commits, end - 1));
	else
		rc = error_set(err, ERROR_NOT_FOUND, "there is no sound checkpoint before it");
	survey_free(&survey);
	return rc;
}
