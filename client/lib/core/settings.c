/* Decides which daemon a client uses: an option, then the environment, then the defaults. */
#include "client/lib/core/settings.h"

#include "client/lib/core/default_store.h"
#include "client/tensor/parallel.h"
#include "proto/address.h"
#include "proto/buffer.h"
#include "proto/limits.h"
#include "proto/quantity.h"

#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* An empty variable counts as unset. */
static const char *variable(const char *name)
{
	const char *value = getenv(name);
	return value && *value ? value : NULL;
}

static int join(struct arena *arena, const char *folder, const char *name, const char **path,
		struct error *err)
{
	struct buffer text = { 0 };
	buffer_printf(&text, "%s/%s", folder, name);
	*path = text.failed ? NULL : arena_copy(arena, text.data, text.size);
	buffer_free(&text);
	return *path ? 0 : error_memory(err);
}

static int make_absolute(struct arena *arena, const char **path, struct error *err)
{
	char here[PATH_MAX];
	if (**path == '\0')
		return error_set(err, ERROR_INVALID, "the path of a store or a socket is empty");
	if (**path == '/')
		return join(arena, "", *path + 1, path, err);
	if (!getcwd(here, sizeof(here)))
		return error_errno(err, -errno, "find the current folder, for %s", *path);
	return join(arena, here, *path, path, err);
}

static int choose_default(struct settings *settings, struct error *err)
{
	struct ckpt_client_options *options = &settings->options;
	char store[PATH_MAX];

	/* A system daemon that is closed to this user is an error later, not a second store. */
	if (access(SYSTEM_SOCKET_PATH, F_OK) == 0 || errno == EACCES) {
		options->socket = SYSTEM_SOCKET_PATH;
		if (default_store_find(store))
			settings->hidden_store = arena_string(&settings->arena, store);
		return 0;
	}
	if (default_store_choose(store, &settings->doubt, &settings->refusal) < 0) {
		settings->socket_path = "";
		return 0;
	}
	options->store = arena_string(&settings->arena, store);
	return options->store ? 0 : error_memory(err);
}

static int choose_daemon(struct settings *settings, struct error *err)
{
	struct ckpt_client_options *options = &settings->options;
	if (!options->socket && !options->store) {
		options->socket = variable("CKPT_SOCKET");
		options->store = variable("CKPT_STORE");
	}

	if (!options->socket && !options->store && choose_default(settings, err) < 0)
		return error_code(err);
	if (settings->refusal.code < 0)
		return 0;

	if (options->socket) {
		options->store = NULL;
		int rc = make_absolute(&settings->arena, &options->socket, err);
		settings->socket_path = options->socket;
		return rc;
	}

	int rc = make_absolute(&settings->arena, &options->store, err);
	if (rc < 0)
		return rc;
	return join(&settings->arena, options->store, STORE_SOCKET_NAME, &settings->socket_path,
		    err);
}

static int choose_program(struct settings *settings, struct error *err)
{
	const char **program = &settings->options.daemon_program;
	if (!*program)
		return 0;
	if (strchr(*program, '/'))
		return make_absolute(&settings->arena, program, err);
	*program = arena_string(&settings->arena, *program);
	return *program ? 0 : error_memory(err);
}

/* The store records the address, so a folder has one spelling. What is no folder is checked when it
 * is first used. */
static int choose_mirror(struct settings *settings, struct error *err)
{
	const char **mirror = &settings->options.mirror;
	*mirror = *mirror ? *mirror : variable("CKPT_MIRROR");
	if (!*mirror)
		return 0;
	*mirror += strncmp(*mirror, "file:///", 8) == 0 ? 7 : 0;
	bool is_folder = **mirror && (*mirror)[strcspn(*mirror, ":/")] != ':';
	if (is_folder && make_absolute(&settings->arena, mirror, err) < 0)
		return error_code(err);
	size_t length = strlen(*mirror);
	while (length > 1 && (*mirror)[length - 1] == '/')
		length--;
	*mirror = arena_copy(&settings->arena, *mirror, length);
	return *mirror ? 0 : error_memory(err);
}

static int choose_staging(struct ckpt_client_options *options, struct error *err)
{
	const char *staging = variable("CKPT_STAGING");
	if (!options->staging_bytes && staging &&
	    size_parse(staging, &options->staging_bytes, err) < 0)
		return error_prefix(err, "CKPT_STAGING");
	if (options->staging_bytes && options->staging_bytes < WINDOW_BYTES_MIN)
		options->staging_bytes = WINDOW_BYTES_MIN;

	const char *inline_frames = variable("CKPT_INLINE");
	if (inline_frames && strcmp(inline_frames, "1") == 0)
		options->inline_frames = true;
	else if (inline_frames && strcmp(inline_frames, "0") != 0)
		return error_set(err, ERROR_INVALID, "CKPT_INLINE is \"%s\"; set it to 1 or 0",
				 inline_frames);

	if (!options->copy_threads)
		options->copy_threads = parallel_default_threads();
	return 0;
}

int settings_resolve(const struct ckpt_client_options *given, struct settings *settings,
		     struct error *err)
{
	int rc = api_options(given, &settings->options, sizeof(settings->options), err);
	if (rc == 0)
		rc = choose_daemon(settings, err);
	if (rc == 0)
		rc = choose_program(settings, err);
	if (rc == 0)
		rc = choose_mirror(settings, err);
	if (rc == 0)
		rc = choose_staging(&settings->options, err);
	return rc;
}

void settings_free(struct settings *settings)
{
	arena_free(&settings->arena);
}
