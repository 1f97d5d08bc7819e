/* ckpt mount: shows the store as read-only folders. */
#include "client/mount/mount.h"

#include "client/cli/output.h"
#include "client/cli/request.h"

#include <unistd.h>

#define DEFAULT_TIMEOUT_MS 15000

/* A script may wait for this line. */
static void ready(void *context)
{
	const struct invocation *call = context;
	struct error ignored;
	if (call->json)
		print_json(json_pack("{so}", "folder", json_text(call->operands[0])), &ignored);
	else
		print_line("Mounted on %s. Ctrl-C or `fusermount3 -u` ends it.", call->operands[0]);
	fflush(stdout);
}

static void warn(void *context, const char *message)
{
	(void)context;
	flockfile(stderr);
	print_diagnostic("%s", message);
	funlockfile(stderr);
}

static int mount_run(struct invocation *call, struct error *err)
{
	ckpt_client *client;
	if (request_client(call, &client, err) < 0)
		return error_code(err);
	char self[16];
	snprintf(self, sizeof(self), "%u", geteuid());
	int64_t timeout_ms = client_options(client)->timeout_ms;
	struct mount_options options = {
		.folder = call->operands[0],
		.owner = option_given(call, "owner") ? option_value(call, "owner") : self,
		.timeout_ms = timeout_ms > 0 ? timeout_ms : DEFAULT_TIMEOUT_MS,
		.ready = ready,
		.warn = warn,
		.context = call,
	};
	return mount_serve(client, options, err);
}

const struct command mount_command = {
	.name = "mount",
	.operands = "DIR",
	.operands_min = 1,
	.operands_max = 1,
	.summary = "show your runs as read-only folders",
	.description =
		"DIR/RUN/STEP has what get would write, and only what is read is decoded. latest,\n"
		"healthy, best and each tag are links. An open file keeps its checkpoint from\n"
		"retention. It runs until it is interrupted or DIR is unmounted. A read fails "
		"with\n"
		"EIO if the daemon is silent for --timeout, which is 15 seconds by default.",
	.examples = "ckpt mount runs/\n"
		    "ckpt mount alice/ --owner alice",
	.run = mount_run,
};
