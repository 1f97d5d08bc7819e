/* A tag's object is called ID.UUID.DIGEST.tag, by the digest of the tag, and holds {tag}. That of
 * annotations is called ID.UUID.atTIME.tag, by the time of the latest, and holds {metrics, meta,
 * annotated}. */
#include "client/remote/tags.h"

#include "client/remote/sha256.h"
#include "proto/field.h"
#include "proto/limits.h"
#include "proto/rules/annotation.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TAG_MAGIC "CKPT_TAG"

ptrdiff_t tags_find(const json_t *checkpoint, const char *tag)
{
	size_t index;
	json_t *own;
	json_array_foreach(json_object_get(checkpoint, "tags"), index, own)
		if (json_is_string(own) && strcmp(json_string_value(own), tag) == 0)
			return (ptrdiff_t)index;
	return -1;
}

int tags_change(json_t *checkpoint, const char *tag, bool deleting, struct error *err)
{
	json_t *tags = json_object_get(checkpoint, "tags");
	ptrdiff_t index = tags_find(checkpoint, tag);
	if (deleting && index < 0)
		return error_set(err, ERROR_NOT_FOUND, "%s@%lld has no tag \"%s\"",
				 field_text(checkpoint, "run"), field_integer(checkpoint, "step"),
				 tag);
	if (deleting)
		return json_array_remove(tags, (size_t)index);
	if (index >= 0)
		return 0;
	if (json_array_size(tags) >= TAGS_MAX)
		return error_set(err, ERROR_INVALID, "a checkpoint can have up to %d tags",
				 TAGS_MAX);
	return json_array_append_new(tags, json_string(tag)) < 0 ? error_memory(err) : 0;
}

static struct object_key tag_key(const struct remote_run *run, const json_t *checkpoint,
				 const char *tag)
{
	struct object_key name;
	snprintf(name.text, sizeof(name.text), "%010lld.%.36s.%.32s.tag",
		 field_integer(checkpoint, "id"), field_text(checkpoint, "uuid"),
		 sha256_hex(sha256_of(tag, strlen(tag))).text);
	return object_key(run, SECTION_OF_PARTS, name.text);
}

int tag_object_put(const struct remote_run *run, const json_t *checkpoint, const char *tag,
		   struct error *err)
{
	json_t *body = json_pack("{s:s}", "tag", tag);
	int rc = body ? document_write(run->remote, tag_key(run, checkpoint, tag).text, TAG_MAGIC,
				       body, 0, err)
		      : error_memory(err);
	json_decref(body);
	return rc;
}

int tag_object_remove(const struct remote_run *run, const json_t *checkpoint, const char *tag,
		      struct error *err)
{
	return run->remote->ops->remove(run->remote, tag_key(run, checkpoint, tag).text, err);
}

static struct object_key annotation_key(const struct remote_run *run, const json_t *checkpoint)
{
	struct object_key name;
	snprintf(name.text, sizeof(name.text), "%010lld.%.36s.at%lld.tag",
		 field_integer(checkpoint, "id"), field_text(checkpoint, "uuid"),
		 (long long)annotations_latest(checkpoint));
	return object_key(run, SECTION_OF_PARTS, name.text);
}

int annotation_object_put(const struct remote_run *run, const json_t *checkpoint,
			  const json_t *before, struct error *err)
{
	struct object_key key = annotation_key(run, checkpoint), old = annotation_key(run, before);
	json_t *body = json_object();
	int rc = body ? annotations_merge(body, checkpoint, err) : error_memory(err);
	if (rc == 0)
		rc = document_write(run->remote, key.text, TAG_MAGIC, body, 0, err);
	if (rc == 0 && annotations_latest(before) && strcmp(key.text, old.text) != 0)
		rc = run->remote->ops->remove(run->remote, old.text, err);
	json_decref(body);
	return rc;
}

int tag_objects_read(const struct remote_run *run, json_t *objects, json_t *commits,
		     struct error *err)
{
	const char *name;
	json_t *size, *commit, *tag;
	json_object_foreach(objects, name, size) {
		int64_t id = object_name_id(name, ".tag");
		json_t *checkpoint = NULL, *body = NULL;
		size_t index;
		for (index = 0; id && !checkpoint && (commit = json_array_get(commits, index));
		     index++)
			if (field_integer(json_object_get(commit, "checkpoint"), "id") == id)
				checkpoint = json_object_get(commit, "checkpoint");

		/* Nearly always the commit has the tag too, and the object need not be read. */
		struct object_key key = object_key(run, SECTION_OF_PARTS, name);
		bool is_news = *field_text(checkpoint, "uuid") &&
			       strstr(name, field_text(checkpoint, "uuid"));
		json_array_foreach(json_object_get(checkpoint, "tags"), index, tag)
			is_news &= !json_is_string(tag) ||
				   strcmp(tag_key(run, checkpoint, json_string_value(tag)).text,
					  key.text) != 0;
		const char *time = strstr(name, ".at");
		is_news &= !time || !annotations_include(checkpoint, strtoll(time + 3, NULL, 10));
		int rc = is_news ? document_read(run->remote, key.text, TAG_MAGIC, &body, err) : 0;
		if (rc < 0 && rc != -ENOENT && rc != ERROR_DAMAGED)
			return rc;
		if (*field_text(body, "tag"))
			tags_change(checkpoint, field_text(body, "tag"), false, err);
		rc = annotations_merge(checkpoint, body, err);
		json_decref(body);
		if (rc < 0)
			return rc;
	}
	return 0;
}
