#include "client/mount/blocks.h"

#include "client/mount/readers.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#define BLOCKS_MAX 12
#define BLOCK_BYTES_MIN (256 * KIB)
#define BLOCK_BYTES_MAX (8 * MIB)
#define GROWTH 4
#define AHEAD_BYTES_MIN (4 * MIB) /* a smaller block is no sign yet that the rest will be read */
#define IDLE_MS 5000

struct block {
	uint64_t inode_number; /* 0 if the slot is free */
	uint32_t file;
	uint64_t start, end;
	uint8_t *bytes; /* BLOCK_BYTES_MAX, or NULL */
	bool is_loading;
	bool has_read_ahead;
	int64_t used_ms;
};

int blocks_init(struct mount *mount, struct error *err)
{
	mount->blocks = calloc(BLOCKS_MAX, sizeof(*mount->blocks));
	return mount->blocks ? 0 : error_memory(err);
}

/* This and the next two need the lock. With `slack`, the block may end that much before `offset`.
 */
static struct block *block_at(struct mount *mount, const struct open_file *file, uint64_t offset,
			      uint64_t slack)
{
	struct block *found = NULL;
	for (struct block *each = mount->blocks; each < mount->blocks + BLOCKS_MAX; each++)
		if (each->inode_number == file->inode->number && each->file == file->file &&
		    each->start <= offset && offset < each->end + slack &&
		    (!found || each->end > found->end))
			found = each;
	return found;
}

/* The slot to load into next, or NULL while all are loading. */
static struct block *block_oldest(struct mount *mount)
{
	struct block *oldest = NULL;
	for (struct block *each = mount->blocks; each < mount->blocks + BLOCKS_MAX; each++)
		if (!each->is_loading && (!oldest || each->used_ms < oldest->used_ms))
			oldest = each;
	return oldest;
}

static int file_read(struct mount *mount, const struct open_file *file, uint64_t offset,
		     uint8_t *out, size_t size, struct error *err)
{
	struct reader *reader;
	int rc = reader_borrow(mount, file->inode, &reader, err);
	if (rc < 0)
		return rc;
	rc = contents_read(&reader->contents, file->file, offset, out, size, err);
	reader_return(mount, reader);
	return rc;
}

/* Loads a block that has `offset` into the slot, and lets go of the lock meanwhile. Threads take
 * the kernel's requests slightly out of order, so one that falls just past a block continues it. */
static int block_load(struct mount *mount, struct block *block, const struct open_file *file,
		      uint64_t offset, struct error *err)
{
	const struct block *before = block_at(mount, file, offset, BLOCK_BYTES_MIN);
	uint64_t start = before ? before->end : offset;
	uint64_t size = before ? MIN(GROWTH * (before->end - before->start), BLOCK_BYTES_MAX)
			       : BLOCK_BYTES_MIN;
	*block = (struct block){ .inode_number = file->inode->number,
				 .file = file->file,
				 .start = start,
				 .end = MIN(start + size, file->size_bytes),
				 .bytes = block->bytes,
				 .is_loading = true };
	pthread_mutex_unlock(&mount->lock);

	uint8_t *bytes = block->bytes ? block->bytes
				      : mmap(NULL, BLOCK_BYTES_MAX, PROT_READ | PROT_WRITE,
					     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int rc = bytes == MAP_FAILED
			 ? error_memory(err)
			 : file_read(mount, file, start, bytes, block->end - start, err);

	pthread_mutex_lock(&mount->lock);
	block->bytes = bytes == MAP_FAILED ? NULL : bytes;
	block->inode_number = rc < 0 ? 0 : block->inode_number;
	block->is_loading = false;
	block->used_ms = clock_monotonic_ms();
	pthread_cond_broadcast(&mount->changed);
	return rc;
}

int blocks_read(struct mount *mount, const struct open_file *file, uint64_t offset, uint8_t *out,
		size_t size, struct error *err)
{
	int rc = 0;
	pthread_mutex_lock(&mount->lock);
	while (rc == 0 && size > 0) {
		struct block *block = block_at(mount, file, offset, 0);
		if (block && !block->is_loading) {
			size_t taken = MIN(size, block->end - offset);
			memcpy(out, block->bytes + (offset - block->start), taken);
			block->used_ms = clock_monotonic_ms();
			offset += taken;
			out += taken;
			size -= taken;
		} else if (!block && (block = block_oldest(mount))) {
			rc = block_load(mount, block, file, offset, err);
		} else {
			pthread_cond_wait(&mount->changed, &mount->lock);
		}
	}
	pthread_mutex_unlock(&mount->lock);

	/* The damage may lie in a part of the block that was not asked for. */
	return rc == ERROR_DAMAGED ? file_read(mount, file, offset, out, size, err) : rc;
}

void blocks_read_ahead(struct mount *mount, const struct open_file *file, uint64_t offset)
{
	pthread_mutex_lock(&mount->lock);
	struct block *block = block_at(mount, file, offset, 0), *slot = block_oldest(mount);
	if (block && slot && slot != block && !block->has_read_ahead &&
	    block->end - block->start >= AHEAD_BYTES_MIN && block->end < file->size_bytes &&
	    !block_at(mount, file, block->end, 0)) {
		block->has_read_ahead = true;
		block_load(mount, slot, file, block->end, &(struct error){ 0 });
	}
	pthread_mutex_unlock(&mount->lock);
}

void blocks_expire(struct mount *mount, int64_t now_ms)
{
	pthread_mutex_lock(&mount->lock);
	for (size_t i = 0; mount->blocks && i < BLOCKS_MAX; i++) {
		struct block *block = &mount->blocks[i];
		if (!block->is_loading && block->bytes && now_ms - block->used_ms >= IDLE_MS) {
			munmap(block->bytes, BLOCK_BYTES_MAX);
			*block = (struct block){ 0 };
		}
	}
	pthread_mutex_unlock(&mount->lock);
}
