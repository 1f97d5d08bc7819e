#include "client/mount/readers.h"

#include "client/lib/read/parts.h"
#include "client/mount/patience.h"

#include <stdlib.h>

#define READERS_MAX 8

/* A reader outlasts its last open file only by the moment in which `cp -r` opens the next. */
#define IDLE_MS 200
#define IDLE_WHILE_PINNED_MS 10000

int readers_init(struct mount *mount, struct error *err)
{
	mount->readers = calloc(READERS_MAX, sizeof(*mount->readers));
	return mount->readers ? 0 : error_memory(err);
}

static void reader_close(struct reader *reader)
{
	contents_close(&reader->contents);
	source_close(reader->source);
	reader->contents = (struct contents){ 0 };
	reader->source = NULL;
}

static int reader_open(struct mount *mount, struct reader *reader, struct error *err)
{
	const struct inode *inode = reader->inode;
	struct id_name which;
	struct source_ref ref = inode_ref(mount, inode, &which);
	struct parts *parts = NULL;
	int rc = parts_open_daemon(mount->client, &ref, DEADLINE_NEVER, &parts, err);
	if (rc < 0)
		return inode_check_opened(inode, rc, NULL, err);
	rc = inode_check_opened(inode, rc, parts->info, err);

	/* An annotation since the lookup must not change the bytes of tree.json. */
	static const char *const fields[] = { "metrics", "meta" };
	for (size_t i = 0; rc == 0 && i < sizeof(fields) / sizeof(*fields); i++)
		if (json_object_set_new(parts->info, fields[i],
					json_deep_copy(json_object_get(inode->facts, fields[i]))) <
		    0)
			rc = error_memory(err);
	if (rc < 0)
		parts->ops->close(parts);
	if (rc < 0 || (rc = source_open_parts(parts, &reader->source, err)) < 0)
		return rc;
	reader->bytes_read = &parts->bytes_read;
	return contents_open(&reader->contents, reader->source, err);
}

/* The inode's reader, or else the slot that has been idle longest. NULL while that is busy. */
static struct reader *reader_choose(struct mount *mount, const struct inode *inode)
{
	struct reader *oldest = NULL;
	for (struct reader *each = mount->readers; each < mount->readers + READERS_MAX; each++) {
		if (each->inode == inode)
			return each->is_busy ? NULL : each;
		if (!each->is_busy && (!oldest || each->used_ms < oldest->used_ms))
			oldest = each;
	}
	return oldest;
}

int reader_borrow(struct mount *mount, struct inode *inode, struct reader **reader,
		  struct error *err)
{
	struct reader *chosen;
	pthread_mutex_lock(&mount->lock);
	while (!(chosen = reader_choose(mount, inode)))
		pthread_cond_wait(&mount->changed, &mount->lock);
	struct inode *former = chosen->inode;
	chosen->is_busy = true;
	chosen->inode = inode;
	inode->references++;
	pthread_mutex_unlock(&mount->lock);

	if (former != inode)
		reader_close(chosen);
	if (former)
		inode_release(mount, former, 1);
	patience_begin(mount, NULL);
	int rc = chosen->source ? 0 : reader_open(mount, chosen, err);
	if (rc < 0) {
		reader_close(chosen);
		reader_return(mount, chosen);
		return rc;
	}
	patience_begin(mount, chosen->bytes_read);
	*reader = chosen;
	return 0;
}

void reader_return(struct mount *mount, struct reader *reader)
{
	patience_begin(mount, NULL);
	struct inode *closed = reader->source ? NULL : reader->inode;
	pthread_mutex_lock(&mount->lock);
	reader->is_busy = false;
	reader->inode = closed ? NULL : reader->inode;
	reader->used_ms = closed ? 0 : clock_monotonic_ms();
	pthread_cond_broadcast(&mount->changed);
	pthread_mutex_unlock(&mount->lock);
	if (closed)
		inode_release(mount, closed, 1);
}

void readers_expire(struct mount *mount, int64_t now_ms)
{
	for (size_t i = 0; mount->readers && i < READERS_MAX; i++) {
		struct reader *reader = &mount->readers[i];
		pthread_mutex_lock(&mount->lock);
		bool expires = reader->inode && !reader->is_busy &&
			       now_ms - reader->used_ms >=
				       (reader->inode->pins ? IDLE_WHILE_PINNED_MS : IDLE_MS);
		reader->is_busy |= expires;
		pthread_mutex_unlock(&mount->lock);
		if (expires) {
			reader_close(reader);
			reader_return(mount, reader);
		}
	}
}
