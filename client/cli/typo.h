/* Guesses what was meant when a command names a run or a tag that is not there. */
#pragma once

#include "client/cli/command.h"

/* Puts the guess, if there is one, into the message of an ERROR_NOT_FOUND. Starts no daemon. */
void typo_explain(struct invocation *call, struct error *err);

/* After listing the runs of --remote: says where there are runs that such a listing leaves out. */
void typo_note_remote(struct invocation *call);
