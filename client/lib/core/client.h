/* A client finds its daemon, starts it on demand, and makes requests of it. */
#pragma once

#include "client/lib/core/api.h"
#include "client/lib/core/connection.h"

/* A new connection, past its handshake. */
int client_connect(ckpt_client *client, struct deadline deadline, struct connection **connection,
		   struct error *err);

/* How long someone else may take to restart a daemon that this client may not start. */
#define RESTART_PATIENCE_MS 30000
#define RESTART_RETRY_MS 20

/* As client_connect, after a daemon was lost: waits that long for it to come back. */
int client_reconnect(ckpt_client *client, struct deadline deadline, struct connection **connection,
		     struct error *err);

/* One request without a body, on the client's shared connection. Takes `request`; NULL is taken
 * for a failed json_pack. `reply` may be NULL. */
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

/* The head of a list that lineage.c keeps. */
ckpt_lineage **client_lineages(ckpt_client *client);

/* The most that a client's windows may take together. */
uint64_t client_staging_bytes(const ckpt_client *client);

/* Every page of a "list" or "runs" request, as one array; checkpoints in the run's order. Takes
 * `request`. */
int client_collect(ckpt_client *client, json_t *request, struct deadline deadline, json_t **items,
		   struct error *err);
