/* Finds out why a checkpoint is huge or will not load. The result is a JSON array of {kind, key,
 * file, message, cause, advice}, gravest first, which is empty if the checkpoint is sound. */
#pragma once

#include "client/inspect/catalog.h"

/* Runs every check, which may read all the tensors. Damage is a finding and not a failure. `client`
 * finds the checkpoint before a stored one, and may be NULL for a source on disk. */
int doctor_examine(struct catalog *catalog, ckpt_client *client, json_t **findings,
		   struct error *err);

/* Turns the failure to open a source, which is in `err`, into a finding if the checkpoint is
 * damaged or unfinished. Any other failure is returned as it is. */
int doctor_explain_failure(json_t **findings, struct error *err);
