#include "client/cli/drain/drain.h"

#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/progress_bar.h"
#include "client/cli/request.h"
#include "client/cli/text.h"
#include "proto/frame.h"
#include "proto/quantity.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#define LISTING_MAGIC "CKPTLIST"

int drain_begin(struct drain *drain, struct invocation *call, struct error *err)
{
	*drain = (struct drain){ call, call->operands[0], .runs = json_array(),
				 .failures = json_array() };
	if (call->operand_count > 1)
		return usage_error(call, err, "--all takes a REMOTE, and no checkpoint's name");
	int rc = remote_check_address(drain->address, err);
	if (rc == 0)
		rc = request_call(call, json_pack("{ss}", "op", "status"), &drain->status, err);
	if (rc == 0 && !field_present(drain->status, "user"))
		return error_set(err, ERROR_UNSUPPORTED,
				 "this ckptd %s is too old for --all; upgrade or restart it",
				 field_text(drain->status, "daemon"));
	return rc == 0 && !(drain->runs && drain->failures) ? error_memory(err) : rc;
}

int drain_end(struct drain *drain, int rc, struct error *err)
{
	size_t runs = json_array_size(drain->runs), failures = json_array_size(drain->failures);
	long long count = 0;
	for (size_t i = 0; i < runs; i++)
		count += field_integer(json_array_get(drain->runs, i), "checkpoints");
	if (rc == 0 && drain->call->json)
		rc = print_json(json_pack("{sOsIsIsO}", "runs", drain->runs, "checkpoints", count,
					  "transferred_bytes", drain->transferred_bytes, "failures",
					  drain->failures),
				err);
	else if (rc == 0)
		print_line("%s has %lld checkpoint%s of %zu run%s; %s was transferred.",
			   strcmp(drain->call->command->name, "push") == 0 ? drain->address
									   : "The store",
			   count, plural(count), runs, plural(runs),
			   size_text(drain->transferred_bytes).text);
	if (rc == 0 && failures)
		rc = error_set(
			err, -EIO,
			"not all was copied, for the %s above; run it again once that is mended",
			failures > 1 ? "reasons" : "reason");
	json_decref(drain->status);
	json_decref(drain->runs);
	json_decref(drain->failures);
	return rc;
}

int drain_go_on(struct drain *drain, const char *owner, const char *run, int rc, struct error *err)
{
	if (rc == 0)
		return 0;
	if (run)
		error_format_prefix(err, "run \"%s\" of %s", run, owner);
	else
		error_format_prefix(err, "the runs of %s", owner);
	if (remote_is_down(rc) || rc == ERROR_DISCONNECTED || rc == -ECONNREFUSED || rc == -ENOMEM)
		return rc;
	print_diagnostic("%s", err->message);
	return json_array_append_new(drain->failures, json_text(err->message)) < 0
		       ? error_memory(err)
		       : 0;
}

void drain_count_run(struct drain *drain, const char *owner, const char *run, size_t checkpoints)
{
	if (checkpoints > 0)
		json_array_append_new(drain->runs,
				      json_pack("{sssosI}", "run", run, "owner", json_text(owner),
						"checkpoints", (json_int_t)checkpoints));
}

int drain_transfer(struct drain *drain, ckpt_client *client, struct transfer_order *order,
		   json_t **result, struct error *err)
{
	struct progress_bar bar;
	json_t *done = NULL;
	order->progress = progress_bar_start(&bar, drain->call->command->name);
	int rc = (order->parts ? push_checkpoint : pull_checkpoint)(client, order, &done, err);
	progress_bar_clear(&bar);
	order->progress = (struct progress){ 0 };
	drain->transferred_bytes += field_integer(done, "transferred_bytes");
	if (result && rc == 0)
		*result = json_incref(done);
	json_decref(done);
	return rc;
}

/* A name from a directory service may hold more than a key can, so other bytes are written ~XX. */
const char *drain_owner_address(struct drain *drain, const char *owner)
{
	struct buffer text = { 0 };
	buffer_printf(&text, "%s%s~", drain->address,
		      strchr(drain->address, '\0')[-1] == '/' ? "" : "/");
	for (const unsigned char *at = (const unsigned char *)owner; *at; at++)
		buffer_printf(&text,
			      isascii(*at) && (isalnum(*at) || strchr("-_.", *at)) ? "%c" : "~%02x",
			      *at);
	const char *address =
		text.failed ? NULL : arena_string(&drain->call->arena, buffer_text(&text));
	buffer_free(&text);
	return address;
}

const char *drain_folder_owner(struct drain *drain, const char *folder)
{
	char *owner = arena_string(&drain->call->arena, folder + 1), *to = owner;
	for (const char *at = folder + 1; to && *at; to++) {
		bool is_coded = at[0] == '~' && isxdigit((unsigned char)at[1]) &&
				isxdigit((unsigned char)at[2]);
		*to = (char)(is_coded ? strtol((char[]){ at[1], at[2], 0 }, NULL, 16) : *at);
		at += is_coded ? 3 : 1;
	}
	if (to)
		*to = '\0';
	return owner;
}

static struct object_key listing_key(const struct remote_run *run)
{
	struct object_key key;
	snprintf(key.text, sizeof(key.text), "%s/listing", run->folder);
	return key;
}

int listing_write(const struct remote_run *run, const json_t *listing, struct error *err)
{
	return document_write(run->remote, listing_key(run).text, LISTING_MAGIC, listing, 0, err);
}

int listing_read(const struct remote_run *run, json_t **listing, struct error *err)
{
	*listing = NULL;
	int rc = document_read(run->remote, listing_key(run).text, LISTING_MAGIC, listing, err);
	return rc == -ENOENT ? 0 : rc;
}

int drain_check_same_run(const json_t *stored, const json_t *copies, struct error *err)
{
	json_t *by_uuid = checkpoints_by_uuid(stored), *each;
	bool is_same = json_array_size(stored) == 0 || json_array_size(copies) == 0;
	size_t index;
	json_array_foreach(copies, index, each)
		is_same |= json_object_get(by_uuid, field_text(each, "uuid")) != NULL;
	json_decref(by_uuid);
	if (is_same)
		return 0;
	return error_set(err, ERROR_CONFLICT,
			 "the store's run and the remote's share no checkpoint, so they may be "
			 "different runs; remove one, or use another store or prefix");
}

json_t *checkpoints_by_uuid(const json_t *checkpoints)
{
	json_t *found = json_object(), *each;
	size_t index;
	json_array_foreach(checkpoints, index, each)
		json_object_set(found, field_text(each, "uuid"), each);
	return found;
}
