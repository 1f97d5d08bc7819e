/* merge.c joins the views into one list, and says of each checkpoint whether its copy in the stores
 * or on the mirror is the one to read (`prefers_mirror`). This file picks the checkpoint. */
#include "client/mirror/choose.h"

#include "client/mirror/merge.h"
#include "client/mirror/view.h"
#include "client/remote/tags.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/name.h"
#include "proto/rules/policy.h"

#include <string.h>

#define STEPS_SHOWN 8
#define RANKS_SHOWN 8

struct choice {
	const json_t *question, *remote;
	const char *run, *text;
	struct which which;
	struct merged merged;
};

static json_t *entry_at(const struct choice *choice, size_t index)
{
	return json_array_get(choice->merged.checkpoints, index);
}

static bool is_whole(const json_t *entry)
{
	return field_flag(entry, "remote") ||
	       json_array_size(json_object_get(entry, "lacking")) == 0;
}

/* A remote does not remember damage, and would offer the same bytes for ever. */
static bool is_spoilt(const struct choice *choice, const json_t *entry)
{
	size_t index;
	json_t *uuid;
	json_array_foreach(json_object_get(choice->question, "spoilt"), index, uuid)
		if (json_equal(uuid, json_object_get(entry, "uuid")))
			return true;
	return false;
}

/* A first save that was never finished leaves parts that continue nothing else. Those that are
 * missing were never written if the job has the same stores now, or had only one. With a mirror it
 * does not matter, since what was not copied is given up. */
static bool is_fresh(const struct choice *choice)
{
	for (size_t i = 0; i < choice->merged.count; i++) {
		const json_t *entry = entry_at(choice, i);
		const char *sites = field_text(json_object_get(entry, "origin"), "stores");
		int64_t parent = field_integer(json_object_get(entry, "lineage"), "parent");
		bool parent_is_here = parent == 0;
		for (size_t earlier = 0; earlier < i; earlier++)
			parent_is_here |= choice->merged.items[earlier].id == parent;
		bool has_same_sites =
			strcmp(sites, ORIGIN_ONE_STORE) == 0 ||
			(*sites && strcmp(sites, field_text(choice->question, "sites")) == 0);
		if (field_flag(entry, "complete") || !parent_is_here ||
		    !(choice->remote || has_same_sites))
			return false;
	}
	return true;
}

/* By the reader's own rule, or else by a store's policy, or else by the mirror's. */
static int find_best(const struct choice *choice, ptrdiff_t *best, struct error *err)
{
	json_t *policy = json_object_get(choice->remote, "policy"), *store, *own = json_object();
	size_t index;
	json_array_foreach(json_object_get(choice->question, "stores"), index, store)
		if (field_present(json_object_get(store, "policy"), "keep_best") ||
		    (!policy && field_present(store, "default_policy")))
			policy = json_object_get(store, field_present(store, "policy")
								? "policy"
								: "default_policy");
	const char *rule = field_text(choice->question, "keep_best");
	int rc = *rule ? policy_add(own, "keep-best", rule, err) : 0;
	if (rc == 0)
		*best = retention_best(*rule ? own : policy, choice->merged.items,
				       choice->merged.count);
	json_decref(own);
	return rc;
}

/* How well a checkpoint answers to the name; 0 if not at all. Of equals, the newest is meant. */
static int fitness(const struct choice *choice, const json_t *entry)
{
	bool is_complete = field_flag(entry, "complete"),
	     is_on_line = !field_flag(entry, "abandoned");
	switch (choice->which.kind) {
	case WHICH_STEP:
		return field_integer(entry, "step") == choice->which.number
			       ? 1 + 2 * is_complete + is_on_line
			       : 0;
	case WHICH_ID:
		return field_integer(entry, "id") == choice->which.number
			       ? 1 + !field_flag(entry, "stale")
			       : 0;
	case WHICH_TAG:
		return tags_find(entry, choice->text) >= 0 ? 1 + !field_flag(entry, "stale") : 0;
	default:
		return is_complete && is_on_line &&
		       !(field_flag(choice->question, "resuming") &&
			 field_flag(entry, "thinned")) &&
		       (choice->which.kind == WHICH_LATEST || field_flag(entry, "healthy"));
	}
}

/* The fittest of the first `count` checkpoints, or -1. */
static ptrdiff_t find_fittest(const struct choice *choice, size_t count, bool only_whole)
{
	ptrdiff_t found = -1;
	int best = 1;
	for (size_t i = 0; i < count; i++) {
		const json_t *entry = entry_at(choice, i);
		int own = fitness(choice, entry);
		if (own >= best &&
		    !(choice->which.kind == WHICH_HEALTHY && is_spoilt(choice, entry)) &&
		    (!only_whole || is_whole(entry))) {
			found = (ptrdiff_t)i;
			best = own;
		}
	}
	return found;
}

static int explain_absence(const struct choice *choice, struct error *err)
{
	struct buffer steps = { 0 };
	size_t count = choice->merged.count;
	for (size_t i = count; i-- > 0 && count - i <= STEPS_SHOWN;)
		buffer_printf(&steps, "%s%lld%s", steps.size ? ", " : "",
			      field_integer(entry_at(choice, i), "step"),
			      field_flag(entry_at(choice, i), "complete") ? "" : " (incomplete)");
	error_format(err, ERROR_NOT_FOUND,
		     "run \"%s\" has no checkpoint \"%s\"%s; its newest steps are %s", choice->run,
		     choice->text, choice->remote ? " here or on its mirror" : "",
		     count ? buffer_text(&steps) : "none");
	buffer_free(&steps);
	return error_code(err);
}

/* "rank 1", or "ranks 1, 2 and 30 more" */
static const char *spell_lacking(const json_t *entry, struct buffer *out)
{
	const json_t *ranks = json_object_get(entry, "lacking");
	size_t count = json_array_size(ranks);
	buffer_printf(out, count == 1 ? "rank" : "ranks");
	for (size_t i = 0; i < count && i < RANKS_SHOWN; i++)
		buffer_printf(out, "%s %lld", i ? "," : "",
			      json_integer_value(json_array_get(ranks, i)));
	if (count > RANKS_SHOWN)
		buffer_printf(out, " and %zu more", count - RANKS_SHOWN);
	return buffer_text(out);
}

static int explain_lack(const struct choice *choice, const json_t *entry, struct error *err)
{
	struct buffer ranks = { 0 };
	const char *way_out =
		!field_flag(entry, "complete") ? "It may never have been finished. If it was, run "
						 "on the nodes that saved it; "
						 "to begin again, pass restart=True"
		: choice->remote ? "It is not on the mirror either; run on the nodes that saved it"
				 : "Run on the nodes that saved it, or give the run a mirror";
	error_format(
		err, ERROR_PART_MISSING,
		"%s@%lld was saved by %lld ranks, and no store of this job has the part of %s. %s.",
		choice->run, field_integer(entry, "step"), field_integer(entry, "ranks"),
		spell_lacking(entry, &ranks), way_out);
	buffer_free(&ranks);
	return error_code(err);
}

/* Whether the stores have the last parts of a checkpoint after that one, and the mirror the others.
 */
static bool has_pending(const struct choice *choice, size_t chosen)
{
	for (size_t i = chosen + 1; choice->remote && i < choice->merged.count; i++) {
		const json_t *entry = entry_at(choice, i),
			     *lacking = json_object_get(entry, "lacking");
		const json_t *arrived = json_object_get(json_object_get(choice->remote, "uploaded"),
							field_text(entry, "uuid"));
		bool is_pending = !is_whole(entry) && !field_flag(entry, "abandoned");
		for (size_t rank = 0; rank < json_array_size(lacking); rank++)
			is_pending &= ranks_have(arrived,
						 json_integer_value(json_array_get(lacking, rank)));
		if (is_pending)
			return true;
	}
	return false;
}

static int resolve(struct choice *choice, json_t *answer, struct error *err)
{
	size_t count = choice->merged.count;
	int rc = which_parse(choice->text, &choice->which, err);
	ptrdiff_t found = -1;
	if (rc == 0 && choice->which.kind == WHICH_BEST)
		rc = find_best(choice, &found, err);
	else if (rc == 0)
		found = find_fittest(choice, count, false);
	if (rc < 0)
		return rc;

	bool is_newest = choice->which.kind == WHICH_LATEST || choice->which.kind == WHICH_HEALTHY;
	if (found < 0 && is_newest && !field_present(answer, "newest") &&
	    !field_flag(answer, "fresh"))
		return explain_lack(choice, entry_at(choice, count - 1), err);
	if (found < 0)
		return explain_absence(choice, err);

	/* What was lost with a node before it was copied gives way to what the mirror has. */
	json_t *entry = entry_at(choice, (size_t)found);
	if (field_flag(choice->question, "readable") && !is_whole(entry)) {
		const json_t *lost = entry;
		found = choice->remote && is_newest ? find_fittest(choice, (size_t)found, true)
						    : -1;
		if (found < 0)
			return explain_lack(choice, lost, err);
		entry = entry_at(choice, (size_t)found);
		struct buffer ranks = { 0 };
		json_object_set_new(
			answer, "notice",
			json_sprintf("%s@%lld had not reached %s, and the part of %s is in no "
				     "store here; going back to %s@%lld",
				     choice->run, field_integer(lost, "step"),
				     field_text(choice->remote, "address"),
				     spell_lacking(lost, &ranks), choice->run,
				     field_integer(entry, "step")));
		buffer_free(&ranks);
	}
	json_object_set_new(answer, "pending",
			    json_boolean(is_newest && has_pending(choice, (size_t)found)));
	return json_object_set(answer, "chosen", entry) < 0 ? error_memory(err) : 0;
}

int choose(const json_t *question, json_t **answer, struct error *err)
{
	struct choice choice = {
		.question = question,
		.remote = field_present(question, "remote") ? json_object_get(question, "remote")
							    : NULL,
		.run = field_text(question, "run"),
		.text = field_text(question, "which"),
	};
	json_t *made = NULL, *newest = NULL;
	int rc = merge_views(json_object_get(question, "stores"), choice.remote, &choice.merged,
			     err);
	if (rc < 0 || (rc = merged_check_owner(&choice.merged, choice.remote, err)) < 0)
		goto out;
	for (size_t i = 0; i < choice.merged.count; i++)
		newest = choice.merged.items[i].complete ? entry_at(&choice, i) : newest;
	made = json_pack("{s:O,s:O*,s:b}", "checkpoints", choice.merged.checkpoints, "newest",
			 newest, "fresh", is_fresh(&choice));

	struct error refusal;
	if (!made || (field_present(question, "which") && resolve(&choice, made, &refusal) < 0 &&
		      json_object_update_new(made, frame_error_encode(&refusal)) < 0))
		rc = error_memory(err);
	else
		*answer = json_incref(made);
out:
	json_decref(made);
	merged_free(&choice.merged);
	return rc;
}
