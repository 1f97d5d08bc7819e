/* Packs: records end to end, then a table of contents. A pack has one owner and one writer, and
 * never changes once published. A crash leaves at worst a pack that no commit file reaches, which
 * the next GC reclaims. */
#pragma once

#include "daemon/store/record.h"
#include "daemon/store/stamp.h"
#include "daemon/store/store.h"

#define PACK_MAGIC "CKPTPACK"
#define PACK_BYTES_MAX (64 * MIB)		    /* a pack is full once it has passed this */
#define PACK_RECORDS_MAX 16384			    /* bounds the transaction that indexes it */
#define PACK_RECORDS_FULL (PACK_RECORDS_MAX - 1024) /* room for one more turn of a save */

/* The header and the trailer are alike: stamp, u64 owner, u64 size of the table, checksum. */
#define PACK_MARKER_BYTES ((size_t)STAMP_BYTES + 24)

/* What a pack holds. */
struct pack_contents {
	uint64_t number;
	uid_t uid;
	bool whole; /* false if its table is damaged and these are what a scan could find */
	struct buffer records; /* struct record, by offset */
};

/* ---- Writing ---- */

#define PACK_WRITE_BYTES (4 * MIB)

/* The size of the block that a writer borrows; aligned to FS_BLOCK_BYTES. */
#define PACK_BLOCK_BYTES (PACK_WRITE_BYTES + CHUNK_BYTES_MAX + 2 * FS_BLOCK_BYTES)

struct pack_writer {
	struct store *store;
	struct draft draft;
	struct pack_contents contents;
	uint64_t written_bytes; /* in the file; whole blocks */
	uint8_t *block;		/* while one is lent */
	size_t pending_bytes;	/* after written_bytes: in the block, or else in `tail` */
	uint8_t tail[FS_BLOCK_BYTES];
};

int pack_writer_new(struct store *store, uid_t uid, struct pack_writer **writer, struct error *err);

/* Discards the pack unless it was published. */
void pack_writer_free(struct pack_writer *writer);

/* A writer holds no large buffer, so memory grows with threads and not with saves. A thread lends
 * it a block, adds records, and takes the block back, which writes them. */
void pack_lend(struct pack_writer *writer, uint8_t *block);
int pack_take_back(struct pack_writer *writer, struct error *err);

/* Where the next record's body goes; there is room for CODEC_BOUND(CHUNK_BYTES_MAX). */
uint8_t *pack_next_body(const struct pack_writer *writer, bool has_base);
int pack_add(struct pack_writer *writer, struct record record, struct error *err);

bool pack_is_full(const struct pack_writer *writer, uint64_t target_bytes);

/* Ends the packs and makes them durable. No block may be lent. */
int pack_publish(struct pack_writer *const *writers, size_t count, struct error *err);

/* ---- Reading ---- */

/* Salvages what it can of a damaged pack. Free contents->records afterwards. */
int pack_read_contents(struct store *store, uint64_t number, struct pack_contents *contents,
		       struct error *err);

/* The size of a reader's block; aligned to FS_BLOCK_BYTES. */
#define PACK_READ_BYTES (CHUNK_BYTES_MAX + 3 * FS_BLOCK_BYTES)

/* Reads records for one thread. It keeps the last pack open until it rests, and an open pack's
 * space does not come back. */
struct pack_reader {
	struct store *store;
	uint8_t *block;
	uint64_t number; /* of the open pack, or 0 */
	int fd;
	bool direct;
};

void pack_reader_rest(struct pack_reader *reader);

/* Reads the `size` bytes of one record. Its body is valid until the next read. */
int pack_read_record(struct pack_reader *reader, uint64_t number, uint64_t offset, size_t size,
		     struct record *record, const uint8_t **body, struct error *err);
