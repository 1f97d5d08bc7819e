/* A commit is the object that makes a checkpoint exist on a remote. It is the JSON
 *
 *   {checkpoint: CHECKPOINT, policy, parts: [{name, bytes, whole_bytes, sources: {NAME: bytes}}]}
 *
 * and names every object that a reader needs. Only a part that shares has the last two fields. */
#pragma once

#include "client/remote/objects.h"

#define COMMIT_MAGIC "CKPTCOMM"

/* -ENOENT if there is none. */
int commit_object_read(const struct remote_run *run, int64_t id, json_t **commit,
		       struct error *err);

/* Whether any of its parts has sources. */
bool commit_shares(const json_t *commit);

/* {NAME: bytes} of its parts and their sources. NULL if memory runs out. */
json_t *commit_objects(const json_t *commit);

/* Holds one of a commit's parts against a listing. -ENOENT if it or a source is not there, or has
 * no size in the listing, and ERROR_DAMAGED if one has the wrong size. */
int committed_part_check(const json_t *part, const json_t *objects, struct error *err);

/* A part whose bytes have failed their check has a small object beside it, with this name. */
struct object_key damage_name(const char *part);
bool damage_is_marked(const json_t *objects, const char *part);
int damage_mark(const struct remote_run *run, const char *part, bool is_damaged, struct error *err);
