/* From a command line to the daemon: --store, --socket, --owner and --timeout, and the REF and SRC
 * operands. */
#pragma once

#include "client/cli/command.h"
#include "client/lib/read/source.h"
#include "client/remote/remote.h"

/* The command's client, which main closes. Reaches no daemon yet. */
int request_client(struct invocation *call, ckpt_client **client, struct error *err);

/* The value of --owner, or else "*": the caller's own run of a name or, for an operator who has
 * none, the only run of that name. */
const char *request_owner(const struct invocation *call);

/* client_call and client_collect, with the owner added to the request. */
int request_call(struct invocation *call, json_t *request, json_t **reply, struct error *err);
int request_collect(struct invocation *call, json_t *request, json_t **items, struct error *err);

/* The runs that the caller sees, or those of --owner. */
int request_runs(struct invocation *call, json_t **runs, struct error *err);

/* A run's checkpoints, or with no `run` the runs: those of the store, or of --remote. */
int request_listing(struct invocation *call, const char *run, bool sizes, json_t **items,
		    struct error *err);

/* The checkpoints of one of the runs in such a listing, whoever owns it. */
int request_checkpoints(struct invocation *call, const json_t *run, json_t **items,
			struct error *err);

/* RUN[@WHICH]; `which` is NULL if there is no '@'. The strings last as long as `call`. */
int ref_parse(struct invocation *call, const char *text, struct source_ref *ref, struct error *err);
int ref_open(struct invocation *call, const char *text, struct source **source, struct error *err);

/* A path if it starts with "/", "./" or "../"; else whichever of a path and a REF exists, and an
 * error if both do. The caller runs source_parse if it needs the trees, and source_close. */
int src_open(struct invocation *call, const char *text, struct source **source, struct error *err);

/* Fails if --owner names someone else: for commands that save, since a save is its sender's. */
int request_check_own(const struct invocation *call, struct error *err);

/* The remote that --remote names, under --timeout. Reaches no daemon. */
int request_remote(struct invocation *call, struct remote **remote, struct error *err);

/* Has a tag or a removal of that checkpoint of the store reach its run's mirror, if it has one and
 * is the caller's. The store has recorded the change, so a failure is only a warning. */
void request_update_mirror(struct invocation *call, const json_t *checkpoint);
