/* A read of a member is a read of its archive, which may be a member in turn. */
#include "client/formats/archive/members.h"
#include "client/formats/block_cache.h"

#include <stdlib.h>
#include <string.h>

#define BLOCK_BYTES (64 * KIB)
#define DECODED_BYTES_PER_STEP 64

/* One read uses a decoder at each depth, and none of those may be the least recently used. */
#define STREAMS_MAX (ARCHIVE_DEPTH_MAX + 1)

/* A compressed member that is being read. */
struct open_member {
	struct members *members;
	struct decoder *decoder; /* NULL while the slot is empty */
	struct block_cache cache;
	uint32_t file;
	uint64_t last_use;
};

struct members {
	struct file_set outer, all;
	struct buffer files;  /* struct file: the caller's, and then the members */
	struct buffer places; /* struct storage, by member */
	struct buffer claimed;
	struct scan *scan; /* NULL once it has ended */
	struct open_member open[STREAMS_MAX];
	uint64_t uses;
};

/* NULL for one of the caller's files. */
static const struct storage *place_of(const struct members *members, uint32_t file)
{
	if (!members || file < members->outer.count)
		return NULL;
	return &BUFFER_ITEMS(&members->places, struct storage)[file - members->outer.count];
}

static void close_member(struct open_member *open)
{
	decoder_free(open->decoder);
	block_cache_free(&open->cache);
	*open = (struct open_member){ 0 };
}

/* While a scan is under way, it pays for the decoding, and hears of damage as a fault. */
static int decode(void *context, uint32_t file, uint64_t offset, void *out, size_t size,
		  struct error *err)
{
	struct open_member *open = context;
	struct scan *scan = open->members->scan;
	uint64_t before = decoder_work_bytes(open->decoder);
	size_t got = 0;

	int rc = scan ? scan_decode(scan, open->decoder, offset, out, size, &got)
		      : decoder_read(open->decoder, offset, out, size, &got, err);
	if (rc == 0 && got < size) {
		rc = error_set(err, ERROR_DAMAGED, "%.200s is shorter than its archive says",
			       open->members->all.files[file].name);
		if (scan)
			scan->fault = FAULT_DAMAGED;
	}
	if (rc < 0 || !scan)
		return rc;
	return scan_work(scan,
			 (decoder_work_bytes(open->decoder) - before) / DECODED_BYTES_PER_STEP);
}

static struct open_member *open_member(struct members *members, uint32_t file)
{
	struct open_member *open = members->open;

	for (struct open_member *slot = open; slot < members->open + STREAMS_MAX; slot++) {
		if (slot->decoder && slot->file == file)
			return slot;
		if (slot->last_use < open->last_use)
			open = slot;
	}
	close_member(open);
	*open = (struct open_member){
		members,
		decoder_new(&members->all, place_of(members, file)),
		{ .block_bytes = BLOCK_BYTES, .load = decode, .context = open },
		.file = file
	};
	return open->decoder && decoder_keep_marks(open->decoder) ? open : NULL;
}

static int read_any(void *context, uint32_t file, uint64_t offset, void *out, size_t size,
		    struct error *err)
{
	struct members *members = context;
	const struct storage *place = place_of(members, file);

	if (!place)
		return members->outer.read(members->outer.context, file, offset, out, size, err);
	if (storage_is_plain(place))
		return storage_fetch(&members->all, place, offset, out, size, err);

	struct open_member *open = open_member(members, file);
	if (!open)
		return error_memory(err);
	open->last_use = ++members->uses;
	return block_cache_read(&open->cache, file, members->all.files[file].size_bytes, offset,
				out, size, err);
}

int members_add(struct scan *scan, const struct member *added, size_t count, uint32_t *first)
{
	struct members *members = scan->members;
	const struct file_set *files = scan->files;

	if (!members) {
		members = scan->members = scan_check_memory(scan, calloc(1, sizeof(*members)));
		if (!members)
			return scan_failure(scan);
		*members = (struct members){ *files, *files, .scan = scan };
		members->all.read = read_any;
		members->all.context = members;
		buffer_put(&members->files, files->files, files->count * sizeof(struct file));
		buffer_put(&members->claimed, scan->claimed, files->count);
	}
	if (count > FILES_MAX - BUFFER_COUNT(&members->places, struct storage))
		return scan_fail(scan, FAULT_TOO_LARGE, "there are more than %u members",
				 FILES_MAX);
	*first = files->count;
	for (size_t i = 0; i < count; i++) {
		struct file file = { added[i].name, .size_bytes = added[i].size_bytes };

		buffer_put(&members->files, &file, sizeof(file));
		buffer_put(&members->places, &added[i].place, sizeof(added[i].place));
		buffer_u8(&members->claimed, false);
	}
	if (members->files.failed || members->places.failed || members->claimed.failed)
		return error_memory(scan->err);
	members->all.files = BUFFER_ITEMS(&members->files, struct file);
	members->all.count += (uint32_t)count;
	scan->files = &members->all;
	scan->claimed = BUFFER_ITEMS(&members->claimed, bool);
	return 0;
}

static void lift(const struct members *members, struct storage *storage)
{
	for (const struct storage *place;
	     (place = place_of(members, storage->file)) && storage_is_plain(place);) {
		storage->file = place->file;
		storage->offset += storage->memory ? 0 : place->offset;
	}
}

void members_finish(struct scan *scan)
{
	if (!scan->members)
		return;
	for (size_t i = 0; i < BUFFER_COUNT(&scan->storages, struct storage); i++)
		lift(scan->members, &BUFFER_ITEMS(&scan->storages, struct storage)[i]);
	for (size_t i = 0; i < BUFFER_COUNT(&scan->checksums, struct checksum); i++)
		lift(scan->members, &BUFFER_ITEMS(&scan->checksums, struct checksum)[i].storage);
	scan->members->scan = NULL;
}

void members_free(struct members *members)
{
	if (!members)
		return;
	for (size_t i = 0; i < STREAMS_MAX; i++)
		close_member(&members->open[i]);
	buffer_free(&members->files);
	buffer_free(&members->places);
	buffer_free(&members->claimed);
	free(members);
}

const struct file_set *members_files(const struct members *members, const struct file_set *outer)
{
	return members ? &members->all : outer;
}

uint32_t members_origin(const struct members *members, uint32_t file, uint64_t *bytes)
{
	for (const struct storage *place; (place = place_of(members, file)); file = place->file)
		if (*bytes > 0)
			*bytes = (uint64_t)((double)*bytes * (double)place->stored_bytes /
					    (double)members->all.files[file].size_bytes);
	return file;
}
