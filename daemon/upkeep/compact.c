/* Decides when compaction runs, and orders its steps: undo the deltas that deletions have made
 * unwanted, make new deltas run by run, then collect the old records. */
#include "daemon/io_priority.h"
#include "daemon/log.h"
#include "daemon/store/reserve.h"
#include "daemon/upkeep/compact_work.h"
#include "proto/deadline.h"
#include "proto/quantity.h"

/* Background work begins once no save or restore has moved a byte for this long. */
#define QUIET_MS 5000

int compaction_check_wanted(const struct compaction *self, struct error *err)
{
	struct service *service = self->service;
	if (self->background && (service->saves_open + service->tending > 0 ||
				 service->transfer_ms != self->transfer_ms))
		return error_set(err, ERROR_YIELDED, "other work comes first");
	return caller_check_present(self->caller, err);
}

void compaction_for(struct compaction *self, size_t count,
		    void (*work)(void *context, size_t index, struct worker *worker), void *context)
{
	struct service *service = self->service;
	pool_for(self->background ? service->idle_pool : service->pool, count, work, context);
}

/* Frees the compaction. Returns `rc`, or else the first failure that was put off until now. */
static int compaction_end(struct compaction *self, int rc, struct error *err)
{
	digest_map_free(&self->guarded);
	worker_close(&self->worker);
	if (rc < 0 || !self->failure.code)
		return rc;
	*err = self->failure;
	return error_code(err);
}

/* Turns a full disk into a warning, because a later step may still make room. */
static int forgive_full(struct compaction *self, int rc, const char *what, const struct error *err)
{
	if (rc != ERROR_FULL)
		return rc;
	log_write(LOG_DEBUG, "%s", err->message);
	error_format(&self->result->collected.warning, rc,
		     "there is no room to %s; delete a checkpoint, and try again", what);
	return 0;
}

int compaction_pass_over(struct compaction *self, uint64_t number, int rc, struct error *err)
{
	struct run run = { 0 };
	struct error ignored;
	if (rc == 0 || rc == ERROR_FULL || rc == ERROR_YIELDED || self->caller->gone ||
	    self->service->store.halt_reason)
		return rc;
	if (index_run_get(self->service->index, number, &run, &ignored) == 0 &&
	    (self->caller->is_operator || self->caller->uid == run.uid))
		error_format_prefix(err, "run \"%s\"", run.name);
	run_free(&run);
	if (!self->failure.code)
		self->failure = *err;
	return 0;
}

/* Releases bases, and on a full disk gives up the reserve to do so. Deleting a checkpoint must make
 * room even if older checkpoints are deltas on it. */
static int release_with_reserve(struct compaction *self, struct error *err)
{
	struct service *service = self->service;
	int rc = release_bases(self, err);
	if (rc != ERROR_FULL || reserve_bytes(&service->store) == 0)
		return rc;
	io_priority_lock(&service->collecting);
	reserve_resize(&service->store, 0);
	rc = store_sync(&service->store, SECTION_PACKS, err);
	pthread_mutex_unlock(&service->collecting);
	if (rc == 0)
		rc = release_bases(self, err);
	service_want_upkeep(service);
	return rc;
}

static int release(struct compaction *self, struct error *err)
{
	int rc = store_check_writable(&self->service->store, err);
	if (rc == 0)
		rc = forgive_full(self, release_newest(self, err),
				  "store the newest checkpoints whole", err);
	if (rc == 0)
		rc = forgive_full(self, release_with_reserve(self, err),
				  "free the deleted data that older checkpoints are built on", err);
	return rc;
}

int compact_runs(struct service *service, const struct caller *caller, const struct buffer *runs,
		 bool all, struct compact_result *result, struct error *err)
{
	*result = (struct compact_result){ 0 };
	struct compaction self = {
		.service = service, .caller = caller, .result = result, .relaxed = all ? runs : NULL
	};

	/* GC goes first, because compaction needs room to write in. */
	service->tending++;
	int rc = gc_run(service, caller, GC_ROUTINE, &result->collected, err);
	if (rc == 0) {
		result->collected.warning.code = 0;
		rc = release(&self, err);
	}
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(runs, uint64_t); i++) {
		uint64_t run = BUFFER_ITEMS(runs, uint64_t)[i];
		rc = forgive_full(&self, compact_run(&self, run, err), "compact", err);
		rc = compaction_pass_over(&self, run, rc, err);
	}
	if (rc == 0)
		rc = gc_run(service, caller, GC_THOROUGH, &result->collected, err);
	service->tending--;
	return compaction_end(&self, rc, err);
}

int compact_collect(struct service *service, const struct caller *caller, struct gc_result *result,
		    struct error *err)
{
	struct compact_result done;
	int rc = compact_runs(service, caller, &(struct buffer){ 0 }, false, &done, err);
	*result = done.collected;
	result->freed_bytes = compact_freed_bytes(&done);
	return rc;
}

static int compact_changed_runs(struct compaction *self, struct error *err)
{
	struct index *index = self->service->index;
	struct buffer runs = { 0 };
	int rc = index_runs_with_news(index, &runs, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&runs, struct run_news); i++) {
		struct run_news news = BUFFER_ITEMS(&runs, struct run_news)[i];
		news.exposures = 0;
		if ((rc = compact_run(self, news.run, err)) == 0)
			rc = index_run_news_handled(index, news, err);
		rc = forgive_full(self, rc, "compact", err);
		rc = compaction_pass_over(self, news.run, rc, err);
	}
	buffer_free(&runs);
	return rc;
}

static void run_in_background(void *context)
{
	struct service *service = context;
	struct compact_result result = { 0 };
	struct compaction self = { .service = service,
				   .caller = &service->self,
				   .background = true,
				   .transfer_ms = service->transfer_ms,
				   .result = &result };
	struct error err;
	io_priority_set_idle(service->config->background_idle);
	int rc = service->store.halt_reason ? 0 : release(&self, &err);
	if (rc == 0 && service->config->compaction && !service->store.halt_reason)
		rc = compact_changed_runs(&self, &err);
	if (rc == 0 && result.written_bytes > 0)
		rc = gc_run(service, &service->self, GC_ROUTINE, &result.collected, &err);
	io_priority_set_idle(false);
	rc = compaction_end(&self, rc, &err);

	if (compact_freed_bytes(&result) > 0)
		log_write(LOG_INFO, "compaction freed %s",
			  size_text(compact_freed_bytes(&result)).text);
	if (rc == ERROR_YIELDED)
		service->compaction_wanted = true;
	else if ((rc < 0 || result.collected.warning.code) && !service->self.gone)
		log_write(LOG_WARNING, "compaction: %s",
			  (rc < 0 ? &err : &result.collected.warning)->message);
	service->compacting = false;
}

bool compact_poll(struct service *service, bool at_once)
{
	if (service->compacting)
		return true;
	if (!service->compaction_wanted)
		return false;

	/* Compaction also waits for GC, since it skips a record that GC moves meanwhile and nothing
	 * would ask for that record again. */
	if (service->saves_open + service->tending + service->upkeep_wanted == 0 &&
	    (at_once || clock_monotonic_ms() - service->transfer_ms >= QUIET_MS)) {
		service->compaction_wanted = false;
		service->compacting = true;
		service->compaction =
			(struct blocking_job){ .run = run_in_background, .context = service };
		thread_cache_run(service->threads, &service->compaction);
	}
	return true;
}
