/* Carries out a user's requests to tag, annotate or remove a checkpoint, to mark it complete, to
 * remove a run and to set a run's policy. */
#include "daemon/runs/amend.h"

#include "daemon/core/catalog.h"
#include "daemon/core/holds.h"
#include "daemon/log.h"
#include "daemon/runs/describe.h"
#include "daemon/runs/mirror.h"
#include "daemon/runs/prune.h"
#include "daemon/runs/resolve.h"
#include "daemon/save/save.h"
#include "proto/name.h"
#include "proto/rules/annotation.h"
#include "proto/rules/policy.h"

#include <inttypes.h>
#include <string.h>

/* A checkpoint held for a change. */
struct change {
	struct service *service;
	struct run run;
	struct commit commit;
};

/* Call change_end whatever this gives. A halted store refuses even a change that seems to be made
 * already, since it may be the one whose sync failed. */
static int change_begin(struct change *change, struct service *service, struct reference reference,
			struct error *err)
{
	*change = (struct change){ .service = service };
	pthread_mutex_lock(&service->changing);
	int rc = store_check_writable(&service->store, err);
	if (rc < 0 ||
	    (rc = resolve_run(service, reference.uid, reference.run, &change->run, err)) < 0)
		return rc;
	rc = resolve_checkpoint(service, &change->run, reference.which, false, &change->commit,
				err);
	if (rc == 0 && change->commit.id <= reference.above_id)
		return error_set(err, ERROR_NOT_FOUND,
				 "that checkpoint is older than was asked for");
	return rc;
}

static int change_write(struct change *change, struct error *err)
{
	if (change->commit.unreadable)
		return error_set(err, ERROR_DAMAGED, "the checkpoint's commit file cannot be read");
	return catalog_write_commit(change->service, &change->commit, NULL, 0, err);
}

/* Notes a tag or a removal for the run's mirror, and takes `what`. That comes before the change
 * itself, so that a crash cannot leave the mirror with what the store has let go of. */
static int change_record(struct change *change, struct reference reference, json_t *what,
			 struct error *err)
{
	int rc = 0;
	if (change->run.mirror && !reference.is_local) {
		json_t *checkpoint = describe_checkpoint(&change->run, &change->commit);
		rc = checkpoint && what ? mirror_add_change(&change->run, checkpoint, what, err)
					: error_memory(err);
		if (rc == 0)
			rc = catalog_write_run(change->service, &change->run, err);
		json_decref(checkpoint);
	}
	json_decref(what);
	return rc;
}

static int change_end(struct change *change, int rc, json_t **description)
{
	pthread_mutex_unlock(&change->service->changing);
	agents_notify(&change->service->agents, change->run.number);
	if (rc == 0)
		*description = describe_checkpoint(&change->run, &change->commit);
	commit_free(&change->commit);
	run_free(&change->run);
	return rc;
}

static int add_tag(struct change *change, const char *tag, struct error *err)
{
	int64_t number;
	int rc = index_next_tag_number(change->service->index, change->run.number, tag, &number,
				       err);
	if (rc == 0 && json_object_set_new(change->commit.tags, tag, json_integer(number)) < 0)
		return error_memory(err);
	return rc < 0 ? rc : commit_check_limits(&change->commit, err);
}

int amend_tag(struct service *service, struct reference reference, const char *tag, bool delete,
	      json_t **description, struct error *err)
{
	int rc = tag_check(tag, err);
	if (rc < 0)
		return rc;
	struct change change;
	rc = change_begin(&change, service, reference, err);
	if (rc == 0 && !delete)
		rc = add_tag(&change, tag, err);
	else if (rc == 0 && json_object_del(change.commit.tags, tag) < 0)
		rc = error_set(err, ERROR_NOT_FOUND, "%s@%" PRId64 " has no tag \"%s\"",
			       reference.run, change.commit.step, tag);
	if (rc == 0)
		rc = change_record(&change, reference,
				   json_pack("{s:s,s:b}", "tag", tag, "delete", delete), err);
	return change_end(&change, rc < 0 ? rc : change_write(&change, err), description);
}

/* The policy is not applied here. An evaluator that scores a run's checkpoints one after another
 * would otherwise lose those that it has yet to come to. */
int amend_annotate(struct service *service, struct reference reference, const json_t *given,
		   json_t **description, struct error *err)
{
	int rc = commit_check_pairs(given, "metrics", err);
	if (rc < 0 || (rc = commit_check_pairs(given, "meta", err)) < 0)
		return rc;
	struct change change;
	rc = change_begin(&change, service, reference, err);
	if (rc == 0)
		rc = (json_object_get(given, "annotated") ? annotations_merge : annotations_set)(
			change.commit.facts, given, err);
	if (rc == 0)
		rc = commit_check_limits(&change.commit, err);
	return change_end(&change, rc < 0 ? rc : change_write(&change, err), description);
}

int amend_complete(struct service *service, struct reference reference, const char *uuid, bool nan,
		   json_t **description, struct error *err)
{
	struct change change;
	int rc = change_begin(&change, service, reference, err);
	if (rc == 0 && strcmp(change.commit.uuid, uuid) != 0)
		rc = error_set(err, -EEXIST, "%s@%s belongs to another attempt", reference.run,
			       reference.which);
	bool nan_elsewhere = nan && commit_nan_count(&change.commit) == 0;
	uint64_t changed_run = 0;
	if (rc == 0 &&
	    (!change.commit.complete || (nan_elsewhere && !change.commit.nan_elsewhere))) {
		change.commit.complete = true;
		change.commit.nan_elsewhere |= nan_elsewhere;
		if ((rc = change_write(&change, err)) == 0)
			changed_run = change.run.number;
	}
	rc = change_end(&change, rc, description);
	if (changed_run)
		prune_by_policy(service, changed_run, NULL, &(struct error){ 0 });
	return rc;
}

/* Sets `is_being_copied`, unless that is NULL, instead of failing for the mirror's agent. */
static int check_removable(struct service *service, const struct run *run,
			   const struct commit *commit, bool *is_being_copied, struct error *err)
{
	const char *tag = json_object_iter_key(json_object_iter(commit->tags));
	service_lock(service);
	const struct caller *holder = pin_holder(service, run->number, commit->id);
	if (holder && is_being_copied && agents_include(&service->agents, holder)) {
		*is_being_copied = true;
		holder = NULL;
	}
	pid_t pid = holder ? holder->pid : 0;
	service_unlock(service);

	if (holder)
		return error_set(err, ERROR_BUSY,
				 "%s@%" PRId64 " is being read by process %d; wait, or use --force",
				 run->name, commit->step, pid);
	if (tag)
		return error_set(err, ERROR_BUSY,
				 "%s@%" PRId64
				 " is tagged \"%s\"; delete the tag first, or use --force",
				 run->name, commit->step, tag);
	return 0;
}

int amend_remove(struct service *service, struct reference reference, bool force,
		 json_t **description, struct error *err)
{
	struct change change;
	int rc = change_begin(&change, service, reference, err);
	bool is_being_copied = false;
	if (rc == 0 && !force)
		rc = check_removable(service, &change.run, &change.commit,
				     reference.is_local ? NULL : &is_being_copied, err);
	if (rc == 0 && !is_being_copied &&
	    mirror_surely_lacks(service, &change.run, &change.commit))
		reference.is_local = true;
	int recorded =
		rc < 0 ? rc
		       : change_record(&change, reference, json_pack("{s:b}", "force", force), err);
	rc = recorded == ERROR_FULL ? 0 : recorded;

	/* A checkpoint that the mirror's agent is copying is not deleted yet: if removals cut
	 * copies short, a mirror that is slower than the saves would never get a checkpoint. After
	 * the copy, the agent finds the removal in the run's file and deletes the checkpoint. */
	if (rc == 0 && (!is_being_copied || recorded < 0))
		rc = catalog_delete(service, change.run.number, &change.commit.id, 1, err);
	if (rc == 0 && recorded < 0 && catalog_write_run(service, &change.run, err) < 0)
		rc = error_prefix(err, "it is removed from the store, but will stay on the mirror");
	if (rc == 0)
		log_write(LOG_INFO, "removed step %" PRId64 " (id %" PRId64 ") of run \"%s\" of %s",
			  change.commit.step, change.commit.id, reference.run,
			  user_name(reference.uid).text);
	return change_end(&change, rc, description);
}

static int check_run_removable(struct service *service, const struct run *run,
			       const struct buffer *ids, bool force, struct error *err)
{
	service_lock(service);
	int rc = claim_check(service, run->uid, run->name, NULL, err);
	if (rc == 0 && saves_use_checkpoint(service, run, 0))
		rc = error_set(err, ERROR_BUSY, "run \"%s\" has a save in progress", run->name);
	service_unlock(service);

	for (size_t i = 0; rc == 0 && !force && i < BUFFER_COUNT(ids, int64_t); i++) {
		struct commit commit = { 0 };
		rc = index_checkpoint_get(service->index, run->number,
					  BUFFER_ITEMS(ids, int64_t)[i], &commit, err);
		if (rc == 0)
			rc = check_removable(service, run, &commit, NULL, err);
		commit_free(&commit);
	}
	return rc;
}

int amend_remove_run(struct service *service, struct reference reference, bool force,
		     int64_t *removed, struct error *err)
{
	struct run run = { 0 };
	struct buffer ids = { 0 };
	int rc;
	pthread_mutex_lock(&service->changing);
	if ((rc = store_check_writable(&service->store, err)) == 0 &&
	    (rc = resolve_run(service, reference.uid, reference.run, &run, err)) == 0 &&
	    (rc = index_checkpoint_ids(service->index, run.number, 0, INT32_MAX, &ids, err)) == 0 &&
	    (rc = check_run_removable(service, &run, &ids, force, err)) == 0 &&
	    (rc = catalog_delete(service, run.number, BUFFER_ITEMS(&ids, int64_t),
				 BUFFER_COUNT(&ids, int64_t), err)) == 0 &&
	    (rc = catalog_delete_run(service, run.number, err)) == 0) {
		*removed = (int64_t)BUFFER_COUNT(&ids, int64_t);
		log_write(LOG_INFO, "removed run \"%s\" of %s", run.name, user_name(run.uid).text);
	}
	pthread_mutex_unlock(&service->changing);
	buffer_free(&ids);
	run_free(&run);
	return rc;
}

int amend_policy(struct service *service, struct reference reference, json_t *policy,
		 struct error *err)
{
	int rc = policy ? policy_check(policy, err) : 0;
	if (rc < 0)
		return rc;
	struct run run = { 0 };
	pthread_mutex_lock(&service->changing);
	rc = (policy ? catalog_find_or_make_run : resolve_run)(service, reference.uid,
							       reference.run, &run, err);
	if (rc == 0) {
		json_decref(run.policy);
		run.policy = json_incref(policy);
		rc = catalog_write_run(service, &run, err);
	}
	pthread_mutex_unlock(&service->changing);
	agents_notify(&service->agents, run.number);
	run_free(&run);
	return rc;
}
