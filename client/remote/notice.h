/* A notice names the parts of one id that a sweeper means to delete. It is in the section of parts
 * from before the first of them goes until after the last. attempt.h says why that needs no lock.
 */
#pragma once

#include "client/remote/objects.h"

#define NOTICE_MAGIC "CKPTSWEP"

/* `parts` is {NAME: size}. Sets `key` unless there are no random bytes for it. */
int notice_write(const struct remote_run *run, int64_t id, json_t *parts, struct object_key *key,
		 struct error *err);

/* Adds to `doomed`, which may be NULL, the parts that the notices in a listing name. One that is
 * gone or garbled names none; one of a newer format is ERROR_UNSUPPORTED. */
int notices_read(const struct remote_run *run, json_t *objects, json_t *doomed, struct error *err);

/* Removes those in a listing whose parts are all gone. */
int notices_sweep(const struct remote_run *run, json_t *objects, struct error *err);
