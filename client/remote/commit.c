#include "client/remote/commit.h"

#include "proto/field.h"
#include "proto/limits.h"

#include <stdio.h>
#include <string.h>

#define DAMAGE_MAGIC "CKPTDAMG"

static bool commit_is_sound(const json_t *commit, int64_t id)
{
	const json_t *checkpoint = json_object_get(commit, "checkpoint");
	const json_t *parts = json_object_get(commit, "parts");
	size_t ranks = json_array_size(parts);
	if (field_integer(checkpoint, "id") != id || !*field_text(checkpoint, "run") || ranks < 1 ||
	    ranks > RANKS_MAX || field_integer(checkpoint, "ranks") != (long long)ranks)
		return false;
	for (size_t rank = 0; rank < ranks; rank++) {
		struct part_name name;
		if (!part_name_parse(field_text(json_array_get(parts, rank), "name"), &name) ||
		    name.id != id || name.rank != rank ||
		    strcmp(name.uuid, field_text(checkpoint, "uuid")) != 0)
			return false;
		const char *source;
		json_t *size;
		json_object_foreach(json_object_get(json_array_get(parts, rank), "sources"), source,
				    size)
			if (!part_name_parse(source, &name) || name.id >= id)
				return false;
	}
	return true;
}

int commit_object_read(const struct remote_run *run, int64_t id, json_t **commit, struct error *err)
{
	struct object_key key = commit_object_key(run, id);
	json_t *read;
	int rc = document_read(run->remote, key.text, COMMIT_MAGIC, &read, err);
	if (rc < 0)
		return rc;
	const char *name = field_text(json_object_get(read, "checkpoint"), "run");
	if (!commit_is_sound(read, id))
		rc = error_set(err, ERROR_DAMAGED, "%s in %s does not describe that checkpoint",
			       key.text, run->remote->address);
	else if (run->name && strcmp(name, run->name) != 0)
		rc = error_set(err, ERROR_INVALID,
			       "%s in %s belongs to run \"%s\": the folder was renamed, or the "
			       "filesystem ignores case",
			       key.text, run->remote->address, name);
	if (rc < 0)
		json_decref(read);
	else
		*commit = read;
	return rc;
}

bool commit_shares(const json_t *commit)
{
	size_t rank;
	json_t *part;
	json_array_foreach(json_object_get(commit, "parts"), rank, part)
		if (field_present(part, "sources"))
			return true;
	return false;
}

static void part_add_objects(const json_t *part, json_t *objects)
{
	json_object_set_new(objects, field_text(part, "name"),
			    json_integer(field_integer(part, "bytes")));
	json_object_update(objects, json_object_get(part, "sources"));
}

json_t *commit_objects(const json_t *commit)
{
	json_t *objects = json_object(), *part;
	size_t rank;
	json_array_foreach(json_object_get(commit, "parts"), rank, part)
		part_add_objects(part, objects);
	return objects;
}

int committed_part_check(const json_t *part, const json_t *objects, struct error *err)
{
	json_t *needed = json_object(), *size;
	part_add_objects(part, needed);
	int rc = needed ? 0 : error_memory(err);
	const char *name;
	json_object_foreach(needed, name, size) {
		const json_t *listed = json_object_get(objects, name);
		if (!json_is_integer(listed))
			rc = error_set(err, -ENOENT, "the object %s is gone", name);
		else if (rc == 0 && !json_equal(listed, size))
			rc = error_set(err, ERROR_DAMAGED, "the object %s has the wrong size",
				       name);
	}
	json_decref(needed);
	return rc;
}

struct object_key damage_name(const char *part)
{
	struct object_key name;
	snprintf(name.text, sizeof(name.text), "%s.damaged", part);
	return name;
}

bool damage_is_marked(const json_t *objects, const char *part)
{
	return json_object_get(objects, damage_name(part).text);
}

int damage_mark(const struct remote_run *run, const char *part, bool is_damaged, struct error *err)
{
	struct object_key key = object_key(run, SECTION_OF_PARTS, damage_name(part).text);
	if (!is_damaged)
		return run->remote->ops->remove(run->remote, key.text, err);
	json_t *body = json_object();
	int rc = document_write(run->remote, key.text, DAMAGE_MAGIC, body, 0, err);
	json_decref(body);
	return rc;
}
