/* The calls by which the ranks of a job agree on one checkpoint. Each rank asks its own daemon
 * for a proposal, the ranks exchange the proposals by their own means, and once every part is
 * durable they tell the daemons so. */
#include "client/lib/core/extra.h"
#include "client/lib/core/process.h"
#include "client/lib/save/save.h"
#include "proto/field.h"
#include "proto/name.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

/* Gives a number that is equal for ranks that use the same daemon: a hash of the socket's inode,
 * on this boot of this host. The socket's path would not do, since containers reuse paths. */
static int daemon_number(const ckpt_client *client, uint64_t *number, struct error *err)
{
	struct {
		char host[HOST_NAME_MAX + 1], boot[40];
		uint64_t device, inode, user;
	} name;
	struct stat status;
	if (stat(client_socket_path(client), &status) < 0)
		return error_errno(err, -errno, "look at %s", client_socket_path(client));

	memset(&name, 0, sizeof(name));
	name.device = status.st_dev;
	name.inode = status.st_ino;
	name.user = geteuid();
	gethostname(name.host, HOST_NAME_MAX);
	FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
	if (boot) {
		if (!fgets(name.boot, sizeof(name.boot), boot))
			name.boot[0] = '\0';
		fclose(boot);
	}
	*number = XXH3_64bits(&name, sizeof(name));
	return 0;
}

static uint64_t store_number(const ckpt_client *client)
{
	char host[HOST_NAME_MAX + 1] = "";
	gethostname(host, HOST_NAME_MAX);
	const char *path = client_socket_path(client);
	return XXH3_64bits_withSeed(path, strlen(path), XXH3_64bits(host, strlen(host)));
}

static int call_check(const ckpt_client *client, const char *run, struct error *err)
{
	if (!client)
		return error_set(err, ERROR_INVALID, "the client is NULL");
	return run_name_check(run ? run : "", err);
}

int ckpt_propose(ckpt_client *client, const char *run, int64_t timeout_ms,
		 struct ckpt_proposal *proposal)
{
	struct error *err = api_error();
	if (!proposal || proposal->size < offsetof(struct ckpt_proposal, store))
		return error_set(err, ERROR_INVALID, "ckpt_propose: set the proposal's `size`");
	const struct extra *mirror;
	int rc = call_check(client, run, err);
	if (rc < 0 || (rc = extra_for_mirror(client, &mirror, err)) < 0 ||
	    (mirror && (rc = mirror->mirror_before_save(client, run, NULL, false, err)) < 0))
		return rc;

	json_t *reply;
	rc = client_call(client, json_pack("{s:s, s:s}", "op", "next_id", "run", run),
			 deadline_in(timeout_ms), &reply, err);
	if (rc < 0)
		return rc;
	struct ckpt_proposal own = {
		.size = proposal->size,
		.id = MAX(field_integer(reply, "id"), save_highest_open_id(client, run) + 1),
		.store = store_number(client),
	};
	json_decref(reply);
	rc = daemon_number(client, &own.daemon, err);
	if (rc < 0)
		return rc;

	struct uuid uuid, writer;
	if ((rc = uuid_random(&uuid)) < 0 || (rc = process_token(&writer)) < 0)
		return error_errno(err, rc, "get random bytes");
	memcpy(own.uuid, uuid.text, sizeof(uuid.text));
	memcpy(own.writer, writer.text, sizeof(writer.text));

	memset(proposal, 0, own.size);
	memcpy(proposal, &own, MIN(own.size, sizeof(own)));
	return 0;
}

int ckpt_complete(ckpt_client *client, const char *run, int64_t id, const char *uuid, bool nan,
		  int64_t timeout_ms)
{
	struct error *err = api_error();
	int rc = call_check(client, run, err);
	if (rc < 0)
		return rc;
	if (!uuid)
		return error_set(err, ERROR_INVALID, "ckpt_complete: `uuid` is NULL");
	json_t *request = json_pack("{s:s, s:s, s:I, s:o, s:b}", "op", "complete", "run", run, "id",
				    (json_int_t)id, "uuid", json_text(uuid), "nan", nan);
	return client_call(client, request, deadline_in(timeout_ms), NULL, err);
}

bool ckpt_save_has_nan(const ckpt_save *save)
{
	const json_t *result = save ? save_result(save) : NULL;
	return field_integer(json_object_get(result, "checkpoint"), "nan_count") > 0;
}
