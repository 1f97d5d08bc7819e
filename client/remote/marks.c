/* A mark's name says it all: POSITION.SUBJECT.KIND, or NUMBER.generation. Only the latter is read.
 *
 * A removal must be known for ever, since a node may come back at any time. So that listings stay
 * short, the marks of removals are gathered into bundles, POSITION.NONCE.bundle. */
#include "client/remote/marks.h"

#include "client/remote/sha256.h"
#include "proto/field.h"
#include "proto/limits.h"
#include "proto/rules/lineage.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define MARK_MAGIC "CKPTMARK"
#define BUNDLE_MARKS 500

struct mark_subject mark_subject(const char *uuid, const char *tag)
{
	struct mark_subject subject;
	snprintf(subject.text, sizeof(subject.text), "%.36s%s%.16s", uuid, *tag ? "-" : "",
		 *tag ? sha256_hex(sha256_of(tag, strlen(tag))).text : "");
	return subject;
}

static struct mark_subject subject_of(const json_t *checkpoint)
{
	return mark_subject(field_text(checkpoint, "uuid"), field_text(checkpoint, "tag"));
}

/* Gives the position, or 0 if it is not the name of a mark with a subject. */
static int64_t mark_name_parse(const char *name, struct mark_subject *subject, char kind[16])
{
	return sscanf(name, "%*[0-9].%53[0-9a-fA-F-].%15[a-z]", subject->text, kind) == 2
		       ? object_name_id(name, NULL)
		       : 0;
}

static int mark_remove(const struct remote_run *run, const char *name, struct error *err)
{
	return run->remote->ops->remove(run->remote, object_key(run, SECTION_OF_MARKS, name).text,
					err);
}

static struct object_key mark_key(const struct remote_run *run, int64_t number, const char *uuid,
				  const char *kind)
{
	struct object_key name;
	snprintf(name.text, sizeof(name.text), "%010" PRId64 ".%s%s%s", number, uuid,
		 *uuid ? "." : "", kind);
	return object_key(run, SECTION_OF_MARKS, name.text);
}

/* Gives NULL if the mark is gone or cannot be read. */
static int generation_writer(const struct remote_run *run, int64_t number, json_t **writer,
			     struct error *err)
{
	json_t *body = NULL;
	int rc = document_read(run->remote, mark_key(run, number, "", "generation").text,
			       MARK_MAGIC, &body, err);
	*writer = json_incref(json_object_get(body, "writer"));
	json_decref(body);
	return rc == -ENOENT || rc == ERROR_DAMAGED ? 0 : rc;
}

/* Adds a bundle's {SUBJECT: position} to `removed`. A bundle never changes, so it is read once. */
static int bundle_read(const struct remote_run *run, const char *name, json_t *removed,
		       struct error *err)
{
	struct object_key key = object_key(run, SECTION_OF_MARKS, name);
	json_t *body = json_incref(json_object_get(run->remote->known_bundles, key.text));
	int rc = body ? 0 : document_read(run->remote, key.text, MARK_MAGIC, &body, err);
	if (rc == 0) {
		json_object_set(run->remote->known_bundles, key.text, body);
		json_object_update(removed, json_object_get(body, MARK_REMOVED));
	}
	json_decref(body);
	return rc == -ENOENT || rc == ERROR_DAMAGED ? 0 : rc;
}

/* Its name sorts after those of its marks, so a listing that has missed a mark finds the bundle. */
static int bundle_write(const struct remote_run *run, json_t *removed, struct error *err)
{
	int64_t last = 0;
	const char *subject;
	json_t *position;
	json_object_foreach(removed, subject, position)
		last = MAX(last, json_integer_value(position));
	uint64_t nonce;
	int rc = remote_nonce(&nonce, err);
	if (rc < 0)
		return rc;
	char text[17];
	snprintf(text, sizeof(text), "%016" PRIx64, nonce);
	json_t *body = json_pack("{s:O}", MARK_REMOVED, removed);
	rc = document_write(run->remote, mark_key(run, last + 1, text, "bundle").text, MARK_MAGIC,
			    body, 0, err);
	json_decref(body);
	return rc;
}

int marks_list(const struct remote_run *run, json_t **marks, struct error *err)
{
	json_t *names, *size;
	int rc = section_list(run, LIST_OBJECTS, SECTION_OF_MARKS, 0, &names, err);
	if (rc < 0)
		return rc;
	json_t *made = json_pack("{s:{},s:{},s:{}}", MARK_REMOVED, MARK_DROPPED, MARK_BEGUN);
	int64_t generation = 0;
	const char *name;
	json_object_foreach(names, name, size) {
		struct mark_subject subject;
		char kind[16];
		int64_t position = mark_name_parse(name, &subject, kind);
		generation =
			MAX(generation, MIN(object_name_id(name, ".generation"), GENERATION_MAX));
		if (rc == 0 && object_name_id(name, ".bundle"))
			rc = bundle_read(run, name, json_object_get(made, MARK_REMOVED), err);
		else if (position && json_object_get(made, kind) &&
			 json_object_set_new(json_object_get(made, kind), subject.text,
					     json_integer(position)) < 0)
			rc = error_memory(err);
	}
	json_decref(names);
	json_t *writer = NULL;
	if (rc == 0 && generation > 0)
		rc = generation_writer(run, generation, &writer, err);
	if (json_object_update_new(made, json_pack("{s:I,s:o*}", "generation",
						   (json_int_t)generation, "writer", writer)) < 0)
		rc = error_memory(err);
	if (rc < 0)
		json_decref(made);
	else
		*marks = made;
	return rc;
}

static int mark_write(const struct remote_run *run, struct object_key key, const char *writer,
		      struct error *err)
{
	json_t *body = json_pack("{s:s*}", "writer", writer);
	int rc = body ? document_write(run->remote, key.text, MARK_MAGIC, body,
				       writer ? DOCUMENT_EXCLUSIVE : 0, err)
		      : error_memory(err);
	json_decref(body);
	return rc;
}

int mark_put(const struct remote_run *run, const char *kind, const json_t *checkpoint,
	     struct error *err)
{
	int64_t position = checkpoint_place(checkpoint).position;
	return mark_write(run, mark_key(run, position, subject_of(checkpoint).text, kind), NULL,
			  err);
}

/* Replaces the bundle by one without the subjects that begin with `prefix`, if it has any. */
static int bundle_clear(const struct remote_run *run, const char *name, const char *prefix,
			struct error *err)
{
	json_t *removed = json_object(), *position;
	int rc = bundle_read(run, name, removed, err);
	size_t count = json_object_size(removed);
	const char *subject;
	void *next;
	json_object_foreach_safe(removed, next, subject,
				 position) if (strncmp(subject, prefix, strlen(prefix)) == 0)
		json_object_del(removed, subject);
	if (rc == 0 && json_object_size(removed) < count &&
	    (rc = bundle_write(run, removed, err)) == 0)
		rc = mark_remove(run, name, err);
	json_decref(removed);
	return rc;
}

int marks_clear(const struct remote_run *run, const json_t *checkpoint, struct error *err)
{
	struct mark_subject subject = subject_of(checkpoint);
	json_t *names = NULL, *size;
	int rc = section_list(run, LIST_OBJECTS, SECTION_OF_MARKS, 0, &names, err);
	const char *name;
	json_object_foreach(names, name, size) {
		if (rc == 0 && strstr(name, subject.text))
			rc = mark_remove(run, name, err);
		else if (rc == 0 &&
			 object_name_id(name, ".bundle") > checkpoint_place(checkpoint).position)
			rc = bundle_clear(run, name, subject.text, err);
	}
	json_decref(names);
	return rc;
}

/* Gathers the marks of removals in the listing `names`, once they are enough for a bundle. */
static int removals_bundle(const struct remote_run *run, json_t *names, struct error *err)
{
	json_t *removed = json_object(), *value;
	const char *name;
	json_object_foreach(names, name, value) {
		struct mark_subject subject;
		char kind[16];
		int64_t position = mark_name_parse(name, &subject, kind);
		if (position && strcmp(kind, MARK_REMOVED) == 0 &&
		    json_object_size(removed) < BUNDLE_MARKS)
			json_object_set_new(removed, subject.text, json_integer(position));
	}
	int rc = 0;
	if (json_object_size(removed) == BUNDLE_MARKS &&
	    (rc = bundle_write(run, removed, err)) == 0)
		json_object_foreach(removed, name, value) {
			struct object_key key =
				mark_key(run, json_integer_value(value), name, MARK_REMOVED);
			if (rc == 0)
				rc = run->remote->ops->remove(run->remote, key.text, err);
		}
	json_decref(removed);
	return rc == ERROR_FULL ? 0 : rc;
}

/* A node that is killed as it begins a push may leave half a mark. Many buckets refuse this
 * listing, but have no such leftovers either, so a failure is ignored. */
static void drafts_sweep(const struct remote_run *run, int64_t position)
{
	struct error ignored;
	json_t *drafts = NULL, *value;
	const char *token;
	section_list(run, LIST_UNFINISHED, SECTION_OF_MARKS, 0, &drafts, &ignored);
	json_object_foreach(drafts, token, value) {
		const char *name = json_string_value(value);
		int64_t begun = object_name_id(name, "." MARK_BEGUN);
		if (begun > 0 && begun <= position)
			run->remote->ops->abandon(run->remote,
						  object_key(run, SECTION_OF_MARKS, name).text,
						  token, &ignored);
	}
	json_decref(drafts);
}

int marks_sweep(const struct remote_run *run, const json_t *newest, struct error *err)
{
	json_t *names = NULL, *size;
	int rc = section_list(run, LIST_OBJECTS, SECTION_OF_MARKS, 0, &names, err);
	int64_t position = checkpoint_place(newest).position;
	const char *name;
	json_object_foreach(names, name, size) {
		int64_t below = object_name_id(name, "." MARK_BEGUN) ? position + 1
				: object_name_id(name, ".generation")
					? position_generation(position)
					: 0;
		if (rc == 0 && object_name_id(name, NULL) < below)
			rc = mark_remove(run, name, err);
	}
	if (rc == 0 && (rc = removals_bundle(run, names, err)) == 0)
		drafts_sweep(run, position);
	json_decref(names);
	return rc;
}

int generation_take(const struct remote_run *run, int64_t number, const char *writer,
		    struct error *err)
{
	json_t *taker = NULL;
	int rc = mark_write(run, mark_key(run, number, "", "generation"), writer, err);
	if (rc != ERROR_CONFLICT || (rc = generation_writer(run, number, &taker, err)) < 0)
		return rc;
	bool is_own = json_is_string(taker) && strcmp(json_string_value(taker), writer) == 0;
	json_decref(taker);
	return is_own ? 0
		      : error_set(err, ERROR_CONFLICT,
				  "another job has begun to write run \"%s\" in %s", run->name,
				  run->remote->address);
}
