/* Decides which copy a name means, among a run's stores and its mirror. It is a pure function, so
 * all ranks that ask the same come to the same answer. */
#pragma once

#include "proto/error.h"

#include <jansson.h>

/* The question is {run, stores, remote, which, resuming, readable, keep_best, spoilt, sites}:
 *
 *   stores, remote  views, as merge_views takes them
 *   which           the name; without it, the answer only lists
 *   resuming        "latest" and "healthy" pass over what is thinned
 *   readable        every part must be in a store or on the mirror
 *   keep_best       the reader's own rule for "best", as `ckpt policy` takes it
 *   spoilt          [UUID] of those whose bytes on the mirror have failed their check
 *   sites           the digest of this job's stores, as in an origin
 *
 * The answer is {checkpoints, newest, fresh, chosen, notice, error}. The checkpoints are merged as
 * merge.h describes. `pending` says that a newer one will be whole once the stores' parts are
 * copied, so that a resume should wait for the mirror and ask again. `fresh` says that the run has
 * nothing but the remains of a first save. Either `chosen` is there, perhaps with a `notice` for
 * the user, or else `error`, as the protocol has it.
 */
int choose(const json_t *question, json_t **answer, struct error *err);
