/* A mark's name says it all: POSITION.UUID.KIND, or NUMBER.generation. Only the latter is read. */
#include "client/remote/marks.h"

#include "proto/field.h"
#include "proto/limits.h"
#include "proto/lineage.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define MARK_MAGIC "CKPTMARK"

/* A node that comes back after more removals than these may still resume one of them. */
#define REMOVALS_KEPT 1000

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
		int64_t number = object_name_id(name, NULL);
		char uuid[UUID_TEXT_BYTES], kind[16];
		generation =
			MAX(generation, MIN(object_name_id(name, ".generation"), GENERATION_MAX));
		if (number && sscanf(name, "%*[0-9].%36[0-9a-fA-F-].%15[a-z]", uuid, kind) == 2 &&
		    json_object_get(made, kind) &&
		    json_object_set_new(json_object_get(made, kind), uuid, json_integer(number)) <
			    0)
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
	int rc = body ? document_write(run->remote, key.text, MARK_MAGIC, body, writer, err)
		      : error_memory(err);
	json_decref(body);
	return rc;
}

int mark_put(const struct remote_run *run, const char *kind, const json_t *checkpoint,
	     struct error *err)
{
	const char *uuid = field_text(checkpoint, "uuid");
	return mark_write(run, mark_key(run, checkpoint_place(checkpoint).position, uuid, kind),
			  NULL, err);
}

int marks_clear(const struct remote_run *run, const json_t *checkpoint, struct error *err)
{
	json_t *names = NULL, *size;
	int rc = section_list(run, LIST_OBJECTS, SECTION_OF_MARKS,
			      checkpoint_place(checkpoint).position, &names, err);
	const char *name;
	json_object_foreach(names, name, size)
		if (rc == 0 && strstr(name, field_text(checkpoint, "uuid")))
			rc = run->remote->ops->remove(
				run->remote, object_key(run, SECTION_OF_MARKS, name).text, err);
	json_decref(names);
	return rc;
}

static int compare_numbers(const void *left, const void *right)
{
	const int64_t *a = left, *b = right;
	return (*a > *b) - (*a < *b);
}

/* The position below which the marks of removals go. */
static int64_t removals_floor(json_t *names)
{
	struct buffer positions = { 0 };
	const char *name;
	json_t *size;
	json_object_foreach(names, name, size)
		if (object_name_id(name, "." MARK_REMOVED))
			buffer_u64(&positions, (uint64_t)object_name_id(name, NULL));
	size_t count = BUFFER_COUNT(&positions, int64_t);
	int64_t floor = 0;
	if (count > REMOVALS_KEPT) {
		qsort(positions.data, count, sizeof(int64_t), compare_numbers);
		floor = BUFFER_ITEMS(&positions, int64_t)[count - REMOVALS_KEPT];
	}
	buffer_free(&positions);
	return floor;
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
	int64_t position = checkpoint_place(newest).position, floor = removals_floor(names);
	const char *name;
	json_object_foreach(names, name, size) {
		int64_t below = object_name_id(name, "." MARK_BEGUN)	 ? position + 1
				: object_name_id(name, "." MARK_REMOVED) ? floor
				: object_name_id(name, ".generation")
					? position_generation(position)
					: 0;
		if (rc == 0 && object_name_id(name, NULL) < below)
			rc = run->remote->ops->remove(
				run->remote, object_key(run, SECTION_OF_MARKS, name).text, err);
	}
	if (rc == 0)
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
