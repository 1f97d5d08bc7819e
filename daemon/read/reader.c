/* Opens and pins a checkpoint for reading. */
#include "daemon/core/catalog.h"
#include "daemon/core/health.h"
#include "daemon/log.h"
#include "daemon/read/restore.h"
#include "daemon/runs/describe.h"
#include "daemon/runs/resolve.h"

#include <inttypes.h>
#include <stdlib.h>

int reader_open(struct service *service, const struct caller *caller, const struct run *run,
		const char *which, bool unthinned, struct reader **reader, json_t **description,
		struct error *err)
{
	struct reader *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	made->service = service;
	made->run = *run;
	json_incref(run->policy);
	json_incref(run->mirror);

	/* Retention deletes under this lock, so it cannot come between finding and pinning. */
	pthread_mutex_lock(&service->changing);
	int rc = resolve_checkpoint(service, run, which, unthinned, &made->commit, err);
	if (rc == 0) {
		service_lock(service);
		pin_take(service, &made->pin, caller, run->number, made->commit.id);
		service_unlock(service);
	}
	pthread_mutex_unlock(&service->changing);

	if (rc == 0 && made->commit.unreadable)
		rc = error_set(err, ERROR_DAMAGED,
			       "the commit file of %s@id:%" PRId64 " cannot be read", run->name,
			       made->commit.id);
	if (rc < 0) {
		reader_close(made);
		return rc;
	}
	*description = describe_checkpoint(run, &made->commit);
	*reader = made;
	return 0;
}

void reader_close(struct reader *reader)
{
	if (!reader)
		return;
	restore_end(reader->restore);
	manifest_close(reader->manifest);
	service_lock(reader->service);
	pin_release(&reader->pin);
	service_unlock(reader->service);
	commit_free(&reader->commit);
	run_free(&reader->run);
	free(reader);
}

int reader_part(struct reader *reader, uint32_t rank, struct manifest **manifest, struct error *err)
{
	restore_end(reader->restore);
	reader->restore = NULL;
	const struct commit_part *part = commit_find_part(&reader->commit, rank);
	if (!part)
		return error_set(err, -ENODATA,
				 "%s@%" PRId64 ": the part of rank %u, of %u, is not on this node",
				 reader->run.name, reader->commit.step, rank, reader->commit.ranks);

	if (!reader->manifest || reader->manifest->number != part->manifest) {
		manifest_close(reader->manifest);
		reader->manifest = NULL;
		if (catalog_open_part(reader->service, &reader->commit, part, &reader->manifest,
				      err) < 0)
			return reader_blame(reader, err);
	}
	*manifest = reader->manifest;
	return 0;
}

int reader_blame(struct reader *reader, struct error *err)
{
	struct service *service = reader->service;
	struct error later;
	int rc = 0;
	for (size_t i = 0; err->code == ERROR_DAMAGED && i < commit_part_count(&reader->commit);
	     i++)
		if (rc == 0)
			rc = health_review_manifest(service, reader->run.uid,
						    commit_part_at(&reader->commit, i)->manifest,
						    &later);
	if (rc == 0 && err->code == ERROR_DAMAGED && !reader->commit.damaged)
		rc = health_review(service, reader->run.uid, HEALTH_ALL, &later);
	if (rc < 0)
		log_write(LOG_WARNING, "%s", later.message);
	return error_prefix(err, "%s@%" PRId64, reader->run.name, reader->commit.step);
}

int reader_blame_at(struct reader *reader, uint64_t stream_offset, struct error *err)
{
	struct layout layout = { 0 };
	struct error ignored;
	if (err->code == ERROR_NOT_FOUND)
		error_format(err, ERROR_NOT_FOUND, "it was removed while it was being read");
	if (err->code == ERROR_DAMAGED &&
	    manifest_read_layout(reader->manifest, false, &layout, NULL, &ignored) == 0)
		layout_blame(&layout, stream_offset, err);
	layout_free(&layout);
	return reader_blame(reader, err);
}
