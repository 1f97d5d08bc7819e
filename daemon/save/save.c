/* The life of a save, as its connection sees it. */
#include "daemon/save/save.h"

#include "daemon/core/failures.h"
#include "daemon/core/kept.h"
#include "daemon/core/space.h"
#include "daemon/log.h"
#include "proto/deadline.h"
#include "proto/quantity.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GIVE_WAY_MS 2000
#define GIVE_WAY_POLL_MS 20

/* What only an open save needs goes as soon as it ends, as its connection may stay for days. */
static void free_working_memory(struct save *save)
{
	for (size_t i = 0; i < BUFFER_COUNT(&save->idle_writers, struct pack_writer *); i++)
		pack_writer_free(BUFFER_ITEMS(&save->idle_writers, struct pack_writer *)[i]);
	buffer_free(&save->idle_writers);
	buffer_free(&save->encoded_layout);
	buffer_free(&save->chunks);
	buffer_free(&save->checksums);
	digest_map_free(&save->pinned);
	arena_free(&save->layout.arena);
	window_release(save->window);
	save->window = NULL;
}

static void save_release(struct save *save)
{
	if (--save->references > 0)
		return;
	free_working_memory(save);
	commit_free(&save->commit);
	json_decref(save->policy);
	json_decref(save->health_facts);
	json_decref(save->result);
	free(save);
}

void save_fail(struct save *save, const struct error *err)
{
	pthread_mutex_lock(&save->lock);
	if (save->rc == 0) {
		save->err = *err;
		save->rc = error_code(err);
	}
	pthread_cond_broadcast(&save->progress);
	pthread_mutex_unlock(&save->lock);
}

enum save_phase save_phase(struct save *save)
{
	pthread_mutex_lock(&save->lock);
	enum save_phase phase = save->phase;
	pthread_mutex_unlock(&save->lock);
	return phase;
}

static void set_phase(struct save *save, enum save_phase phase)
{
	pthread_mutex_lock(&save->lock);
	save->phase = phase;
	pthread_cond_broadcast(&save->progress);
	pthread_mutex_unlock(&save->lock);
}

static void leave_list(struct save *save)
{
	struct service *service = save->service;
	struct error ignored;
	service_lock(service);
	LIST_REMOVE(save, link);
	if (save->rc < 0) {
		index_run_pass_id(service->index, save->commit.uid, save->run, save->commit.id,
				  &ignored);
		failures_add(service, save->commit.uid, save->rc);
	} else {
		service->saves_done++;
		space_grant_headroom(service);
	}
	service_unlock(service);
}

/* The disk filled after the save was admitted. Says how much room a retry needs. */
static void explain_full_disk(struct save *save)
{
	struct fs_space disk;
	struct error cause = save->err;
	if (save->rc == ERROR_FULL && fs_space(save->service->store.fd, &disk) == 0)
		error_format(&save->err, ERROR_FULL, "%s; it needs %s and %s is free",
			     cause.message, size_text(save->reserved_bytes).text,
			     size_text(disk.free_bytes).text);
}

static void log_failure(const struct save *save, const struct error *err)
{
	char what[32] = "a checkpoint";
	if (save->commit.step >= 0 && *save->run)
		snprintf(what, sizeof(what), "step %" PRId64, save->commit.step);
	log_write(LOG_WARNING, "%s of run \"%s\" of %s was not saved: %s", what, save->run,
		  user_name(save->commit.uid).text, err->message);
}

static void finish(void *context)
{
	struct save *save = context;
	struct service *service = save->service;
	pool_drain(service->pool, &save->task);

	struct error err;
	set_phase(save, SAVE_COMMITTING);
	if (save->rc == 0 && save_commit(save, &err) < 0)
		save_fail(save, &err);
	bool dense = save->shared_bytes < save->layout.stream_bytes / 8;
	save->window->dense_saves = dense ? save->window->dense_saves + 1 : 0;
	if (save->rc == 0 && !save->is_guest)
		kept_note_save(save->window, &save->commit, save->run, save->rank, &save->chunks,
			       &save->checksums);
	leave_list(save);
	free_working_memory(save);
	explain_full_disk(save);

	if (save->rc < 0)
		log_failure(save, &save->err);
	else
		log_write(LOG_INFO, "saved step %" PRId64 " of run \"%s\" for %s: %s, %s new",
			  save->commit.step, save->run, user_name(save->commit.uid).text,
			  size_text(save->layout.stream_bytes).text,
			  size_text(save->new_bytes).text);
	service->transfer_ms = clock_monotonic_ms();
	service_want_upkeep(service);
	set_phase(save, SAVE_ENDED);
	save_release(save);
	service->saves_open--;
}

/* From here on the save goes on by itself. */
static void detach(struct save *save)
{
	set_phase(save, SAVE_WRITING);
	save->references++;
	thread_cache_run(save->service->threads, &save->job);
}

static int prepare(struct save *save, struct save_request request, struct error *err)
{
	int rc = save_parse(save, request.checkpoint, err);
	if (rc < 0)
		return rc;
	if ((rc = layout_check_bytes(save->encoded_layout.size, err)) < 0)
		return rc;
	rc = layout_decode(save->encoded_layout.data, save->encoded_layout.size, false,
			   &save->layout, err);
	if (rc < 0)
		return err->code = rc == ERROR_DAMAGED ? ERROR_INVALID : rc;

	const char *kind = save->layout.kind == LAYOUT_TREE ? "tree" : "files";
	save->nan_counts =
		arena_array(&save->layout.arena, save->layout.blob_count, sizeof(uint64_t));
	save->nonfinite =
		arena_array(&save->layout.arena, save->layout.blob_count, sizeof(struct nonfinite));
	if (!save->nan_counts || !save->nonfinite ||
	    json_object_set_new(save->commit.facts, "kind", json_string(kind)) < 0)
		return error_memory(err);
	return 0;
}

static void settle(struct service *service, bool (*matches)(const struct save *, const void *),
		   const void *context)
{
	struct buffer waiting = { 0 };
	struct save *save;
	service_lock(service);
	LIST_FOREACH(save, &service->saves, link) {
		if (!matches(save, context) || save_phase(save) == SAVE_RECEIVING)
			continue;
		buffer_put(&waiting, &save, sizeof(struct save *));
		save->references += !waiting.failed;
	}
	service_unlock(service);

	for (size_t i = 0; i < BUFFER_COUNT(&waiting, struct save *); i++) {
		struct error ignored;
		save_wait(BUFFER_ITEMS(&waiting, struct save *)[i], NULL, &ignored);
		save_release(BUFFER_ITEMS(&waiting, struct save *)[i]);
	}
	buffer_free(&waiting);
}

static bool is_same_part(const struct save *save, const void *context)
{
	const struct save *other = context;
	return save->commit.uid == other->commit.uid && save->rank == other->rank &&
	       strcmp(save->commit.uuid, other->commit.uuid) == 0;
}

bool save_is_of_run(const struct save *save, uid_t uid, const char *run)
{
	return save->commit.uid == uid && strcmp(save->run, run) == 0;
}

struct run_filter {
	uid_t uid;
	const char *run;
	bool only_orphans;
};

static bool passes_filter(const struct save *save, const void *context)
{
	const struct run_filter *filter = context;
	return save_is_of_run(save, filter->uid, filter->run) &&
	       !(filter->only_orphans && save->caller && !save->caller->gone);
}

void saves_settle(struct service *service, uid_t uid, const char *run, bool only_orphans)
{
	settle(service, passes_filter, &(struct run_filter){ uid, run, only_orphans });
}

void saves_give_way(struct service *service, const struct caller *caller)
{
	struct deadline patience = deadline_in(GIVE_WAY_MS);
	for (bool waits = agents_include(&service->agents, caller); waits;) {
		struct save *save;
		waits = false;
		service_lock(service);
		LIST_FOREACH(save, &service->saves, link)
			waits |= save_phase(save) == SAVE_RECEIVING &&
				 clock_monotonic_ms() - save->began_ms < GIVE_WAY_MS;
		service_unlock(service);
		if ((waits = waits && !deadline_passed(patience)))
			poll(NULL, 0, GIVE_WAY_POLL_MS);
	}
}

static int admit(struct save *save, struct save_request request, struct window **window,
		 struct error *err)
{
	/* A resend may find its first try still running, or done. */
	settle(save->service, is_same_part, save);
	int rc = save_find_stored(save, err);
	if (rc == 0)
		save->phase = SAVE_ENDED;
	if (rc != ERROR_NOT_FOUND)
		return rc;

	struct window_wish wish = { save->layout.stream_bytes, request.most_window_bytes,
				    request.whole };
	rc = window_grant(save->service, save->commit.uid, wish, window, err);
	if (rc < 0)
		return rc;
	save->window = window_keep(*window);
	save->pack_bytes = space_pack_bytes(save->service);
	return save_admit(save, request.writer, err);
}

int save_begin(struct service *service, const struct caller *caller, struct save_request request,
	       struct window **window, struct save **save, struct error *err)
{
	struct save *made = malloc(sizeof(*made));
	if (!made)
		return error_memory(err);
	*made = (struct save){
		.task.turn = save_turn,
		.job = { .run = finish, .context = made },
		.service = service,
		.references = 1,
		.encoded_layout = *request.layout,
		.began_ms = clock_monotonic_ms(),
		.is_guest = !request.writer,
		.caller = caller,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.progress = PTHREAD_COND_INITIALIZER,
	};
	*request.layout = (struct buffer){ 0 };
	TAILQ_INIT(&made->in_window);

	int rc = prepare(made, request, err);
	if (rc == 0)
		rc = admit(made, request, window, err);
	made->continues = NULL;

	/* A client tries again by itself with a smaller window, with the next daemon, or as the
	 * holder of the run. */
	bool is_retried =
		rc == -EAGAIN || rc == ERROR_DISCONNECTED || (rc == ERROR_BUSY && !request.writer);
	if (rc < 0 && !is_retried) {
		made->commit.uid = caller->uid;
		log_failure(made, err);
		service_lock(service);
		failures_add(service, caller->uid, rc);
		service_unlock(service);
	}
	if (rc < 0)
		save_release(made);
	else
		*save = made;
	return rc;
}

static int check_data(const struct save *save, struct save_data data, struct error *err)
{
	const struct window *window = save->window;
	uint64_t total = save->layout.stream_bytes;
	uint64_t released = stretches_done(&save->in_window, save->taken);
	if (!window->bytes && total > 0)
		return error_set(err, ERROR_INVALID, "data came before the window");
	if (data.filled < save->filled || data.filled > total ||
	    data.filled - released > window->size_bytes || (data.last && data.filled < total))
		return error_set(err, ERROR_INVALID,
				 "\"filled\" is outside the window or the stream");
	if (data.need > released &&
	    data.need + (data.filled < total ? CHUNK_BYTES_MAX : 0) > data.filled)
		return error_set(err, ERROR_INVALID, "\"need\" is too close to \"filled\"");
	if (data.body->size != (window->shared ? 0 : data.filled - save->filled))
		return error_set(err, ERROR_INVALID, "the body is not the bytes that were added");
	return 0;
}

int save_feed(struct save *save, struct save_data data, uint64_t *released, struct error *err)
{
	if (save_phase(save) != SAVE_RECEIVING)
		return error_set(err, ERROR_INVALID, "the save has all its data");
	pthread_mutex_lock(&save->lock);
	int rc = check_data(save, data, err);
	pthread_mutex_unlock(&save->lock);
	if (rc < 0)
		save_fail(save, err);
	else if (data.body->size > 0)
		window_write(save->window, save->filled, data.body->data, data.body->size);

	pthread_mutex_lock(&save->lock);
	if (save->rc == 0) {
		save->filled = data.filled;
		pool_wake(save->service->pool, &save->task);
	}
	while ((*released = stretches_done(&save->in_window, save->taken)) < data.need &&
	       save->rc == 0)
		pthread_cond_wait(&save->progress, &save->lock);
	rc = save->rc;
	pthread_mutex_unlock(&save->lock);

	if (rc < 0 || data.last)
		detach(save);
	return rc < 0 ? save_wait(save, NULL, err) : 0;
}

int save_wait(struct save *save, json_t **result, struct error *err)
{
	if (save_phase(save) == SAVE_RECEIVING)
		return error_set(err, ERROR_INVALID, "the save still lacks data");
	pthread_mutex_lock(&save->lock);
	while (save->phase != SAVE_ENDED)
		pthread_cond_wait(&save->progress, &save->lock);
	pthread_mutex_unlock(&save->lock);

	if (save->rc < 0)
		*err = save->err;
	else if (result)
		*result = json_incref(save->result);
	return save->rc;
}

void save_close(struct save *save)
{
	if (!save)
		return;
	service_lock(save->service);
	save->caller = NULL;
	service_unlock(save->service);

	if (save_phase(save) == SAVE_RECEIVING) {
		struct error err;
		error_format(&err, -ECANCELED, "its writer went away before sending all of it");
		save_fail(save, &err);
		detach(save);
		save_wait(save, NULL, &err);
	}
	save_release(save);
}

bool saves_pin_chunk(uid_t uid, const struct digest *digest, void *service)
{
	bool pinned = false;
	struct save *save;
	LIST_FOREACH(save, &((struct service *)service)->saves, link) {
		pthread_mutex_lock(&save->lock);
		pinned |= save->commit.uid == uid && digest_map_find(&save->pinned, digest);
		pthread_mutex_unlock(&save->lock);
	}
	return pinned;
}

bool saves_use_checkpoint(struct service *service, const struct run *run, int64_t id)
{
	const struct save *save;
	LIST_FOREACH(save, &service->saves, link)
		if (save_is_of_run(save, run->uid, run->name) && (id == 0 || save->commit.id == id))
			return true;
	return false;
}
