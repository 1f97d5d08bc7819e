/* Reads one chunk: finds its records, decodes and checks them, and remembers any damage. */
#pragma once

#include "daemon/core/service.h"

#define CHAIN_LINKS_MAX 16

/* A chunk's record, then its base's, and so on down to one that needs none. */
struct chain {
	uid_t uid;
	size_t count;
	struct indexed_chunk links[CHAIN_LINKS_MAX];
	size_t culprit;	    /* the link that chunk_decode failed on */
	size_t plain_bytes; /* set by chunk_decode */
};

/* ERROR_DAMAGED if a link has no record; ERROR_NOT_FOUND if the chunk has been collected. */
int chunk_locate(struct service *service, uid_t uid, const struct digest *digest,
		 struct chain *chain, struct error *err);

/* Whether a link is known to be damaged or lost. */
int chunk_is_damaged(struct service *service, uid_t uid, const struct digest *digest, bool *damaged,
		     struct error *err);

/* Decodes a located chain into `out`, which must not be one of the worker's spare buffers. `size`
 * is the expected size, or 0 for any. Checks every link's checksum, and with `rehash` the SHA-256
 * too. Takes no lock, so it gives -ENOENT if GC has moved a record. */
int chunk_decode(struct worker *worker, struct chain *chain, bool rehash, uint8_t *out, size_t size,
		 struct error *err);

/* Locates and decodes, following records that move. Damage is marked in the index and on disk, and
 * is ERROR_DAMAGED; health_review then tells the checkpoints. */
int chunk_read(struct service *service, struct worker *worker, uid_t uid,
	       const struct digest *digest, bool rehash, uint8_t *out, size_t size,
	       struct error *err);

/* Marks one record as damaged or as sound, in the index and in its pack's damage file. */
void chunk_mark(struct service *service, uid_t uid, const struct indexed_chunk *chunk,
		bool damaged);
