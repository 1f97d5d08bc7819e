/* Moves a pack's live records into a new pack, as they are. */
#include "daemon/core/catalog.h"
#include "daemon/core/chunk.h"
#include "daemon/core/health.h"
#include "daemon/log.h"
#include "daemon/upkeep/gc.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* 1 if the chunk is read from that very record. */
static int is_read_from(struct service *service, uid_t uid, const struct digest *digest,
			uint64_t pack, uint64_t offset, struct indexed_chunk *chunk,
			struct error *err)
{
	int rc = index_chunk_get(service->index, uid, digest, chunk, err);
	if (rc < 0)
		return rc == ERROR_NOT_FOUND ? 0 : rc;
	return chunk->pack == pack && chunk->offset == offset;
}

int gc_adopt_moved(struct service *service, const struct pack_contents *contents,
		   const struct buffer *origins, const struct gc_veto *veto, uint64_t *file_bytes,
		   struct error *err)
{
	/* Until its records are adopted the new pack looks dead, so no other GC may run. */
	ASSERT(mutex_is_held(&service->collecting));
	size_t count = BUFFER_COUNT(origins, struct indexed_chunk);
	ASSERT(count == BUFFER_COUNT(&contents->records, struct record));
	enum adoption *adoptions = calloc(count + 1, sizeof(*adoptions));
	struct fs_status status = { 0 };
	int rc = adoptions ? store_stat(&service->store, STORE_KEY(SECTION_PACKS, contents->number),
					&status, err)
			   : error_memory(err);

	service_lock(service);
	for (size_t i = 0; rc >= 0 && i < count; i++) {
		const struct indexed_chunk *origin =
			&BUFFER_ITEMS(origins, struct indexed_chunk)[i];
		struct indexed_chunk now;
		rc = is_read_from(service, contents->uid, &origin->digest, origin->pack,
				  origin->offset, &now, err);
		if (rc == 1 && !now.damaged && veto)
			rc = veto->allows(veto->context,
					  &BUFFER_ITEMS(&contents->records, struct record)[i], err);
		adoptions[i] = rc == 1 && !now.damaged ? ADOPT_ALWAYS : ADOPT_NEVER;
	}
	if (rc >= 0)
		rc = index_pack_add(service->index, contents, status, adoptions, err);
	service_unlock(service);

	if (rc < 0)
		service->stale = true;
	*file_bytes = status.size_bytes;
	free(adoptions);
	return rc;
}

static int list_live(struct service *service, uint64_t number, uid_t *uid, struct buffer *live,
		     struct error *err)
{
	struct pack_contents contents;
	int rc = pack_read_contents(&service->store, number, &contents, err);
	*uid = contents.uid;
	for (size_t i = 0; rc >= 0 && i < BUFFER_COUNT(&contents.records, struct record); i++) {
		const struct record *record = &BUFFER_ITEMS(&contents.records, struct record)[i];
		struct indexed_chunk chunk;
		rc = is_read_from(service, contents.uid, &record->digest, number, record->offset,
				  &chunk, err);
		if (rc == 1 && chunk.damaged)
			rc = error_set(err, ERROR_DAMAGED, "the pack holds a damaged record");
		else if (rc == 1)
			buffer_put(live, &chunk, sizeof(chunk));
	}
	buffer_free(&contents.records);
	if (rc >= 0 && live->size == 0)
		return error_set(err, ERROR_BUSY, "the pack has nothing to move");
	return live->failed ? error_memory(err) : MIN(rc, 0);
}

/* Decodes the live chunks of a pack whose size or time has changed since it was indexed. A save
 * would check such a pack before sharing its chunks, but would trust a fresh copy. */
static int check_if_touched(struct service *service, struct worker *worker, uid_t uid,
			    const struct buffer *live, struct error *err)
{
	const struct indexed_chunk *chunks = BUFFER_ITEMS(live, struct indexed_chunk);
	struct fs_status status;
	int rc = store_stat(&service->store, STORE_KEY(SECTION_PACKS, chunks->pack), &status, err);
	if (rc < 0 || status.mark == chunks->pack_mark)
		return rc;
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(live, struct indexed_chunk); i++)
		rc = chunk_read(service, worker, uid, &chunks[i].digest, false, worker->plain, 0,
				err);
	struct error ignored;
	if (rc == ERROR_DAMAGED)
		health_review(service, uid, HEALTH_ALL, &ignored);
	return rc;
}

static int copy_records(struct worker *worker, const struct buffer *live,
			struct pack_writer *writer, struct error *err)
{
	int rc = 0;
	pack_lend(writer, worker->block);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(live, struct indexed_chunk); i++) {
		const struct indexed_chunk *chunk = &BUFFER_ITEMS(live, struct indexed_chunk)[i];
		struct record record;
		const uint8_t *body;
		rc = pack_read_record(&worker->packs, chunk->pack, chunk->offset,
				      chunk->record_bytes, &record, &body, err);
		if (rc < 0)
			break;
		memcpy(pack_next_body(writer, chunk->has_base), body, record.body_bytes);
		rc = pack_add(writer, record, err);
	}
	return rc < 0 ? rc : pack_take_back(writer, err);
}

int gc_rewrite_pack(struct service *service, struct worker *worker, uint64_t number,
		    uint64_t *written_bytes, struct error *err)
{
	struct buffer live = { 0 };
	struct pack_writer *writer = NULL;
	uid_t uid;
	int rc;
	if ((rc = list_live(service, number, &uid, &live, err)) == 0 &&
	    (rc = check_if_touched(service, worker, uid, &live, err)) == 0 &&
	    (rc = pack_writer_new(&service->store, uid, &writer, err)) == 0 &&
	    (rc = copy_records(worker, &live, writer, err)) == 0 &&
	    (rc = pack_publish(&writer, 1, err)) == 0)
		rc = gc_adopt_moved(service, &writer->contents, &live, NULL, written_bytes, err);
	pack_writer_free(writer);
	buffer_free(&live);
	return rc;
}
