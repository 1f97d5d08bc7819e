/* The client handle, as the rest of the library sees it: its settings, a way to connect that
 * starts the daemon on demand, and short requests. Any thread may call these. Work that must go on
 * across a restart of the daemon uses a channel (channel.h) instead. */
#pragma once

#include "client/lib/core/api.h"
#include "client/lib/core/connection.h"

/* Opens a client like `model`, whose every request is that of `user`. Only root and the daemon's
 * user may name another. The string must outlive the client. */
int client_open_as(const ckpt_client *model, const char *user, ckpt_client **client,
		   struct error *err);

/* Makes a new connection, after starting the daemon if there is none and the client may. */
int client_connect(ckpt_client *client, struct deadline deadline, struct connection **connection,
		   struct error *err);

/* Makes a request that has no body, and does not wait for an absent daemon to come back. Takes
 * `request`, where NULL stands for a failed json_pack. `reply` may be NULL. */
int client_call(ckpt_client *client, json_t *request, struct deadline deadline, json_t **reply,
		struct error *err);

/* From now on a daemon that is not running is -ECONNREFUSED, and is not started. */
void client_forbid_start(ckpt_client *client);

/* The deadline for a call with this `timeout_ms` field: its own, else the client's, else none. */
struct deadline client_deadline(const ckpt_client *client, int64_t timeout_ms);

/* As given to ckpt_client_open, with defaults filled in. */
const struct ckpt_client_options *client_options(const ckpt_client *client);

const char *client_socket_path(const ckpt_client *client);

/* As in struct settings. */
const char *client_hidden_store(const ckpt_client *client);

/* Fails if what the client saves would have its only copy in a default store that may be wiped. */
int client_check_lasting(const ckpt_client *client, struct error *err);

/* The head of a list that lineage.c keeps. */
ckpt_lineage **client_lineages(ckpt_client *client);

/* Likewise of one that client/mirror keeps. */
struct mirror_session **client_sessions(ckpt_client *client);

/* The address of the client's mirror, or NULL. */
const char *client_mirror(const ckpt_client *client);

/* The most that a client's windows may take together. */
uint64_t client_staging_bytes(const ckpt_client *client);

/* Every page of a "list" or "runs" request, as one array; checkpoints in the run's order. Takes
 * `request`. */
int client_collect(ckpt_client *client, json_t *request, struct deadline deadline, json_t **items,
		   struct error *err);
