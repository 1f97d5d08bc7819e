/* Writes and reads the head of a part's object. */
#include "client/remote/part_object.h"

#include <string.h>

#define PART_MAGIC "CKPTPART"
#define MARK_EVERY 32

/* Every chunk but a blob's last has 64 KiB or more. */
#define CHUNKS_MAX(stream_bytes) (BLOBS_MAX + (stream_bytes) / (64 * KIB))

void part_object_free(struct part_object *part)
{
	buffer_free(&part->contents);
	buffer_free(&part->chunks);
	buffer_free(&part->links);
	buffer_free(&part->marks);
}

static uint64_t contents_at(const struct part_object *part)
{
	return PART_HEADER_BYTES + (part->source_count ? PART_SOURCES_HEADER_BYTES : 0);
}

uint64_t part_object_head_bytes(const struct part_object *part)
{
	return contents_at(part) + part->contents_bytes +
	       part->chunk_count * sizeof(struct chunk_entry) +
	       part->link_count * sizeof(struct chunk_link);
}

uint64_t part_object_bytes(const struct part_object *part)
{
	return part_object_head_bytes(part) + part->record_bytes;
}

struct chunk_mark part_object_next(const struct part_object *part, struct chunk_mark mark)
{
	const struct chunk_entry *entry = part_object_entry(part, mark.index);
	const struct chunk_link *links = BUFFER_ITEMS(&part->links, struct chunk_link);
	for (; mark.link_at < part->link_count && links[mark.link_at].chunk == mark.index;
	     mark.link_at++)
		mark.linked_bytes += links[mark.link_at].record_bytes;
	mark.plain_at += entry->plain_bytes;
	mark.record_at += entry->record_bytes;
	mark.index++;
	return mark;
}

size_t part_object_chain(const struct part_object *part, struct chunk_mark chunk,
			 struct chunk_link chain[CHUNK_CHAIN_MAX])
{
	const struct chunk_entry *entry = part_object_entry(part, chunk.index);
	chain[0] = (struct chunk_link){ .offset = part_object_head_bytes(part) + chunk.record_at,
					.record_bytes = entry->record_bytes,
					.source = part->source_count };
	size_t count = entry->record_bytes > 0;
	for (uint64_t at = chunk.link_at, end = part_object_next(part, chunk).link_at; at < end;
	     at++)
		chain[count++] = BUFFER_ITEMS(&part->links, struct chunk_link)[at];
	memcpy(chain[0].digest, entry->digest, SHA256_BYTES);
	return count;
}

static bool chunk_is_possible(const struct part_object *part, struct chunk_mark chunk)
{
	const struct chunk_entry *entry = part_object_entry(part, chunk.index);
	struct chunk_mark end = part_object_next(part, chunk);
	for (uint64_t at = chunk.link_at; at < end.link_at; at++) {
		const struct chunk_link *link = BUFFER_ITEMS(&part->links, struct chunk_link) + at;
		if (link->source >= part->source_count || link->record_bytes == 0 ||
		    link->record_bytes > CHUNK_RECORD_BYTES_MAX || link->offset > PART_BYTES_MAX)
			return false;
	}
	uint64_t count = (entry->record_bytes > 0) + end.link_at - chunk.link_at;
	return entry->plain_bytes > 0 && entry->plain_bytes <= CHUNK_BYTES_MAX &&
	       entry->record_bytes <= CHUNK_RECORD_BYTES_MAX && count > 0 &&
	       count <= CHUNK_CHAIN_MAX &&
	       entry->record_bytes + end.linked_bytes - chunk.linked_bytes <= CHUNK_CHAIN_BYTES_MAX;
}

/* Gives the place after the last chunk. */
static int marks_make(struct part_object *part, struct chunk_mark *end, struct error *err)
{
	struct chunk_mark mark = { 0 };
	part->marks.size = 0;
	for (; mark.index < part->chunk_count; mark = part_object_next(part, mark)) {
		if (!chunk_is_possible(part, mark))
			return error_set(err, ERROR_DAMAGED, "a chunk has an impossible size");
		if (mark.index % MARK_EVERY == 0)
			buffer_put(&part->marks, &mark, sizeof(mark));
	}
	*end = mark;
	return part->marks.failed ? error_memory(err) : 0;
}

static void sources_header_put(const struct part_object *part, struct buffer *header)
{
	buffer_u64(header, part->whole_bytes);
	buffer_u64(header, part->link_count);
	buffer_u32(header, part->source_count);
	for (uint32_t i = 0; i < PART_SOURCES_MAX; i++) {
		struct part_source source =
			i < part->source_count ? part->sources[i] : (struct part_source){ 0 };
		buffer_u64(header, (uint64_t)source.name.id);
		buffer_put(header, source.name.uuid, UUID_TEXT_BYTES - 1);
		buffer_u32(header, source.name.rank);
		buffer_u64(header, source.name.serial);
		buffer_u64(header, source.size_bytes);
	}
	buffer_put(header, sha256_of(part->links.data, part->links.size).bytes, SHA256_BYTES);
	if (!header->failed)
		buffer_put(header,
			   sha256_of(header->data + PART_HEADER_BYTES,
				     header->size - PART_HEADER_BYTES)
				   .bytes,
			   SHA256_BYTES);
}

int part_object_seal(struct part_object *part, struct buffer *header, struct error *err)
{
	part->contents_bytes = part->contents.size;
	part->chunk_count = BUFFER_COUNT(&part->chunks, struct chunk_entry);
	part->link_count = BUFFER_COUNT(&part->links, struct chunk_link);
	part->nan_count = header->size = 0;
	struct chunk_mark end;
	int rc = marks_make(part, &end, err);
	if (rc < 0)
		return rc;
	part->stream_bytes = end.plain_at;
	part->record_bytes = end.record_at;
	part->contents_digest = sha256_of(part->contents.data, part->contents.size);
	part->chunks_digest = sha256_of(part->chunks.data, part->chunks.size);
	struct cursor in = cursor_over(part->contents.data, part->contents.size);
	for (cursor_take(&in, part->layout_bytes); in.left && !in.overrun;)
		part->nan_count += cursor_u64(&in);

	remote_stamp_put(header, PART_MAGIC, part->source_count ? FEATURE_SHARING : 0);
	buffer_u64(header, (uint64_t)part->name.id);
	buffer_put(header, part->name.uuid, UUID_TEXT_BYTES - 1);
	buffer_u32(header, part->name.rank);
	buffer_u32(header, part->ranks);
	buffer_u64(header, part->stream_bytes);
	buffer_u64(header, part->nan_count);
	buffer_u32(header, (uint32_t)part->layout_bytes);
	buffer_u32(header, (uint32_t)part->contents_bytes);
	buffer_u64(header, part->chunk_count);
	buffer_u64(header, part->record_bytes);
	buffer_put(header, &part->contents_digest, SHA256_BYTES);
	buffer_put(header, &part->chunks_digest, SHA256_BYTES);
	struct sha256 digest = sha256_of(header->data, header->size);
	buffer_put(header, &digest, SHA256_BYTES);
	if (part->source_count)
		sources_header_put(part, header);
	return header->failed ? error_memory(err) : 0;
}

static struct object_key key_of(const struct remote_run *run, const struct part_name *name)
{
	return object_key(run, SECTION_OF_PARTS, part_name_text(name).text);
}

static int blame(const struct remote_run *run, const struct part_name *name, struct error *err)
{
	return error_prefix(err, "cannot read %s in %s", key_of(run, name).text,
			    run->remote->address);
}

static int range_read(const struct remote_run *run, const struct part_name *name,
		      struct download download, struct error *err)
{
	if (download.most_bytes == 0)
		return 0;
	int rc = run->remote->ops->get(run->remote, key_of(run, name).text, &download, err);
	if (rc == -ENOENT)
		error_format(err, -ESTALE, "it was removed meanwhile, perhaps by a prune");
	else if (rc == 0 && download.size_bytes < download.most_bytes)
		error_format(err, ERROR_DAMAGED, "it is cut short");
	else
		return rc;
	return blame(run, name, err);
}

/* Without `digest`, the range ends in its own. */
static int section_read(const struct remote_run *run, const struct part_object *part,
			struct download download, const struct sha256 *digest, struct error *err)
{
	size_t size = download.most_bytes - (digest ? 0 : SHA256_BYTES);
	for (int tries = 0; tries < FETCH_TRIES; tries++) {
		int rc = range_read(run, &part->name, download, err);
		if (rc < 0 || sha256_matches(download.out, size,
					     digest ? digest->bytes : download.out + size))
			return rc;
	}
	error_format(err, ERROR_DAMAGED, "its head is damaged; push it again with --force");
	return blame(run, &part->name, err);
}

static int header_decode(struct cursor in, struct part_object *part, uint32_t *features,
			 struct error *err)
{
	int rc = remote_stamp_check(&in, PART_MAGIC, features, err);
	if (rc < 0)
		return rc;
	uint64_t id = cursor_u64(&in);
	const uint8_t *uuid = cursor_take(&in, UUID_TEXT_BYTES - 1);
	if (id != (uint64_t)part->name.id || cursor_u32(&in) != part->name.rank ||
	    memcmp(uuid, part->name.uuid, UUID_TEXT_BYTES - 1) != 0)
		return error_set(err, ERROR_DAMAGED, "it holds another part than its name says");
	part->ranks = cursor_u32(&in);
	part->stream_bytes = cursor_u64(&in);
	part->nan_count = cursor_u64(&in);
	part->layout_bytes = cursor_u32(&in);
	part->contents_bytes = cursor_u32(&in);
	part->chunk_count = cursor_u64(&in);
	part->record_bytes = cursor_u64(&in);
	cursor_copy(&in, &part->contents_digest, SHA256_BYTES);
	cursor_copy(&in, &part->chunks_digest, SHA256_BYTES);
	if (part->stream_bytes > PART_BYTES_MAX || part->contents_bytes > FRAME_BODY_BYTES_MAX ||
	    part->layout_bytes > part->contents_bytes || part->nan_count > part->stream_bytes ||
	    part->chunk_count > CHUNKS_MAX(part->stream_bytes) ||
	    part->record_bytes > part->stream_bytes + part->chunk_count)
		return error_set(err, ERROR_DAMAGED, "its header has an impossible size");
	return 0;
}

static int sources_header_decode(struct cursor in, struct part_object *part, struct error *err)
{
	part->whole_bytes = cursor_u64(&in);
	part->link_count = cursor_u64(&in);
	uint32_t count = cursor_u32(&in);
	bool is_possible = count > 0 && count <= PART_SOURCES_MAX &&
			   part->whole_bytes <= 2 * PART_BYTES_MAX &&
			   part->link_count <= CHUNK_CHAIN_MAX * part->chunk_count;
	for (uint32_t i = 0; i < PART_SOURCES_MAX; i++) {
		struct part_name name = { .id = (int64_t)cursor_u64(&in) };
		cursor_copy(&in, name.uuid, UUID_TEXT_BYTES - 1);
		name.rank = cursor_u32(&in);
		name.serial = cursor_u64(&in);
		part->sources[i].size_bytes = cursor_u64(&in);

		/* The name becomes a path, and so must be that of a part. */
		is_possible &= i >= count || (part_name_parse(part_name_text(&name).text,
							      &part->sources[i].name) &&
					      name.id < part->name.id &&
					      part->sources[i].size_bytes <= 2 * PART_BYTES_MAX);
	}
	cursor_copy(&in, &part->links_digest, SHA256_BYTES);
	part->source_count = is_possible ? count : 0;
	return is_possible ? 0 : error_set(err, ERROR_DAMAGED, "its sources are impossible");
}

int part_object_read_header(const struct remote_run *run, struct part_object *part,
			    struct error *err)
{
	uint8_t bytes[PART_SOURCES_HEADER_BYTES];
	uint32_t features = 0;
	int rc = section_read(run, part, (struct download){ 0, PART_HEADER_BYTES, bytes, 0 }, NULL,
			      err);
	if (rc == 0 &&
	    header_decode(cursor_over(bytes, PART_HEADER_BYTES), part, &features, err) < 0)
		return blame(run, &part->name, err);
	if (features & FEATURE_SHARING &&
	    (rc = section_read(run, part,
			       (struct download){ PART_HEADER_BYTES, sizeof(bytes), bytes, 0 },
			       NULL, err)) == 0 &&
	    sources_header_decode(cursor_over(bytes, sizeof(bytes)), part, err) < 0)
		return blame(run, &part->name, err);
	part->sources[part->source_count] =
		(struct part_source){ part->name, part_object_bytes(part) };
	return rc;
}

static int section_load(const struct remote_run *run, const struct part_object *part,
			struct download download, const struct sha256 *digest, struct buffer *out,
			struct error *err)
{
	download.out = buffer_extend(out, download.most_bytes);
	int rc = out->failed ? error_memory(err) : section_read(run, part, download, digest, err);
	if (rc < 0)
		buffer_free(out);
	return rc;
}

int part_object_read_contents(const struct remote_run *run, struct part_object *part,
			      struct error *err)
{
	struct download download = { contents_at(part), part->contents_bytes, NULL, 0 };
	if (part->contents.size)
		return 0;
	return section_load(run, part, download, &part->contents_digest, &part->contents, err);
}

int part_object_read_chunks(const struct remote_run *run, struct part_object *part,
			    struct error *err)
{
	struct download download = { contents_at(part) + part->contents_bytes,
				     part->chunk_count * sizeof(struct chunk_entry), NULL, 0 };
	if (part->chunks.size)
		return 0;
	int rc = section_load(run, part, download, &part->chunks_digest, &part->chunks, err);
	struct download links = { download.offset + download.most_bytes,
				  part->link_count * sizeof(struct chunk_link), NULL, 0 };
	part->links.size = 0;
	if (rc == 0 && part->source_count)
		rc = section_load(run, part, links, &part->links_digest, &part->links, err);
	if (rc < 0) {
		buffer_free(&part->chunks);
		return rc;
	}
	struct chunk_mark end;
	rc = marks_make(part, &end, err);
	if (rc == 0 && (end.plain_at != part->stream_bytes || end.record_at != part->record_bytes ||
			end.link_at != part->link_count))
		rc = error_set(err, ERROR_DAMAGED, "its chunks do not add up to its size");
	if (rc == 0)
		return 0;
	buffer_free(&part->chunks);
	return blame(run, &part->name, err);
}

int part_object_read_records(const struct remote_run *run, const struct part_object *part,
			     uint32_t source, struct download download, struct error *err)
{
	return range_read(run, &part->sources[source].name, download, err);
}

static uint64_t mark_offset(struct chunk_mark mark, bool plain)
{
	return plain ? mark.plain_at : mark.record_at;
}

static struct chunk_mark find(const struct part_object *part, uint64_t offset, bool plain)
{
	const struct chunk_mark *marks = BUFFER_ITEMS(&part->marks, struct chunk_mark);
	size_t low = 0, high = BUFFER_COUNT(&part->marks, struct chunk_mark);
	while (high - low > 1) {
		size_t middle = low + (high - low) / 2;
		if (mark_offset(marks[middle], plain) <= offset)
			low = middle;
		else
			high = middle;
	}
	struct chunk_mark mark = marks[low];
	while (mark_offset(part_object_next(part, mark), plain) <= offset)
		mark = part_object_next(part, mark);
	return mark;
}

struct chunk_mark part_object_find_plain(const struct part_object *part, uint64_t offset)
{
	return find(part, offset, true);
}

struct chunk_mark part_object_find_record(const struct part_object *part, uint64_t offset)
{
	return find(part, offset, false);
}
