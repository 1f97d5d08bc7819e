#include "client/cli/request.h"

#include "client/cli/arguments.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/files/source_files.h"
#include "client/inspect/src.h"
#include "client/mirror/hooks.h"
#include "client/remote/lookup.h"
#include "proto/address.h"
#include "proto/name.h"
#include "proto/quantity.h"

#include <math.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TIMEOUT_S_MAX 1e9

/* 0 for none. A bare number is seconds, as with timeout(1). */
static int timeout_parse(const char *text, int64_t *timeout_ms, struct error *err)
{
	char *end;
	double seconds = strtod(text, &end);
	if (end == text || *end || !(seconds >= 0)) {
		uint64_t whole;
		if (duration_parse(text, &whole, err) < 0)
			return error_prefix(err, "--timeout");
		seconds = (double)whole;
	}
	*timeout_ms = (int64_t)ceil(fmin(seconds, TIMEOUT_S_MAX) * 1000);
	return 0;
}

/* A typo in --store must not pass for an empty store, nor leave one behind. */
static int check_store_is_there(const char *store, struct error *err)
{
	struct buffer path = { 0 };
	buffer_printf(&path, "%s/" STORE_FORMAT_NAME, store);
	bool absent = !path.failed && access(buffer_text(&path), F_OK) < 0 && errno == ENOENT;
	buffer_free(&path);
	return absent ? error_set(err, -ENOENT,
				  "there is no store in %s; check --store or CKPT_STORE, or make "
				  "one with `ckpt put`",
				  store)
		      : 0;
}

static int client_start(struct invocation *call, struct error *err)
{
	struct ckpt_client_options options = {
		.size = sizeof(options),
		.socket = option_value(call, "socket"),
		.store = option_value(call, "store"),
		.mirror = option_value(call, "to"),
	};
	/* An unset shell variable must not send a command to the default store. */
	if ((options.socket && !*options.socket) || (options.store && !*options.store))
		return usage_error(call, err, "--%s is empty", options.store ? "store" : "socket");
	const char *timeout = option_value(call, "timeout");
	int rc = options_exclusive(call, "store", "socket", err);
	if (rc == 0 && timeout)
		rc = timeout_parse(timeout, &options.timeout_ms, err);
	if (rc == 0 && options.store && !call->needs_no_store && !option_given(call, "remote"))
		rc = check_store_is_there(options.store, err);
	if (rc < 0)
		return rc;
	rc = ckpt_client_open(&options, &call->client);
	if (rc < 0)
		return error_set(err, rc, "%s", ckpt_last_error());
	if (option_given(call, "no-start"))
		client_forbid_start(call->client);

	/* A scrub under a mistyped CKPT_STORE would find "all sound" for ever. */
	const char *store = client_options(call->client)->store;
	if (store && strcmp(call->command->name, "verify") == 0 && !option_given(call, "remote"))
		return check_store_is_there(store, err);
	return 0;
}

int request_client(struct invocation *call, ckpt_client **client, struct error *err)
{
	int rc = call->client ? 0 : client_start(call, err);
	if (rc < 0)
		return rc;
	*client = call->client;
	return 0;
}

const char *request_owner(const struct invocation *call)
{
	const char *owner = option_value(call, "owner");
	return owner ? owner : "*";
}

/* Takes `request` on failure. */
static int request_prepare(struct invocation *call, json_t *request, ckpt_client **client,
			   struct error *err)
{
	int rc = request ? request_client(call, client, err) : error_memory(err);
	if (rc == 0 && !json_object_get(request, "owner") &&
	    json_object_set_new(request, "owner", json_text(request_owner(call))) < 0)
		rc = error_memory(err);
	if (rc < 0)
		json_decref(request);
	return rc;
}

int request_call(struct invocation *call, json_t *request, json_t **reply, struct error *err)
{
	ckpt_client *client;
	int rc = request_prepare(call, request, &client, err);
	return rc < 0 ? rc : client_call(client, request, client_deadline(client, 0), reply, err);
}

int request_collect(struct invocation *call, json_t *request, json_t **items, struct error *err)
{
	ckpt_client *client;
	int rc = request_prepare(call, request, &client, err);
	return rc < 0 ? rc
		      : client_collect(client, request, client_deadline(client, 0), items, err);
}

static bool user_is(const char *user, const char *name, long long uid)
{
	char *end;
	long long number = strtoll(user, &end, 10);
	return strcmp(user, name) == 0 || (end != user && !*end && number == uid);
}

int request_runs(struct invocation *call, json_t **runs, struct error *err)
{
	return request_collect(call, json_pack("{ss}", "op", "runs"), runs, err);
}

int request_check_own(const struct invocation *call, struct error *err)
{
	const char *owner = option_value(call, "owner");
	if (!owner)
		return 0;
	const struct passwd *self = getpwuid(geteuid());
	if (*owner && user_is(owner, self ? self->pw_name : "", geteuid()))
		return 0;
	return error_set(
		err, ERROR_DENIED,
		"a checkpoint belongs to whoever saves it; run this as %s, without --owner", owner);
}

int request_remote(struct invocation *call, struct remote **remote, struct error *err)
{
	ckpt_client *client;
	if (options_exclusive(call, "remote", "owner", err) < 0 ||
	    request_client(call, &client, err) < 0)
		return error_code(err);
	int rc = remote_open(option_value(call, "remote"), client_deadline(client, 0), remote, err);

	/* If a run is named, the error about that run says so instead. */
	if (rc == 0 && call->operand_count == 0 && remote_is_missing(*remote))
		print_diagnostic("warning: the folder %s does not exist", (*remote)->address);
	return rc;
}

static int listing_fetch_remote(struct invocation *call, const char *name, json_t **items,
				struct error *err)
{
	struct remote *remote;
	struct remote_run run;
	int rc = request_remote(call, &remote, err);
	if (rc < 0)
		return rc;
	if (!name)
		rc = lookup_runs(remote, items, err);
	else if ((rc = remote_run_init(&run, remote, name, err)) == 0)
		rc = lookup_checkpoints(&run, items, err);
	remote_close(remote);
	return rc;
}

int request_listing(struct invocation *call, const char *run, bool sizes, json_t **items,
		    struct error *err)
{
	if (option_given(call, "remote"))
		return listing_fetch_remote(call, run, items, err);
	if (!run)
		return request_runs(call, items, err);
	return request_collect(
		call, json_pack("{sssssb}", "op", "list", "run", run, "sizes", sizes), items, err);
}

int request_checkpoints(struct invocation *call, const json_t *run, json_t **items,
			struct error *err)
{
	const char *name = field_text(run, "run");
	if (option_given(call, "remote"))
		return listing_fetch_remote(call, name, items, err);
	return request_collect(call,
			       json_pack("{ssssso}", "op", "list", "run", name, "owner",
					 json_sprintf("%lld", field_integer(run, "uid"))),
			       items, err);
}

static struct source_ref request_place(const struct invocation *call)
{
	return (struct source_ref){
		.remote = option_value(call, "remote"),
		.remote_only = option_given(call, "remote"),
		.owner = request_owner(call),
	};
}

int ref_parse(struct invocation *call, const char *text, struct source_ref *ref, struct error *err)
{
	*ref = request_place(call);
	return src_parse_ref(text, &call->arena, ref, err);
}

int ref_open(struct invocation *call, const char *text, struct source **source, struct error *err)
{
	struct source_ref ref;
	ckpt_client *client;
	if (ref_parse(call, text, &ref, err) < 0 || request_client(call, &client, err) < 0)
		return error_code(err);
	return source_open_stored(client, &ref, client_deadline(client, 0), source, err);
}

int src_open(struct invocation *call, const char *text, struct source **source, struct error *err)
{
	struct stat status;
	ckpt_client *client;
	if (!src_is_path(text) && request_client(call, &client, err) == 0)
		return src_resolve(client, text, request_place(call), source, err);
	/* A file can be read where there is no store. */
	return src_is_path(text) || lstat(text, &status) == 0 ? source_open_path(text, source, err)
							      : error_code(err);
}

void request_update_mirror(struct invocation *call, const json_t *checkpoint)
{
	struct error err;
	if (field_present(checkpoint, "mirrored") && !option_given(call, "local") &&
	    field_integer(checkpoint, "uid") == geteuid() &&
	    mirror_update(call->client, field_text(checkpoint, "run"), true, &err) < 0)
		print_diagnostic("warning: %s. The next `ckpt mirror` or job sends the change",
				 err.message);
}
