/* A checkpoint's tags are in its commit object, and a tag that is added later also gets an object
 * of its own beside the parts. Not every remote can replace an object on a condition, so of two who
 * rewrite one commit at once, the later may drop the other's tag. That tag's own object remains.
 * Annotations are kept safe in the same way. */
#pragma once

#include "client/remote/objects.h"

/* The tag's index among the checkpoint's, or -1. */
ptrdiff_t tags_find(const json_t *checkpoint, const char *tag);

/* Changes only the description. Adding a tag that it has does nothing. */
int tags_change(json_t *checkpoint, const char *tag, bool deleting, struct error *err);

int tag_object_put(const struct remote_run *run, const json_t *checkpoint, const char *tag,
		   struct error *err);
int tag_object_remove(const struct remote_run *run, const json_t *checkpoint, const char *tag,
		      struct error *err);

/* Writes the object that has all the checkpoint's annotations, and deletes that of `before`, an
 * earlier description whose annotations are among them. */
int annotation_object_put(const struct remote_run *run, const json_t *checkpoint,
			  const json_t *before, struct error *err);

/* Adds to the checkpoints of `commits` the tags and annotations whose objects are in `objects`, a
 * listing of parts.
 */
int tag_objects_read(const struct remote_run *run, json_t *objects, json_t *commits,
		     struct error *err);
