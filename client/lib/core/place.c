#include "client/lib/core/place.h"

#include "client/lib/core/origin.h"
#include "proto/filesystem.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <linux/limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define INCLUDE_DEPTH_MAX 8
#define XFS_TYPE 0x58465342
#define ZFS_TYPE 0x2fc12fc1

/* Opens the nearest folder of `path` that exists, and gives the whole path without its links. */
static int open_nearest(const char *path, char real[PATH_MAX])
{
	char head[PATH_MAX];
	snprintf(head, sizeof(head), "%s", path);
	while (!realpath(*head ? head : "/", real)) {
		if (!strchr(head, '/'))
			return -1;
		*strrchr(head, '/') = '\0';
	}
	int fd = open(real, O_PATH | O_CLOEXEC);
	size_t length = *head ? strlen(real) : 0;
	snprintf(real + length, PATH_MAX - length, "%s", path + strlen(head));
	return fd;
}

/* Whether `matches` accepts some line of the file. One that cannot be read has no lines. */
static bool has_line(const char *file, bool (*matches)(const char *line, void *context),
		     void *context)
{
	FILE *stream = fopen(file, "re");
	char *line = NULL;
	size_t capacity = 0;
	bool found = false;
	while (stream && !found && getline(&line, &capacity, stream) > 0)
		found = matches(line, context);
	free(line);
	if (stream)
		fclose(stream);
	return found;
}

struct mount {
	int id;
	char folder[PATH_MAX]; /* the folder of its filesystem that is mounted; "" for all of it */
};

static bool take_mount_id(const char *line, void *mount)
{
	bool found = strncmp(line, "mnt_id:", 7) == 0;
	if (found)
		((struct mount *)mount)->id = (int)strtol(line + 7, NULL, 10);
	return found;
}

static bool take_mount_folder(const char *line, void *context)
{
	struct mount *mount = context;
	if (strtol(line, NULL, 10) != mount->id ||
	    sscanf(line, "%*s %*s %*s %4095s", mount->folder) != 1)
		return false;

	/* A subvolume of btrfs is as whole as a partition. */
	const char *subvolume = strstr(line, ",subvol=");
	size_t length = strlen(mount->folder);
	if (length == 1 || (subvolume && strcspn(subvolume + 8, ",\n") == length))
		mount->folder[0] = '\0';
	return true;
}

static bool mount_find(int fd, struct mount *mount)
{
	char file[64];
	snprintf(file, sizeof(file), "/proc/self/fdinfo/%d", fd);
	return has_line(file, take_mount_id, mount) &&
	       has_line("/proc/self/mountinfo", take_mount_folder, mount);
}

/* See tmpfiles.d(5). D and R empty a folder at boot, and an age deletes its files one by one. */
static bool is_cleaning_rule(const char *line, void *path)
{
	char type[8], pattern[PATH_MAX], age[2] = "-";
	if (sscanf(line, "%7s %4095s %*s %*s %*s %1s", type, pattern, age) < 2)
		return false;
	for (size_t end = strlen(pattern); end > 1 && pattern[end - 1] == '/';)
		pattern[--end] = '\0';
	return (strchr("DR", *type) || (strchr("devqQC", *type) && *age != '-')) &&
	       fnmatch(pattern, path, FNM_PATHNAME | FNM_LEADING_DIR) == 0;
}

static bool is_cleaned_by_systemd(char *path)
{
	if (access("/run/systemd/system", F_OK) < 0)
		return false;

	/* A file hides those of the same name in the later folders. */
	glob_t files = { 0 };
	glob("{/etc,/run,/usr/local/lib,/usr/lib}/tmpfiles.d/*.conf", GLOB_BRACE, NULL, &files);
	bool found = false;
	for (size_t i = 0; !found && i < files.gl_pathc; i++) {
		size_t first = 0;
		while (strcmp(basename(files.gl_pathv[first]), basename(files.gl_pathv[i])) != 0)
			first++;
		found = first == i && has_line(files.gl_pathv[i], is_cleaning_rule, path);
	}
	globfree(&files);
	return found;
}

static bool ends_with_the_job(const char *path, const struct mount *mount)
{
	static const char *const variables[] = { "SLURM_TMPDIR", "PBS_JOBFS",
						 "_CONDOR_SCRATCH_DIR" };
	char text[PATH_MAX];
	for (size_t i = 0; i < COUNT(variables); i++) {
		const char *folder = getenv(variables[i]);
		if (folder && realpath(folder, text) &&
		    fnmatch(text, path, FNM_PATHNAME | FNM_LEADING_DIR) == 0)
			return true;
	}

	/* Slurm's job_container/tmpfs mounts folders from under BASE/JOB/.JOB. */
	const char *job = origin_job();
	return job && snprintf(text, sizeof(text), "/%s/.%s", job, job) > 0 &&
	       strstr(mount->folder, text);
}

struct slurm_config {
	const char *folder; /* of slurm.conf, where an Include's relative path starts */
	int depth;
};

/* An included file that cannot be read may name an epilog too. */
static bool may_name_epilog(const char *line, void *context)
{
	const struct slurm_config *config = context;
	char key[16] = "", name[PATH_MAX] = "", file[2 * PATH_MAX];
	sscanf(line, " %15[A-Za-z] %4095s", key, name);
	if (strcasecmp(key, "Include") != 0)
		return strcasecmp(key, "Epilog") == 0;
	snprintf(file, sizeof(file), "%s/%s", *name == '/' ? "" : config->folder, name);
	return config->depth == INCLUDE_DEPTH_MAX || access(file, R_OK) < 0 ||
	       has_line(file, may_name_epilog,
			&(struct slurm_config){ config->folder, config->depth + 1 });
}

/* An epilog is the site's script that runs after each job. Many delete the user's local files. Only
 * Slurm lets a job see whether there is one, and a container may hide that. */
static bool may_have_epilog(void)
{
	if (getenv("PBS_JOBID") || getenv("LSB_JOBID"))
		return true;
	const char *files[] = { getenv("SLURM_CONF"), "/etc/slurm/slurm.conf",
				"/run/slurm/conf/slurm.conf" };
	for (size_t i = 0; i < COUNT(files); i++) {
		char folder[PATH_MAX];
		if (!files[i] || access(files[i], R_OK) < 0)
			continue;
		snprintf(folder, sizeof(folder), "%.*s.", (int)(basename(files[i]) - files[i]),
			 files[i]);
		return has_line(files[i], may_name_epilog, &(struct slurm_config){ folder, 0 });
	}
	return origin_job() != NULL;
}

struct place place_judge(const char *path)
{
	char real[PATH_MAX];
	struct statfs filesystem = { 0 };
	struct mount mount = { 0 };
	int fd = open_nearest(path, real);
	if (fd < 0)
		return (struct place){ PLACE_DOUBTFUL, "cannot be opened", false };
	fstatfs(fd, &filesystem);
	uint32_t type = (uint32_t)filesystem.f_type;
	bool is_shared = filesystem_is_shared(fd, type);
	bool is_whole = mount_find(fd, &mount) && !mount.folder[0];
	close(fd);

	bool is_disk = type == EXT4_SUPER_MAGIC || type == XFS_TYPE || type == BTRFS_SUPER_MAGIC ||
		       type == ZFS_TYPE || type == F2FS_SUPER_MAGIC;
	if (is_shared)
		return (struct place){ PLACE_SHARED, "is on a network filesystem or FUSE", false };
	if (type == TMPFS_MAGIC || type == RAMFS_MAGIC)
		return (struct place){ PLACE_WIPED, "is in memory", false };
	if (ends_with_the_job(real, &mount))
		return (struct place){ PLACE_WIPED, "ends with the job", is_disk };
	if (is_cleaned_by_systemd(real))
		return (struct place){ PLACE_WIPED, "is cleaned by systemd-tmpfiles", is_disk };
	if (!is_disk || !is_whole)
		return (struct place){ PLACE_DOUBTFUL, "may be private to a job or a container",
				       is_disk };
	if (strstr(real, "scratch") || strncmp(real, "/tmp/", 5) == 0)
		return (struct place){ PLACE_DOUBTFUL, "is scratch space", true };
	if (may_have_epilog())
		return (struct place){ PLACE_DOUBTFUL, "may be emptied by the scheduler's epilog",
				       true };
	return (struct place){ PLACE_LASTS, NULL, true };
}
