/* Writes the files of a get as drafts, and then publishes them together. Two buffers take turns:
 * while the caller's thread fills one, a second thread writes out the other. */
#include "client/files/target.h"

#include "client/files/draft.h"
#include "client/tensor/parallel.h"
#include "proto/limits.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define BUFFER_BYTES (16 * MIB)

/* A nameless draft keeps its descriptor until it is published, so their number is limited. Most
 * are kept for large files, since a crash would otherwise leave those taking up space. */
#define NAMELESS_MAX 256
#define LARGE_FILE_BYTES MIB

struct target {
	const struct target_plan *plan;
	struct folder folder;
	struct draft *drafts; /* of the files that are no folders */
	size_t draft_count;
	uint64_t total_bytes;
	size_t nameless_count, nameless_max;

	/* The writing thread uses these. */
	const uint8_t *bytes;
	size_t size;
	size_t current;
	uint64_t offset; /* in the current draft */
	int rc;
	struct error err;
};

static int name_check(struct target *target, const struct file *file, struct error *err)
{
	const char *path = target->folder.path;
	if (file->kind != FILE_REGULAR && file->kind != FILE_FOLDER)
		return error_set(err, ERROR_UNSUPPORTED, "%s is neither a file nor a folder",
				 file->name);
	int parent = folder_parent(&target->folder, file->name, err);
	if (parent < 0)
		return parent == -ENOENT ? 0 : parent;
	struct stat status;
	if (fstatat(parent, basename(file->name), &status, AT_SYMLINK_NOFOLLOW) < 0)
		return errno == ENOENT
			       ? 0
			       : error_errno(err, -errno, "cannot write %s/%s", path, file->name);

	if (file->kind == FILE_FOLDER && !S_ISDIR(status.st_mode))
		return error_set(err, -EEXIST,
				 "%s/%s is a %s, where a folder belongs; move it away", path,
				 file->name, S_ISLNK(status.st_mode) ? "link" : "file");
	if (file->kind == FILE_FOLDER)
		return 0;
	if (!S_ISREG(status.st_mode) && !S_ISLNK(status.st_mode))
		return error_set(err, -EEXIST, "%s/%s is a %s, where a file belongs; move it away",
				 path, file->name,
				 S_ISDIR(status.st_mode) ? "folder" : "special file");
	return target->plan->overwrite ? 0 : draft_collision(&target->folder, file->name, err);
}

static int target_prepare(struct target *target, struct error *err)
{
	const struct target_plan *plan = target->plan;
	const struct file *end = plan->files + plan->file_count;
	uint64_t token;
	if (getrandom(&token, sizeof(token), 0) < 0)
		return error_errno(err, -errno, "cannot get random bytes");
	struct rlimit limit;
	if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
		target->nameless_max = MIN(NAMELESS_MAX, limit.rlim_cur / 4);
	target->drafts = calloc(plan->file_count + 1, sizeof(*target->drafts));
	if (!target->drafts)
		return error_memory(err);

	int rc = 0;
	for (const struct file *file = plan->files; rc == 0 && file < end; file++)
		rc = name_check(target, file, err);
	if (rc == 0)
		rc = folder_make(&target->folder, err);
	for (const struct file *file = plan->files; rc == 0 && file < end; file++) {
		if (file->kind == FILE_FOLDER) {
			rc = folder_make_below(&target->folder, file, err);
			continue;
		}
		target->drafts[target->draft_count++] =
			(struct draft){ .file = file, .token = token++ };
		target->total_bytes += file->size_bytes;
	}
	return rc;
}

/* The mode for a new file. If it replaces a file, it grants others no more than the old file
 * did. */
static mode_t new_file_mode(struct target *target, const struct file *file)
{
	struct error ignored;
	struct stat old;
	mode_t mode = DEFFILEMODE & ~target->plan->withheld;
	int parent = folder_parent(&target->folder, file->name, &ignored);
	if (parent < 0 || fstatat(parent, basename(file->name), &old, 0) < 0)
		return mode;
	return mode & (old.st_mode | S_IRWXU);
}

static int draft_begin(struct target *target, struct draft *draft, struct error *err)
{
	bool large = draft->file->size_bytes >= LARGE_FILE_BYTES;
	bool nameless = target->nameless_count < target->nameless_max / (large ? 1 : 4);
	target->nameless_count += nameless;
	mode_t mode =
		target->plan->keep_modes ? S_IRUSR | S_IWUSR : new_file_mode(target, draft->file);
	return draft_create(draft, &target->folder, mode, nameless, err);
}

/* Writes the next bytes of the files, end to end, and makes any empty files that follow them. */
static int bytes_write(struct target *target, const uint8_t *bytes, size_t size, struct error *err)
{
	for (; target->current < target->draft_count; target->current++, target->offset = 0) {
		struct draft *draft = &target->drafts[target->current];
		size_t taken = MIN(size, draft->file->size_bytes - target->offset);
		int rc = draft->is_open ? 0 : draft_begin(target, draft, err);
		if (rc == 0 && taken)
			rc = draft_write(draft, &target->folder, target->offset, bytes, taken, err);
		bytes += taken;
		size -= taken;
		target->offset += taken;
		if (rc < 0 || target->offset < draft->file->size_bytes)
			return rc;
		rc = draft_rest(draft, &target->folder, err);
		if (rc < 0)
			return rc;
	}
	return 0;
}

/* The writing thread. Its signals are blocked, so passing the limit on a file's size is EFBIG,
 * and not a SIGXFSZ that ends the process. */
static void *writer_run(void *context)
{
	struct target *target = context;
	target->rc = bytes_write(target, target->bytes, target->size, &target->err);
	return NULL;
}

/* Writes the bytes in hand, and meanwhile gets up to `room` more. */
static int target_turn(struct target *target, uint8_t *spare, size_t room, struct error *err)
{
	pthread_t writer;
	bool threaded = thread_start(&writer, writer_run, target) == 0;
	if (!threaded)
		writer_run(target);
	size_t size = 0;
	int rc = room ? target->plan->fill(target->plan->context, spare, room, &size, err) : 0;
	if (threaded)
		pthread_join(writer, NULL);
	if (target->rc < 0) {
		*err = target->err;
		return target->rc;
	}
	target->bytes = spare;
	target->size = size;
	return rc;
}

static int target_pump(struct target *target, struct error *err)
{
	size_t capacity = MIN(BUFFER_BYTES, target->total_bytes);
	uint8_t *buffers = malloc(2 * capacity + 1);
	if (!buffers)
		return error_memory(err);
	const struct progress *progress = &target->plan->progress;
	target->bytes = buffers;

	int rc = 0;
	uint64_t written = 0;
	for (size_t turn = 0; rc == 0 && target->current < target->draft_count; turn++) {
		written += target->size;
		rc = target_turn(target, buffers + turn % 2 * capacity,
				 MIN(capacity, target->total_bytes - written), err);
		if (rc == 0 && progress->report)
			progress->report(progress->context, written, target->total_bytes);
	}
	free(buffers);
	return rc;
}

static bool same_parent(const char *a, const char *b)
{
	size_t size = (size_t)(basename(a) - a);
	return size == (size_t)(basename(b) - b) && strncmp(a, b, size) == 0;
}

static int target_commit(struct target *target, struct error *err)
{
	struct draft *end = target->drafts + target->draft_count;
	int rc = 0;
	for (struct draft *draft = target->drafts; rc == 0 && draft < end; draft++)
		rc = draft_sync(draft, &target->folder, target->plan->keep_modes, err);
	for (struct draft *draft = target->drafts; rc == 0 && draft < end; draft++)
		rc = draft_publish(draft, &target->folder, target->plan->overwrite, err);
	for (struct draft *draft = target->drafts; rc == 0 && draft < end; draft++)
		if (draft + 1 == end || !same_parent(draft[0].file->name, draft[1].file->name))
			rc = folder_sync_parent(&target->folder, draft->file->name, err);
	return rc < 0 ? rc : folder_finish(&target->folder, err);
}

int target_write(const struct target_plan *plan, struct error *err)
{
	struct target target = { .plan = plan };
	int rc = folder_open(&target.folder, plan->folder, err);
	if (rc == 0)
		rc = target_prepare(&target, err);
	if (rc == 0)
		rc = target_pump(&target, err);
	if (rc == 0)
		rc = target_commit(&target, err);

	for (size_t i = 0; i < target.draft_count; i++)
		draft_close(&target.drafts[i], &target.folder, rc < 0);
	if (rc < 0)
		folder_undo(&target.folder);
	folder_close(&target.folder);
	free(target.drafts);
	return rc;
}
