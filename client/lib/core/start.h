/* Decides whether a run that a store lacks is really new, or whether there are signs of earlier
 * work that this client does not see. */
#pragma once

#include "client/lib/core/client.h"

/* Has the store remember that this scheduler's job, if there is one, has run against it. A failure
 * can only make a later start more careful, so none is reported. */
void start_note_job(ckpt_client *client);

/* ERROR_CONFLICT, with the ways on, if a start at step 0 would be a guess. It also fails as
 * client_check_lasting does, so that a job hears of that before it has trained. */
int start_check(ckpt_client *client, const char *run, struct error *err);
