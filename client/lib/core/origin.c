/* What cannot be learnt, such as a working folder that has been deleted, is left out. */
#include "client/lib/core/origin.h"

#include "proto/frame.h"
#include "proto/limits.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

/* The start of a script is enough to tell it from others. */
#define DIGESTED_BYTES MIB

const char *origin_job(void)
{
	const char *job = getenv("SLURM_JOB_ID");
	return job && *job ? job : NULL;
}

bool origin_is_requeued(void)
{
	const char *count = getenv("SLURM_RESTART_COUNT");
	return count && *count && strcmp(count, "0") != 0;
}

static json_t *real_path(const char *path)
{
	char *real = path ? realpath(path, NULL) : NULL;
	json_t *text = real ? json_text(real) : NULL;
	free(real);
	return text;
}

static json_t *file_digest(const char *path)
{
	struct stat status;
	FILE *file = path && stat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "re")
										 : NULL;
	void *bytes = file ? malloc(DIGESTED_BYTES) : NULL;
	size_t size = bytes ? fread(bytes, 1, DIGESTED_BYTES, file) : 0;
	json_t *digest =
		size ? json_sprintf("%016" PRIx64, (uint64_t)XXH3_64bits(bytes, size)) : NULL;
	free(bytes);
	if (file)
		fclose(file);
	return digest;
}

/* Outlasts a `mv`. An inode's number is given again after a deletion, but not with its birth time.
 */
static json_t *folder_identity(const char *path)
{
	struct statx status;
	if (statx(AT_FDCWD, path, 0, STATX_INO | STATX_BTIME, &status) < 0 ||
	    !(status.stx_mask & STATX_BTIME))
		return NULL;
	return json_sprintf("%llx-%llx.%x", status.stx_ino, status.stx_btime.tv_sec,
			    status.stx_btime.tv_nsec);
}

json_t *origin_describe(const struct ckpt_lineage_options *options)
{
	const struct ckpt_lineage_options own = { .program = "/proc/self/exe" };
	options = options ? options : &own;
	const char *job = origin_job();
	return json_pack("{s:o*,s:o*,s:o*,s:o*,s:o*,s:o*}", "script",
			 real_path(options->script ? options->script : options->program), "digest",
			 file_digest(options->script), "folder", real_path("."), "folder_id",
			 folder_identity("."), "by_folder", options->by_folder ? json_true() : NULL,
			 "job", job ? json_text(job) : NULL);
}
