/* Marks are the small objects by which the nodes that mirror a run tell each other what its commits
 * cannot: who writes it, what was removed, and which checkpoint they are all to copy next. */
#pragma once

#include "client/remote/objects.h"

#define SECTION_OF_MARKS "marks"

#define MARK_REMOVED "removed" /* from every store too; also for a tag */
#define MARK_DROPPED "dropped" /* from the remote alone */
#define MARK_BEGUN "begun"     /* some node is uploading its parts */

/* What a mark is about: a checkpoint, or with a `tag` other than "" that tag of the checkpoint. */
struct mark_subject {
	char text[UUID_TEXT_BYTES + 17];
};

struct mark_subject mark_subject(const char *uuid, const char *tag);

/* Gives {generation, writer, removed, dropped, begun}: the highest generation that has been taken,
 * or 0; its writer; and for each kind of mark {SUBJECT: position}. */
int marks_list(const struct remote_run *run, json_t **marks, struct error *err);

static inline bool marks_say_removed(const json_t *marks, const char *uuid, const char *tag)
{
	return json_object_get(json_object_get(marks, MARK_REMOVED), mark_subject(uuid, tag).text);
}

/* `checkpoint` needs its id, uuid and lineage. If it has a `tag`, the mark is about that. */
int mark_put(const struct remote_run *run, const char *kind, const json_t *checkpoint,
	     struct error *err);

/* Takes back the marks that mark_put would write, and for a checkpoint also those of its tags. */
int marks_clear(const struct remote_run *run, const json_t *checkpoint, struct error *err);

/* Deletes the marks that the commit of `newest` has made needless. */
int marks_sweep(const struct remote_run *run, const json_t *newest, struct error *err);

/* Takes a generation for `writer`, unless that has it already. ERROR_CONFLICT if another has. */
int generation_take(const struct remote_run *run, int64_t number, const char *writer,
		    struct error *err);
