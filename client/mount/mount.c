/* Sets up the FUSE session, and runs the thread that lets go of what is no longer in use. */
#include "client/mount/mount.h"

#include "client/mount/blocks.h"
#include "client/mount/links.h"
#include "client/mount/patience.h"
#include "client/mount/readers.h"
#include "client/mount/requests.h"
#include "proto/thread.h"

#include <dirent.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TEND_MS 100
#define INSTEAD "`ckpt get` writes the same files into a folder"

/* A mount must not hide anything: it would hang if that were the store. */
static int folder_prepare(const char *path, struct error *err)
{
	DIR *folder = mkdir(path, 0777) == 0 || errno == EEXIST ? opendir(path) : NULL;
	if (!folder && errno == ENOTCONN)
		return error_set(err, -ENOTCONN,
				 "%s has the remains of a mount that was killed; `fusermount3 -u` "
				 "removes them",
				 path);
	if (!folder)
		return error_errno(err, -errno, "mount on %s", path);
	size_t entries = 0;
	while (entries <= 2 && readdir(folder))
		entries++;
	closedir(folder);
	return entries > 2 ? error_set(err, -ENOTEMPTY,
				       "%s is not empty; mount on a folder that is", path)
			   : 0;
}

static void expire(struct mount *mount, int64_t now_ms)
{
	visits_expire(mount, now_ms);
	readers_expire(mount, now_ms);
	blocks_expire(mount, now_ms);
}

static void *tend(void *context)
{
	struct mount *mount = context;
	while (!fuse_session_exited(mount->session)) {
		poll(NULL, 0, TEND_MS);
		expire(mount, clock_monotonic_ms());
		patience_begin(mount, NULL);
		inodes_renew_pins(mount);
	}
	return NULL;
}

static int session_run(struct mount *mount, const char *folder, struct error *err)
{
	if (fuse_session_mount(mount->session, folder) < 0)
		return error_set(err, -EIO,
				 "cannot mount on %s; that takes root, or the fuse3 package and "
				 "the right to open /dev/fuse. " INSTEAD,
				 mount->options.folder);
	pthread_t tender;
	int rc = thread_start(&tender, tend, mount);
	if (rc == 0) {
		mount->options.ready(mount->options.context);
		rc = fuse_session_loop_mt(mount->session, 0);
		fuse_session_exit(mount->session);
		pthread_join(tender, NULL);
	}
	fuse_session_unmount(mount->session);

	/* A positive result is the signal that ended the loop. */
	return rc < 0 ? error_errno(err, rc, "serve %s", mount->options.folder) : 0;
}

int mount_serve(ckpt_client *client, struct mount_options options, struct error *err)
{
	if (access("/dev/fuse", F_OK) < 0)
		return error_set(err, ERROR_UNSUPPORTED,
				 "there is no /dev/fuse, so nothing can be mounted; a container "
				 "needs --device /dev/fuse. " INSTEAD);
	struct mount mount = { options, client, .started_s = clock_wall_s(),
			       .lock = PTHREAD_MUTEX_INITIALIZER,
			       .changed = PTHREAD_COND_INITIALIZER };
	struct fuse_args arguments =
		FUSE_ARGS_INIT(2, ((char *[]){ "ckpt", "-oro,fsname=ckpt,subtype=ckpt", NULL }));
	json_t *runs = NULL;
	char *folder = NULL;

	/* A wrong store or owner is reported now, and not as EIO later. */
	patience_begin(&mount, NULL);
	int rc = folder_list(&mount, NULL, &runs, err);
	if (rc < 0 || (rc = folder_prepare(options.folder, err)) < 0 ||
	    (rc = readers_init(&mount, err)) < 0 || (rc = blocks_init(&mount, err)) < 0)
		goto out;
	if (!(folder = realpath(options.folder, NULL)) ||
	    ckpt_client_open(client_options(client), &mount.passive_client) < 0 ||
	    !(mount.session = fuse_session_new(&arguments, &mount_requests, sizeof(mount_requests),
					       &mount)) ||
	    fuse_set_signal_handlers(mount.session) < 0) {
		rc = error_set(err, -EIO, "cannot begin a FUSE session on %s", options.folder);
		goto out;
	}
	client_forbid_start(mount.passive_client);
	rc = session_run(&mount, folder, err);
	fuse_remove_signal_handlers(mount.session);
out:
	expire(&mount, INT64_MAX);
	deadline_set_interrupt(NULL);
	if (mount.session)
		fuse_session_destroy(mount.session);
	fuse_opt_free_args(&arguments);
	handles_free(&mount);
	inodes_free(&mount);
	ckpt_client_close(mount.passive_client);
	json_decref(mount.runs);
	json_decref(runs);
	free(mount.readers);
	free(mount.blocks);
	free(folder);
	return rc;
}
