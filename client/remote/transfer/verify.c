/* Reads a remote's checkpoints back and checks them. A part that fails is marked as damaged there,
 * so that listings show it, no push builds on it, and the next push of it uploads it again. */
#include "client/remote/lookup.h"
#include "client/remote/transfer/fetch.h"
#include "client/remote/transfer/transfer.h"
#include "proto/field.h"
#include "proto/frame.h"

#include <inttypes.h>
#include <stdio.h>

struct verification {
	ckpt_client *client;
	const struct remote_run *run;
	const struct survey *survey;
	json_t *damaged;
	json_int_t checkpoints, bytes;
	json_t *sound; /* {PLACE: true} of the records that have passed, since many parts may share
			  one */
};

/* Where the first record of a chunk's chain is. That decides the rest of the chain. */
static struct object_key record_place(const struct part_object *part, struct chunk_mark chunk)
{
	struct chunk_link links[CHUNK_CHAIN_MAX];
	part_object_chain(part, chunk, links);
	struct object_key place;
	snprintf(place.text, sizeof(place.text), "%" PRIx64 " %" PRIx64,
		 part->sources[links[0].source].name.serial, links[0].offset);
	return place;
}

static int part_check(struct verification *self, struct fetch *fetch, struct part_object *part,
		      struct error *err)
{
	int rc;
	if ((rc = part_object_read_header(self->run, part, err)) < 0 ||
	    (rc = part_object_read_chunks(self->run, part, err)) < 0)
		return rc;
	struct buffer reads = { 0 };
	struct chunk_mark chunk = { 0 };
	for (; chunk.index < part->chunk_count; chunk = part_object_next(part, chunk))
		if (!json_object_get(self->sound, record_place(part, chunk).text))
			buffer_put(
				&reads,
				&(struct stream_read){ .offset = chunk.plain_at, .size_bytes = 1 },
				sizeof(struct stream_read));
	rc = reads.failed ? error_memory(err)
			  : fetch_check(fetch, part, BUFFER_ITEMS(&reads, struct stream_read),
					BUFFER_COUNT(&reads, struct stream_read), err);
	buffer_free(&reads);

	/* A later part refers only to what the part before it had. */
	for (chunk = (struct chunk_mark){ 0 }; rc == 0 && chunk.index < part->chunk_count;
	     chunk = part_object_next(part, chunk))
		json_object_set_new(self->sound, record_place(part, chunk).text, json_true());
	return rc;
}

static int report(struct verification *self, const json_t *checkpoint, size_t rank,
		  struct blob_name name, const char *message, struct error *err)
{
	json_t *entry = json_pack(
		"{s:s,s:s,s:I,s:I,s:i,s:o,s:o?,s:o}", "run",
		self->run->name ? self->run->name : self->run->folder, "owner",
		field_text(checkpoint, "owner"), "id", field_integer(checkpoint, "id"), "step",
		field_integer(checkpoint, "step"), "rank", (int)rank, "key",
		json_text(name.key[0] ? name.key : name.file), "file",
		name.file[0] ? json_text(name.file) : NULL, "message", json_text(message));
	return json_array_append_new(self->damaged, entry) < 0 ? error_memory(err) : 0;
}

/* Whether the commit has been deleted or replaced since the survey, which lists the parts last. */
static bool is_outdated(const struct verification *self, const json_t *commit)
{
	json_t *now = NULL;
	int rc = commit_object_read(self->run,
				    field_integer(json_object_get(commit, "checkpoint"), "id"),
				    &now, &(struct error){ 0 });
	bool is_replaced = rc == 0 && !json_equal(json_object_get(now, "parts"),
						  json_object_get(commit, "parts"));
	json_decref(now);
	return rc == -ENOENT || is_replaced;
}

static int rank_verify(struct verification *self, const json_t *commit, size_t rank,
		       struct error *err)
{
	const json_t *checkpoint = json_object_get(commit, "checkpoint");
	const json_t *named = json_array_get(json_object_get(commit, "parts"), rank);
	struct blob_name name = { "", "" };
	struct error problem;
	if (committed_part_check(named, self->survey->objects, &problem) < 0)
		return is_outdated(self, commit)
			       ? 0
			       : report(self, checkpoint, rank, name, problem.message, err);

	struct part_object part = { 0 };
	struct layout layout = { 0 };
	struct fetch fetch;
	part_name_parse(field_text(named, "name"), &part.name);
	fetch_open(&fetch, self->client, self->run);
	int rc = part_check(self, &fetch, &part, err);
	bool is_damaged = rc == ERROR_DAMAGED;
	if (is_damaged && fetch.has_met_damage &&
	    layout_decode(part.contents.data, part.layout_bytes, false, &layout, &problem) == 0)
		name = blob_name(&layout, layout_blob_at(&layout, fetch.damaged_at));
	if (is_damaged)
		rc = report(self, checkpoint, rank, name, err->message, err);

	/* A reader may not be allowed to write, and still has the report. */
	if (rc == 0 &&
	    is_damaged != damage_is_marked(self->survey->objects, field_text(named, "name")))
		damage_mark(self->run, field_text(named, "name"), is_damaged, &problem);
	self->bytes += (json_int_t)fetch.downloaded_bytes;
	fetch_close(&fetch);
	layout_free(&layout);
	part_object_free(&part);
	return rc == -ESTALE ? 0 : rc; /* it was pruned meanwhile */
}

static int commit_verify(struct verification *self, const json_t *commit, struct error *err)
{
	self->checkpoints++;
	if (field_present(commit, "problem"))
		return report(self, json_object_get(commit, "checkpoint"), 0,
			      (struct blob_name){ "", "" }, field_text(commit, "problem"), err);
	int rc = 0;
	for (size_t rank = 0; rc == 0 && rank < json_array_size(json_object_get(commit, "parts"));
	     rank++)
		rc = rank_verify(self, commit, rank, err);
	return rc;
}

static bool have_common_object(const json_t *a, const json_t *b)
{
	json_t *both = commit_objects(a), *other = commit_objects(b);
	size_t apart = json_object_size(both) + json_object_size(other);
	json_object_update_new(both, other);
	bool have = json_object_size(both) < apart;
	json_decref(both);
	return have;
}

/* Verifies every commit, or only `suspect` and, if that is damaged, those that it shares with. */
static int survey_verify(struct verification *self, const struct remote_run *run,
			 const struct survey *survey, const json_t *suspect, struct error *err)
{
	self->run = run;
	self->survey = survey;
	json_object_clear(self->sound);
	int rc = suspect ? commit_verify(self, suspect, err) : 0;
	bool goes_on = !suspect || json_array_size(self->damaged) > 0;
	for (size_t i = 0; rc == 0 && goes_on && i < survey->count; i++) {
		const json_t *commit = json_array_get(survey->commits, i);
		if (!suspect || (commit != suspect && have_common_object(commit, suspect)))
			rc = commit_verify(self, commit, err);
	}
	return rc;
}

static int run_verify(const struct remote_run *run, struct survey *survey, void *self,
		      struct error *err)
{
	return survey_verify(self, run, survey, NULL, err);
}

int verify_remote(ckpt_client *client, struct remote *remote, const struct source_ref *ref,
		  json_t **result, struct error *err)
{
	struct verification self = { client, .damaged = json_array(), .sound = json_object() };
	struct remote_run run;
	struct survey survey;
	size_t index = 0;
	int rc;
	if (!ref->run) {
		rc = survey_each_run(remote, true, run_verify, &self, err);
	} else if ((rc = remote_run_init(&run, remote, ref->run, err)) == 0 &&
		   (rc = lookup_in_survey(&run, ref->which, false, &survey, &index, err)) == 0) {
		rc = survey_verify(&self, &run, &survey,
				   ref->which ? json_array_get(survey.commits, index) : NULL, err);
		survey_free(&survey);
	}
	if (rc == 0 && !(*result = json_pack("{s:I,s:I,s:O}", "checkpoints", self.checkpoints,
					     "bytes", self.bytes, "damaged", self.damaged)))
		rc = error_memory(err);
	json_decref(self.damaged);
	json_decref(self.sound);
	return rc;
}
