/* Indexes packs from their tables of contents. Whole records come first, then deltas on those,
 * then deltas on the deltas, so that each chunk gets its lightest chain and no chain loops. */
#include "daemon/core/chain.h"
#include "daemon/log.h"
#include "daemon/store/damage_file.h"
#include "daemon/upkeep/recovery.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The round in which a delta is taken even without a base, for a later save to mend. */
#define ROUND_LAST CHAIN_LINKS_MAX

struct adopter {
	struct service *service;
	struct worker worker;
	size_t round; /* the weight of the chains that are taken now */
	uint64_t pack;
};

/* Decides whether the index takes `record` in this round. `marked` says that the record is known to
 * be damaged. Sets `*undecided` if its pack must be read again in a later round. */
static int choose(struct adopter *adopter, uid_t uid, const struct record *record, bool marked,
		  enum adoption *adoption, bool *undecided, struct error *err)
{
	bool is_delta = codec_needs_base(record->codec);
	*undecided |= is_delta && adopter->round == 0;
	if (is_delta != (adopter->round > 0))
		return 0;

	struct chain chain;
	int rc = chunk_locate(adopter->service, uid, &record->digest, &chain, err);
	if (rc < 0 && rc != ERROR_NOT_FOUND && rc != ERROR_DAMAGED)
		return rc;
	bool has_record = chain.count > 0 && chain.links[0].pack;
	if (has_record && chain.links[0].pack == adopter->pack &&
	    chain.links[0].offset == record->offset)
		return 0;
	if (has_record && (marked || (rc == 0 && (is_delta || chain.count == 1) &&
				      chunk_decode(&adopter->worker, &chain, false,
						   adopter->worker.plain, 0, err) == 0)))
		return 0;

	if (is_delta) {
		rc = chunk_locate(adopter->service, uid, &record->base, &chain, err);
		bool ready = rc == 0 &&
			     chain_weight(&chain) + link_weight(record->codec == CODEC_ROUNDED) <=
				     adopter->round;
		for (size_t i = 0; ready && i < chain.count; i++)
			ready = memcmp(&chain.links[i].digest, &record->digest, DIGEST_BYTES) != 0;
		if (!ready && (has_record || adopter->round != ROUND_LAST)) {
			*undecided = true;
			return 0;
		}
	}
	*adoption = ADOPT_ALWAYS;
	return 0;
}

static int adopt_records(struct adopter *adopter, const struct pack_contents *contents,
			 bool *undecided, struct error *err)
{
	struct service *service = adopter->service;
	const struct record *records = BUFFER_ITEMS(&contents->records, struct record);
	size_t count = BUFFER_COUNT(&contents->records, struct record);
	enum adoption *adoptions = calloc(count + 1, sizeof(*adoptions));
	if (!adoptions)
		return error_memory(err);

	struct buffer marks = { 0 };
	if (damage_file_read(&service->store, contents->number, &marks, err) < 0)
		log_write(LOG_WARNING, "%s; `ckpt verify` will find the damage again",
			  err->message);

	struct fs_status status;
	int rc = store_stat(&service->store, STORE_KEY(SECTION_PACKS, contents->number), &status,
			    err);
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = choose(adopter, contents->uid, &records[i],
			    buffer_has_u64(&marks, records[i].offset), &adoptions[i], undecided,
			    err);
	if (rc == 0)
		rc = index_pack_add(service->index, contents, status, adoptions, err);

	for (size_t i = 0; rc == 0 && marks.size > 0 && i < count; i++) {
		struct indexed_chunk chunk = { .digest = records[i].digest,
					       .pack = contents->number,
					       .offset = records[i].offset };
		if (buffer_has_u64(&marks, chunk.offset))
			rc = index_chunk_set_damaged(service->index, contents->uid, &chunk, true,
						     err);
	}
	buffer_free(&marks);
	free(adoptions);
	return rc;
}

/* A pack that is to be read in the next round. */
struct pending {
	uint64_t number;
	size_t record_count; /* in the first round */
};

/* Fails when a pack reads worse than in the first round. The index lists the pack by now, so GC
 * would take the records that were not read for dead. */
static int refuse_worse_reading(uint64_t number, struct error *err)
{
	return error_set(err, ERROR_INDEX,
			 "pack %016" PRIx64
			 " could be read only once; check the disk, and try again",
			 number);
}

static int adopt_pack(struct adopter *adopter, struct pending *pack, bool *undecided,
		      struct error *err)
{
	struct pack_contents contents;
	adopter->pack = pack->number;
	int rc = pack_read_contents(&adopter->service->store, pack->number, &contents, err);
	if (store_is_unreadable(rc)) {
		log_write(LOG_ERR, "%s; the file is left as it is", err->message);
		adopter->service->pack_unread = true;
		return adopter->round == 0 ? 0 : refuse_worse_reading(pack->number, err);
	}
	if (rc < 0)
		return rc;
	size_t count = BUFFER_COUNT(&contents.records, struct record);
	if (adopter->round == 0)
		pack->record_count = count;
	if (!contents.whole && adopter->round == 0)
		log_write(LOG_ERR, "pack %016" PRIx64 " is damaged; %zu records are salvaged",
			  pack->number, count);
	rc = count < pack->record_count ? refuse_worse_reading(pack->number, err)
					: adopt_records(adopter, &contents, undecided, err);
	buffer_free(&contents.records);
	return rc;
}

int recovery_adopt_packs(struct service *service, const struct buffer *keys, struct error *err)
{
	if (keys->size == 0)
		return 0;
	log_write(LOG_INFO, "packs to read into the index: %zu",
		  BUFFER_COUNT(keys, struct store_key));
	struct adopter adopter = { .service = service };
	int rc = worker_open(&adopter.worker, &service->store, err);
	if (rc < 0)
		return rc;

	struct buffer pending = { 0 };
	for (size_t i = 0; i < BUFFER_COUNT(keys, struct store_key); i++) {
		struct pending pack = { .number = BUFFER_ITEMS(keys, struct store_key)[i].number };
		buffer_put(&pending, &pack, sizeof(pack));
	}
	if (pending.failed)
		rc = error_memory(err);
	for (; rc == 0 && pending.size > 0 && adopter.round <= ROUND_LAST; adopter.round++) {
		struct pending *list = BUFFER_ITEMS(&pending, struct pending);
		size_t left = 0;
		for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&pending, struct pending); i++) {
			bool undecided = false;
			rc = adopt_pack(&adopter, &list[i], &undecided, err);
			if (undecided)
				list[left++] = list[i];
		}
		pending.size = left * sizeof(*list);
	}
	buffer_free(&pending);
	worker_close(&adopter.worker);
	return rc;
}
