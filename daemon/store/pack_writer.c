/* Writes packs in large aligned blocks, past the page cache. */
#include "daemon/log.h"
#include "daemon/store/pack.h"

#include <stdlib.h>
#include <string.h>

static void put_marker(struct buffer *out, uid_t uid, uint64_t table_bytes)
{
	size_t from = out->size;
	stamp_put(out, PACK_MAGIC);
	buffer_u64(out, uid);
	buffer_u64(out, table_bytes);
	checksum_put(out, from);
}

int pack_writer_new(struct store *store, uid_t uid, struct pack_writer **writer, struct error *err)
{
	struct buffer header = { 0 };
	put_marker(&header, uid, 0);
	struct pack_writer *made = calloc(1, sizeof(*made));
	int rc = !made || header.failed ? error_memory(err) : draft_open(store, &made->draft, err);
	if (rc < 0) {
		free(made);
		goto out;
	}
	fs_set_direct(made->draft.fd, true);
	made->store = store;
	made->contents = (struct pack_contents){ made->draft.number, uid, true, { 0 } };
	memcpy(made->tail, header.data, header.size);
	made->pending_bytes = header.size;
	*writer = made;
out:
	buffer_free(&header);
	return rc;
}

void pack_writer_free(struct pack_writer *writer)
{
	if (!writer)
		return;
	draft_discard(writer->store, &writer->draft);
	buffer_free(&writer->contents.records);
	free(writer);
}

void pack_lend(struct pack_writer *writer, uint8_t *block)
{
	ASSERT(!writer->block && writer->pending_bytes <= sizeof(writer->tail));
	writer->block = memcpy(block, writer->tail, writer->pending_bytes);
}

/* Writes the whole blocks, and moves what is left over to `rest`. */
static int flush(struct pack_writer *writer, uint8_t *rest, struct error *err)
{
	ASSERT(writer->block && writer->pending_bytes <= PACK_BLOCK_BYTES);
	size_t size = writer->pending_bytes - writer->pending_bytes % FS_BLOCK_BYTES;
	int rc = fs_write(writer->draft.fd, writer->block, size, writer->written_bytes);
	writer->written_bytes += size;
	writer->pending_bytes -= size;
	memmove(rest, writer->block + size, writer->pending_bytes);
	return rc < 0 ? error_errno(err, rc, "write a pack") : 0;
}

int pack_take_back(struct pack_writer *writer, struct error *err)
{
	int rc = flush(writer, writer->tail, err);
	writer->block = NULL;
	return rc;
}

uint8_t *pack_next_body(const struct pack_writer *writer, bool has_base)
{
	return writer->block + writer->pending_bytes + record_header_bytes(has_base);
}

int pack_add(struct pack_writer *writer, struct record record, struct error *err)
{
	ASSERT(writer->block && writer->draft.fd >= 0);
	record.offset = writer->written_bytes + writer->pending_bytes;
	buffer_put(&writer->contents.records, &record, sizeof(record));
	if (writer->contents.records.failed)
		return error_memory(err);
	record_encode(&record, writer->block + writer->pending_bytes);
	writer->pending_bytes += record_bytes(&record);
	return writer->pending_bytes < PACK_WRITE_BYTES ? 0 : flush(writer, writer->block, err);
}

bool pack_is_full(const struct pack_writer *writer, uint64_t target_bytes)
{
	return writer->written_bytes + writer->pending_bytes >= target_bytes ||
	       BUFFER_COUNT(&writer->contents.records, struct record) >= PACK_RECORDS_FULL;
}

static int write_table(struct pack_writer *writer, struct error *err)
{
	ASSERT(!writer->block);
	struct buffer end = { 0 };
	buffer_put(&end, writer->tail, writer->pending_bytes);
	const struct buffer *records = &writer->contents.records;
	for (size_t i = 0; i < BUFFER_COUNT(records, struct record); i++) {
		uint8_t header[RECORD_HEADER_BYTES + DIGEST_BYTES];
		buffer_put(&end, header,
			   record_encode(&BUFFER_ITEMS(records, struct record)[i], header));
	}
	put_marker(&end, writer->contents.uid, end.size - writer->pending_bytes);

	/* The end is not a whole block, so it goes through the cache. */
	fs_set_direct(writer->draft.fd, false);
	int rc = end.failed ? -ENOMEM
			    : fs_write(writer->draft.fd, end.data, end.size, writer->written_bytes);
	buffer_free(&end);
	return rc < 0 ? error_errno(err, rc, "write a pack") : 0;
}

int pack_publish(struct pack_writer *const *writers, size_t count, struct error *err)
{
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = write_table(writers[i], err);
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = draft_publish(writers[i]->store, &writers[i]->draft,
				   STORE_KEY(SECTION_PACKS, writers[i]->contents.number), err);

	/* A commit may cite these names only once they are durable. */
	return rc == 0 && count > 0 ? store_sync(writers[0]->store, SECTION_PACKS, err) : rc;
}
