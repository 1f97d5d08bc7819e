/* Loads libckpt-extra, and passes on the public functions that it implements. Only the shared
 * libckpt has this file: a program that links the client statically calls them directly. */
#include "client/lib/core/extra.h"

#include <dlfcn.h>
#include <linux/limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The two libraries share their private structs, so the name has the release in it. */
#define EXTRA_NAME "libckpt-extra-" PACKAGE_VERSION ".so"

static char extra_path[PATH_MAX + sizeof(EXTRA_NAME)] = EXTRA_NAME;

/* This runs when libckpt is loaded, since the path that it was loaded by may be relative to a
 * working folder that the program leaves later. */
__attribute__((constructor)) static void extra_locate(void)
{
	Dl_info library;
	char folder[PATH_MAX];
	if (!dladdr(extra_path, &library) || !realpath(library.dli_fname, folder))
		return;
	*strrchr(folder, '/') = '\0';
	snprintf(extra_path, sizeof(extra_path), "%s/" EXTRA_NAME, folder);
}

/* Threads may race here, since dlopen gives them all the same library. It is never closed. */
int extra_load(const struct extra **extra, struct error *err)
{
	static const struct extra *_Atomic table;
	if (!table) {
		void *library = dlopen(extra_path, RTLD_NOW | RTLD_LOCAL);
		const struct extra *found = library ? dlsym(library, "ckpt__extra") : NULL;
		if (!found)
			return error_set(err, ERROR_UNSUPPORTED,
					 "files and remotes need " EXTRA_NAME
					 " beside libckpt, and "
					 "the libraries that it uses: %s",
					 dlerror());
		table = found;
	}
	*extra = table;
	return 0;
}

int ckpt_put(ckpt_client *client, const char *run, int64_t step, const char *path,
	     const struct ckpt_save_options *options, int64_t *id)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_put(client, run, step, path, options, id);
}

int ckpt_inspect(ckpt_client *client, const char *command, const char *const *sources, size_t count,
		 char **json)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_inspect(client, command, sources, count, json);
}

int ckpt_annotate(ckpt_client *client, const char *run, const char *which,
		  const struct ckpt_save_options *options)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_annotate(client, run, which, options);
}

int ckpt_look(ckpt_client *client, const char *run, uint32_t places, int64_t timeout_ms,
	      char **json)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_look(client, run, places, timeout_ms, json);
}

int ckpt_choose(ckpt_client *client, const char *run, const char *const *looks, size_t count,
		const struct ckpt_choose_options *options, char **json)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_choose(client, run, looks, count, options, json);
}

int ckpt_follow_open(ckpt_client *client, const char *run, ckpt_follower **follower)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_follow_open(client, run, follower);
}

int ckpt_follow_next(ckpt_follower *follower, int64_t timeout_ms, const struct ckpt_info **info)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_follow_next(follower, timeout_ms, info);
}

void ckpt_follow_close(ckpt_follower *follower)
{
	const struct extra *extra;
	if (follower && extra_load(&extra, api_error()) == 0)
		extra->ckpt_follow_close(follower);
}

int ckpt_push_parts(ckpt_client *client, const char *run, const char *which, const char *remote,
		    const struct ckpt_remote_options *options)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_push_parts(client, run, which, remote, options);
}

int ckpt_push_commit(ckpt_client *client, const char *run, const char *which, const char *remote,
		     const struct ckpt_remote_options *options)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_push_commit(client, run, which, remote, options);
}

int ckpt_push(ckpt_client *client, const char *run, const char *which, const char *remote,
	      const struct ckpt_remote_options *options)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_push(client, run, which, remote, options);
}

int ckpt_pull(ckpt_client *client, const char *run, const char *which, const char *remote,
	      const struct ckpt_remote_options *options, int64_t *id)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_pull(client, run, which, remote, options, id);
}

int ckpt_remote_list(const char *remote, const char *run, const struct ckpt_remote_options *options,
		     ckpt_list **list)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_remote_list(remote, run, options, list);
}

int ckpt_remote_prune(const char *remote, const char *run, const struct ckpt_pair *policy,
		      size_t policy_count, const struct ckpt_remote_options *options)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_remote_prune(remote, run, policy, policy_count, options);
}

int ckpt_remote_tag(const char *remote, const char *run, const char *which, const char *tag,
		    const struct ckpt_remote_options *options)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_remote_tag(remote, run, which, tag, options);
}

int ckpt_remote_untag(const char *remote, const char *run, const char *which, const char *tag,
		      const struct ckpt_remote_options *options)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_remote_untag(remote, run, which, tag, options);
}

int ckpt_remote_remove(const char *remote, const char *run, const char *which, bool force,
		       const struct ckpt_remote_options *options)
{
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->ckpt_remote_remove(remote, run, which, force, options);
}
