#include "daemon/core/kept.h"

#include "proto/deadline.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KEEP_MS 180000
#define CHECK_MS 50

struct kept {
	char run[RUN_NAME_BYTES_MAX + 1];
	char uuid[sizeof(((struct commit *)NULL)->uuid)];
	int64_t id;
	uint32_t rank;
	struct buffer chunks, checksums;
	atomic_bool is_given_up;
	struct blocking_job job;
};

void kept_free(struct kept *kept)
{
	if (!kept)
		return;
	buffer_free(&kept->chunks);
	buffer_free(&kept->checksums);
	free(kept);
}

void kept_note_save(struct window *window, const struct commit *commit, const char *run,
		    uint32_t rank, struct buffer *chunks, struct buffer *checksums)
{
	size_t count = BUFFER_COUNT(chunks, struct manifest_chunk);
	uint64_t size_bytes =
		count ? BUFFER_ITEMS(chunks, struct manifest_chunk)[count - 1].end : 0;
	bool is_worth_it =
		window->shared && size_bytes >= KEPT_BYTES_MIN && size_bytes <= window->size_bytes;
	struct kept *kept = is_worth_it ? malloc(sizeof(*kept)) : NULL;
	if (kept) {
		*kept = (struct kept){
			.id = commit->id, .rank = rank, .chunks = *chunks, .checksums = *checksums
		};
		snprintf(kept->run, sizeof(kept->run), "%s", run);
		memcpy(kept->uuid, commit->uuid, sizeof(kept->uuid));
		*chunks = *checksums = (struct buffer){ 0 };
	}

	/* A trainer has two windows, of which only the newer is of use. */
	service_lock(window->service);
	kept_free(window->kept);
	window->kept = kept;
	struct window *other;
	LIST_FOREACH(other, &window->service->windows, link)
		if (kept && other != window && other->kept && other->uid == window->uid &&
		    other->kept->rank == rank && strcmp(other->kept->run, run) == 0)
			(other->kept->id < kept->id ? other->kept : kept)->is_given_up = true;
	service_unlock(window->service);
}

void kept_note_reserve(struct service *service, uid_t uid, struct window *own, uint64_t size_bytes)
{
	service_lock(service);
	struct window *window;
	LIST_FOREACH(window, &service->windows, link)
		if (window->kept && (window == own || (window->is_spare && window->uid == uid &&
						       size_bytes >= KEPT_BYTES_MIN)))
			window->kept->is_given_up = true;
	service_unlock(service);
}

void kept_note_close(struct window *window)
{
	if (!window)
		return;
	service_lock(window->service);
	window->is_orphan = true;
	service_unlock(window->service);
}

static bool is_kept(const struct window *window)
{
	return window->is_spare && !window->kept->is_given_up;
}

void kept_fit_budget(struct service *service)
{
	uint64_t total = windows_bytes(service, UID_ANY);
	struct window *window;
	LIST_FOREACH(window, &service->windows, link) {
		if (is_kept(window) && total + window->size_bytes > service->config->staging_bytes)
			window->kept->is_given_up = true;
		total += is_kept(window) ? window->size_bytes : 0;
	}
}

/* Whether the machine has less than that left for its programs. */
static bool is_memory_below(uint64_t size_bytes)
{
	char text[256] = "";
	FILE *file = fopen("/proc/meminfo", "re");
	if (file) {
		text[fread(text, 1, sizeof(text) - 1, file)] = '\0';
		fclose(file);
	}
	const char *line = strstr(text, "MemAvailable:");
	return !line || strtoull(strchr(line, ':') + 1, NULL, 10) * KIB < size_bytes;
}

static void keep(void *context)
{
	struct window *window = context;
	struct service *service = window->service;
	for (struct deadline end = deadline_in(KEEP_MS);
	     !deadline_passed(end) && !window->kept->is_given_up && !service->self.gone &&
	     !is_memory_below(window->size_bytes);)
		poll(NULL, 0, CHECK_MS);
	service_lock(service);
	window->kept->is_given_up = true;
	service_unlock(service);
	window_release(window);
}

bool kept_begin(struct window *window)
{
	if (!window->is_orphan || !window->kept || window->kept->is_given_up ||
	    window->service->self.gone)
		return false;
	window->is_spare = true;
	window->references = 1;
	window->kept->job = (struct blocking_job){ .run = keep, .context = window };
	thread_cache_run(window->service->threads, &window->kept->job);
	return true;
}

struct window *kept_find(struct service *service, uid_t uid, const char *uuid, uint32_t rank)
{
	struct window *window;
	service_lock(service);
	LIST_FOREACH(window, &service->windows, link)
		if (is_kept(window) && window->uid == uid && window->kept->rank == rank &&
		    strcmp(window->kept->uuid, uuid) == 0)
			break;
	if (window)
		window_keep(window);
	service_unlock(service);
	return window;
}

/* The digest and the size are compared too, since thinning gives a part other chunks. */
bool kept_read(const struct window *window, const struct chunk_place *chunk, uint8_t *out)
{
	const struct kept *kept = window ? window->kept : NULL;
	if (!kept || chunk->index >= BUFFER_COUNT(&kept->chunks, struct manifest_chunk))
		return false;
	const struct manifest_chunk *own =
		BUFFER_ITEMS(&kept->chunks, struct manifest_chunk) + chunk->index;
	if (own->end != chunk->end || memcmp(&own->digest, &chunk->digest, DIGEST_BYTES) != 0)
		return false;
	size_t size = chunk->end - chunk->start;
	window_read(window, chunk->start, out, size);
	return checksum_of(out, size) == BUFFER_ITEMS(&kept->checksums, uint64_t)[chunk->index];
}
