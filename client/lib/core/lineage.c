/* A lineage is guarded by the process's lock, which no fork interrupts. */
#include "client/lib/core/lineage.h"

#include "client/lib/core/origin.h"
#include "client/lib/core/process.h"
#include "client/lib/core/start.h"
#include "client/lib/core/whereabouts.h"
#include "client/lib/save/save_handle.h"
#include "proto/field.h"
#include "proto/name.h"
#include "proto/rules/lineage.h"

#include <inttypes.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

struct ckpt_lineage {
	char *run;
	atomic_uint holders; /* beside its owner: the open checkpoints that note what they load */
	json_t *origin;	     /* NULL in a client's own, until its first save */

	json_t *resumed;   /* the checkpoint; an empty object if the state came from elsewhere */
	json_t *loaded;	   /* the last one that was read since, perhaps only to look at it */
	json_t *elsewhere; /* the newest in the other ranks' stores */
	int64_t first_id, last_id; /* of the saves since `resumed`; 0 if there is none */
	int64_t step;		   /* of the last of those, or else of `resumed` */
	bool found_nothing;	   /* and has neither restored nor saved since */
	bool is_starting;	   /* a save has been described, and its id is not known yet */
	uint64_t generation;	   /* of the process that used the lineage last */
	bool has_saved;
	bool has_restarted; /* it has saved and then restored, so a restart is no longer meant */

	struct ckpt_lineage *next; /* of the same client */
};

static ckpt_lineage *lineage_new(const char *run)
{
	ckpt_lineage *made = calloc(1, sizeof(*made));
	if (made && (made->run = strdup(run)))
		return made;
	free(made);
	return NULL;
}

int ckpt_lineage_new(const char *run, const struct ckpt_lineage_options *options,
		     ckpt_lineage **lineage)
{
	struct error *err = api_error();
	struct ckpt_lineage_options own;
	if (!run || !lineage)
		return error_set(err, ERROR_INVALID,
				 "ckpt_lineage_new: `run` or `lineage` is NULL");
	if (api_options(options, &own, sizeof(own), err) < 0)
		return error_code(err);
	json_t *origin = origin_describe(options ? &own : NULL);
	ckpt_lineage *made = origin ? lineage_new(run) : NULL;
	if (!made) {
		json_decref(origin);
		return error_memory(err);
	}
	made->origin = origin;
	*lineage = made;
	return 0;
}

void ckpt_lineage_free(ckpt_lineage *lineage)
{
	if (!lineage || lineage->holders-- > 0)
		return;
	json_decref(lineage->origin);
	json_decref(lineage->resumed);
	json_decref(lineage->loaded);
	json_decref(lineage->elsewhere);
	free(lineage->run);
	free(lineage);
}

void lineages_free(ckpt_lineage *first)
{
	for (ckpt_lineage *next; first; first = next) {
		next = first->next;
		ckpt_lineage_free(first);
	}
}

ckpt_lineage *lineage_hold(ckpt_lineage *lineage)
{
	if (lineage)
		lineage->holders++;
	return lineage;
}

ckpt_lineage *client_lineage(ckpt_client *client, const char *run)
{
	process_lock();
	ckpt_lineage **link = client_lineages(client);
	while (*link && strcmp((*link)->run, run) != 0)
		link = &(*link)->next;
	ckpt_lineage *found = *link ? *link : (*link = lineage_new(run));
	process_unlock();
	return found;
}

static void replace(json_t **field, json_t *value)
{
	json_decref(*field);
	*field = value;
}

static void resume_from(ckpt_lineage *lineage, json_t *summary)
{
	replace(&lineage->resumed, summary);
	replace(&lineage->loaded, NULL);
	lineage->has_restarted |= lineage->has_saved;
	lineage->first_id = lineage->last_id = 0;
	lineage->step = field_present(summary, "step") ? field_integer(summary, "step") : INT64_MAX;
}

/* A trainer may fork a child for each save. If every child continued the checkpoint that the parent
 * restored, it would abandon the saves of the others, so in a child the step alone decides. */
static void lineage_lock(ckpt_lineage *lineage)
{
	process_lock();
	if (lineage->generation == process_generation())
		return;
	lineage->generation = process_generation();
	lineage->is_starting = false;
	if (!lineage->last_id && (lineage->resumed || lineage->loaded))
		resume_from(lineage, json_object());
}

void lineage_note(ckpt_lineage *lineage, enum ckpt_event event, const json_t *checkpoint)
{
	if (!lineage)
		return;
	lineage_lock(lineage);
	if (event == CKPT_RESUMED)
		resume_from(lineage, checkpoint_summary(checkpoint));
	else if (event == CKPT_LOADED)
		replace(&lineage->loaded, checkpoint_summary(checkpoint));
	else if (event == CKPT_FOUND_ELSEWHERE)
		replace(&lineage->elsewhere, checkpoint_summary(checkpoint));
	if (event != CKPT_FOUND_ELSEWHERE)
		lineage->found_nothing = event == CKPT_FOUND_NOTHING && !lineage->has_saved;
	process_unlock();
}

int ckpt_lineage_note(ckpt_lineage *lineage, enum ckpt_event event, const char *json)
{
	json_t *checkpoint = json ? json_loads(json, 0, NULL) : NULL;
	bool is_valid = lineage && event >= CKPT_RESUMED && event <= CKPT_FOUND_ELSEWHERE &&
			(!json || json_is_object(checkpoint));
	if (is_valid)
		lineage_note(lineage, event, checkpoint);
	json_decref(checkpoint);
	return is_valid ? 0
			: error_set(api_error(), ERROR_INVALID,
				    "ckpt_lineage_note: a bad lineage, event or checkpoint");
}

void lineage_note_absence(ckpt_client *client, const char *run)
{
	lineage_note(client_lineage(client, run), CKPT_FOUND_NOTHING, NULL);
	if (!origin_is_requeued())
		start_note_job(client);
}

int ckpt_lineage_check(ckpt_client *client, ckpt_lineage *lineage)
{
	struct error *err = api_error();
	if (!client || !lineage)
		return error_set(err, ERROR_INVALID, "ckpt_lineage_check: an argument is NULL");
	process_lock();
	bool found_nothing = lineage->found_nothing;
	const json_t *resumed = lineage->last_id ? NULL : lineage->resumed;
	int rc = origin_check(json_object_get(resumed, "origin"), lineage->origin, lineage->run,
			      err);
	process_unlock();
	return rc == 0 && found_nothing ? start_check(client, lineage->run, err) : rc;
}

/* Saves start one at a time, since the daemon would take a thread's save that the lineage has yet
 * to hear of for another writer's, and a lower step would then abandon it. */
static int lock_for_save(ckpt_lineage *lineage, struct deadline deadline, struct error *err)
{
	for (lineage_lock(lineage); lineage->is_starting; lineage_lock(lineage)) {
		process_unlock();
		if (deadline_passed(deadline))
			return error_set(
				err, ERROR_TIMEOUT,
				"timed out waiting for another thread's save of run \"%s\"",
				lineage->run);
		poll(NULL, 0, 1);
	}
	lineage->is_starting = true;
	return 0;
}

int lineage_describe(ckpt_client *client, ckpt_lineage *lineage,
		     const struct ckpt_save_options *options, json_t *description,
		     struct error *err)
{
	if (!lineage)
		return error_memory(err);
	if (strcmp(lineage->run, field_text(description, "run")) != 0)
		return error_set(err, ERROR_INVALID, "the lineage is that of run \"%s\"",
				 lineage->run);
	if (lock_for_save(lineage, client_deadline(client, options->timeout_ms), err) < 0)
		return error_code(err);
	if (!lineage->origin)
		lineage->origin = origin_describe(NULL);

	/* A trainer that has read an old checkpoint and then goes on from where it was has only
	 * looked at it, to evaluate or to average. */
	bool is_under_way = lineage->resumed || lineage->last_id;
	bool goes_beyond = !field_present(description, "step") ||
			   field_integer(description, "step") >= lineage->step;
	if (lineage->loaded && !(is_under_way && goes_beyond))
		resume_from(lineage, json_incref(lineage->loaded));

	bool is_first = !lineage->has_saved;
	bool starts = lineage->found_nothing && !options->restart;

	json_t *fields = json_pack(
		"{s:o,s:{s:o*,s:o*,s:I,s:I,s:b,s:b,s:b}}", "origin",
		json_deep_copy(lineage->origin), "continues", "restored",
		json_deep_copy(lineage->resumed), "elsewhere", json_deep_copy(lineage->elsewhere),
		"first_id", (json_int_t)lineage->first_id, "last_id", (json_int_t)lineage->last_id,
		"unknown", lineage->resumed && !field_present(lineage->resumed, "id"), "restart",
		options->restart && !lineage->has_restarted, "adopt", options->adopt);
	process_unlock();

	int rc = starts ? start_check(client, lineage->run, err) : 0;
	if (json_object_update_recursive(description, fields) < 0 ||
	    (options->stores &&
	     json_object_set_new(json_object_get(description, "origin"), "stores",
				 json_sprintf("%016" PRIx64, options->stores)) < 0))
		rc = error_memory(err);
	json_decref(fields);
	if (rc < 0) {
		lineage_note_save(lineage, NULL);
	} else if (is_first) {
		start_note_job(client);
		whereabouts_note(client, lineage->run);
	}
	return rc;
}

void lineage_note_save(ckpt_lineage *lineage, const ckpt_save *save)
{
	if (!lineage)
		return;
	process_lock();
	lineage->is_starting = false;
	if (save && !save->is_history) {
		lineage->first_id = lineage->first_id ? MIN(lineage->first_id, save->id) : save->id;
		lineage->last_id = save->id;
		lineage->step = save->step;
		replace(&lineage->loaded, NULL);
		lineage->has_saved = true;
		lineage->found_nothing = false;
	}
	process_unlock();
}

bool ckpt_saved_by_this_job(const char *json)
{
	json_t *checkpoint = json ? json_loads(json, 0, NULL) : NULL;
	const char *job = field_text(json_object_get(checkpoint, "origin"), "job");
	bool is_own = origin_is_requeued() && origin_job() && strcmp(job, origin_job()) == 0;
	json_decref(checkpoint);
	return is_own;
}
