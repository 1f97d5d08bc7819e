/* Opens and closes the service, and runs its background work. */
#include "daemon/core/service.h"

#include "daemon/io_priority.h"
#include "daemon/log.h"
#include "daemon/upkeep/gc.h"
#include "daemon/upkeep/recovery.h"
#include "proto/deadline.h"

#include <unistd.h>

static void run_upkeep(void *context)
{
	struct service *service = context;
	io_priority_set_idle(service->config->background_idle);
	for (unsigned wanted = service->upkeep_wanted; wanted > 0;
	     wanted = atomic_fetch_sub(&service->upkeep_wanted, wanted) - wanted) {
		struct error err;
		struct gc_result result = { 0 };
		if (gc_run(service, &service->self, GC_ROUTINE, &result, &err) < 0 &&
		    !service->self.gone)
			log_write(LOG_WARNING, "GC: %s", err.message);
	}
	io_priority_set_idle(false);
}

void service_want_upkeep(struct service *service)
{
	if (service->upkeep_wanted++ == 0)
		thread_cache_run(service->threads, &service->upkeep);
}

static int fill_index(void *service, struct error *err)
{
	return recovery_reconcile(service, err);
}

int service_open(struct service *service, const struct config *config, int64_t lock_patience_ms,
		 struct error *err)
{
	*service = (struct service){
		.config = config,
		.self = { .uid = geteuid(), .pid = getpid(), .is_operator = true },
		.started_ms = clock_monotonic_ms(),
		.transfer_ms = clock_monotonic_ms(),
		.compaction_wanted = true,
		.collecting = PTHREAD_MUTEX_INITIALIZER,
		.changing = PTHREAD_MUTEX_INITIALIZER,
		.upkeep = { .run = run_upkeep, .context = service },
	};
	agents_init(&service->agents);
	struct store_options options = { config->allow_network_store, lock_patience_ms };
	if (access("/proc/self/fd", F_OK) < 0)
		return error_errno(err, -errno, "ckptd needs /proc to be mounted");
	return store_open(&service->store, config->store, options, err);
}

int service_start(struct service *service, struct error *err)
{
	const struct config *config = service->config;
	struct store *store = &service->store;
	size_t idle_threads = config->workers > 4 ? config->workers / 3 + 1 : 2;
	int rc;
	if ((rc = index_open(store->fd, fill_index, service, &service->index, err)) < 0 ||
	    (rc = pool_new(store, config->workers, false, &service->pool, err)) < 0 ||
	    (rc = pool_new(store, idle_threads, config->background_idle, &service->idle_pool,
			   err)) < 0 ||
	    (rc = recovery_start(service, err)) < 0 ||
	    (rc = thread_cache_new(&service->threads, err)) < 0)
		return rc;
	service_want_upkeep(service);
	return 0;
}

void service_close(struct service *service)
{
	bool started = service->threads;
	service->self.gone = true;
	thread_cache_free(service->threads);

	struct error err;
	if (started && store_exists(&service->store) && recovery_seal(service, &err) < 0)
		log_write(LOG_WARNING, "%s", err.message);
	pool_free(service->pool);
	pool_free(service->idle_pool);
	index_close(service->index);
	store_close(&service->store);
	agents_free(&service->agents);
	buffer_free(&service->failures);
}
