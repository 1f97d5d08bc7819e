/* Follows a chain of bases and decodes it from the bottom up. */
#include "daemon/core/chunk.h"

#include "daemon/log.h"
#include "daemon/store/damage_file.h"

#include <inttypes.h>
#include <string.h>

int chunk_locate(struct service *service, uid_t uid, const struct digest *digest,
		 struct chain *chain, struct error *err)
{
	chain->uid = uid;
	chain->count = chain->culprit = 0;
	int rc = 0;
	service_lock(service);
	while (rc == 0 && digest) {
		struct indexed_chunk *link = &chain->links[chain->count];
		rc = index_chunk_get(service->index, uid, digest, link, err);
		if (rc < 0)
			break;
		digest = link->has_base ? &link->base : NULL;
		if (++chain->count == CHAIN_LINKS_MAX && digest)
			rc = error_set(err, ERROR_DAMAGED, "its chain of bases has no end");
		if (!link->pack)
			rc = error_set(err, ERROR_DAMAGED, "no pack holds it any more");
	}
	service_unlock(service);
	return rc;
}

int chunk_is_damaged(struct service *service, uid_t uid, const struct digest *digest, bool *damaged,
		     struct error *err)
{
	struct chain chain;
	int rc = chunk_locate(service, uid, digest, &chain, err);
	if (rc < 0 && rc != ERROR_DAMAGED)
		return rc;
	*damaged = rc < 0;
	for (size_t i = 0; i < chain.count; i++)
		*damaged |= chain.links[i].damaged;
	return 0;
}

/* Decodes one record of a chain into `out`. `input` holds the plain bytes of its base, and is left
 * holding `out` as the base of the next link. */
static int decode_link(struct worker *worker, const struct indexed_chunk *link,
		       struct codec_input *input, uint8_t *out, size_t wanted_size,
		       struct error *err)
{
	struct record record;
	int rc = pack_read_record(&worker->packs, link->pack, link->offset, link->record_bytes,
				  &record, &input->bytes, err);
	if (rc < 0)
		return rc;
	input->kind = record.codec;
	input->size = record.body_bytes;
	if (memcmp(&record.digest, &link->digest, DIGEST_BYTES) != 0 ||
	    (wanted_size && record.plain_bytes != wanted_size) ||
	    codec_decode(worker->codec, input, out, record.plain_bytes, err) < 0 ||
	    checksum_of(out, record.plain_bytes) != record.checksum) {
		error_format(err, ERROR_DAMAGED, "the record at byte %" PRIu64 " fails its check",
			     link->offset);
		return store_blame(worker->packs.store, STORE_KEY(SECTION_PACKS, link->pack), err);
	}
	input->base = out;
	input->base_size = record.plain_bytes;
	return 0;
}

int chunk_decode(struct worker *worker, struct chain *chain, bool rehash, uint8_t *out, size_t size,
		 struct error *err)
{
	ASSERT(chain->count > 0 && !chain->links[chain->count - 1].has_base);
	struct codec_input input = { 0 };
	for (size_t i = chain->count; i-- > 0;) {
		chain->culprit = i;
		int rc = decode_link(worker, &chain->links[i], &input,
				     i ? worker->spare[i % 2] : out, i ? 0 : size, err);
		if (rc < 0)
			return rc;
	}
	chain->plain_bytes = input.base_size;
	if (!rehash)
		return 0;
	struct digest digest = digest_of(out, input.base_size);
	if (memcmp(&digest, &chain->links[0].digest, DIGEST_BYTES) != 0)
		return error_set(err, ERROR_DAMAGED, "its SHA-256 is wrong");
	return 0;
}

void chunk_mark(struct service *service, uid_t uid, const struct indexed_chunk *chunk, bool damaged)
{
	static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
	struct buffer offsets = { 0 };
	struct error err;

	/* The index learns first here, since a full disk must not hide damage. */
	pthread_mutex_lock(&writing);
	if (index_chunk_set_damaged(service->index, uid, chunk, damaged, &err) < 0 ||
	    index_pack_damage(service->index, chunk->pack, &offsets, &err) < 0 ||
	    damage_file_write(&service->store, chunk->pack, &offsets, &err) < 0)
		log_write(LOG_WARNING, "cannot note a damaged record: %s", err.message);
	pthread_mutex_unlock(&writing);
	buffer_free(&offsets);
}

int chunk_read(struct service *service, struct worker *worker, uid_t uid,
	       const struct digest *digest, bool rehash, uint8_t *out, size_t size,
	       struct error *err)
{
	struct chain chain = { 0 };
	uint64_t absent_pack = 0;
	int rc;
	do {
		if ((rc = chunk_locate(service, uid, digest, &chain, err)) < 0)
			return rc;
		rc = chunk_decode(worker, &chain, rehash, out, size, err);

		/* A pack that the index still names after it was found absent is lost. */
		if (rc == -ENOENT && chain.links[chain.culprit].pack == absent_pack)
			rc = ERROR_DAMAGED;
		absent_pack = chain.links[chain.culprit].pack;
	} while (rc == -ENOENT);

	if (!store_is_unreadable(rc))
		return rc;
	if (!chain.links[chain.culprit].damaged) {
		log_write(LOG_ERR, "damage: %s", err->message);
		chunk_mark(service, uid, &chain.links[chain.culprit], true);
	}
	return err->code = ERROR_DAMAGED;
}
