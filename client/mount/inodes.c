#include "client/mount/inodes.h"

#include "client/lib/read/pin.h"
#include "proto/field.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define RENEW_TIMEOUT_MS 500

static int key_compare(const void *left, const void *right)
{
	const struct inode *a = left, *b = right;
	return strcmp(a->key, b->key);
}

static int number_compare(const void *left, const void *right)
{
	const struct inode *a = left, *b = right;
	return (a->number > b->number) - (a->number < b->number);
}

static void inode_free(void *item)
{
	struct inode *inode = item;
	if (!inode)
		return;
	if (inode->pins)
		channel_close(&inode->pin);
	json_decref(inode->facts);
	free(inode->key);
	free(inode);
}

static struct inode *inode_new(enum inode_kind kind, const char *name, const json_t *about)
{
	/* The metrics and the metadata are among a checkpoint's contents, in tree.json. */
	static const char *const fields[] = { "run",	    "which", "id",	"uuid",
					      "thinned_by", "parts", "metrics", "meta" };
	struct inode *inode = calloc(1, sizeof(*inode));
	if (!inode)
		return NULL;
	*inode = (struct inode){ kind, .facts = json_object(),
				 .pinning = PTHREAD_MUTEX_INITIALIZER };
	int failed = 0;
	for (size_t i = 0; i < sizeof(fields) / sizeof(*fields); i++)
		if (json_object_get(about, fields[i]))
			failed |= json_object_set_new(
				inode->facts, fields[i],
				json_deep_copy(json_object_get(about, fields[i])));
	char *text = failed ? NULL : json_dumps(inode->facts, JSON_COMPACT);
	XXH128_hash_t digest = XXH3_128bits(text, text ? strlen(text) : 0);
	if (!text || asprintf(&inode->key, "%llx %llx %s", (unsigned long long)digest.high64,
			      (unsigned long long)digest.low64, name) < 0)
		inode->key = NULL;
	free(text);
	if (inode->key &&
	    json_object_set_new(inode->facts, "time", json_real(field_number(about, "time"))) == 0)
		return inode;
	inode_free(inode);
	return NULL;
}

int inode_get(struct mount *mount, enum inode_kind kind, const char *name, const json_t *about,
	      struct inode **inode, struct error *err)
{
	struct inode *made = inode_new(kind, name, about);
	if (!made)
		return error_memory(err);
	pthread_mutex_lock(&mount->lock);
	struct inode **slot = (struct inode **)tsearch(made, &mount->inodes_by_key, key_compare);
	struct inode *found = slot ? *slot : NULL;
	if (found == made) {
		made->number = ++mount->last_number;
		if (!tsearch(made, &mount->inodes_by_number, number_compare)) {
			tdelete(made, &mount->inodes_by_key, key_compare);
			found = NULL;
		}
	}
	if (found)
		found->references++;
	pthread_mutex_unlock(&mount->lock);
	if (found != made)
		inode_free(made);
	if (!found)
		return error_memory(err);
	*inode = found;
	return 0;
}

struct inode *inode_numbered(struct mount *mount, uint64_t number)
{
	pthread_mutex_lock(&mount->lock);
	struct inode *found = *(struct inode **)tfind(&(struct inode){ .number = number },
						      &mount->inodes_by_number, number_compare);
	pthread_mutex_unlock(&mount->lock);
	return found;
}

void inode_keep(struct mount *mount, struct inode *inode)
{
	pthread_mutex_lock(&mount->lock);
	inode->references++;
	pthread_mutex_unlock(&mount->lock);
}

void inode_release(struct mount *mount, struct inode *inode, uint64_t references)
{
	pthread_mutex_lock(&mount->lock);
	inode->references -= references;
	if (inode->references == 0) {
		tdelete(inode, &mount->inodes_by_key, key_compare);
		tdelete(inode, &mount->inodes_by_number, number_compare);
		inode_free(inode);
	}
	pthread_mutex_unlock(&mount->lock);
}

static void leave_alone(void *item)
{
	(void)item;
}

void inodes_free(struct mount *mount)
{
	tdestroy(mount->inodes_by_key, leave_alone);
	tdestroy(mount->inodes_by_number, inode_free);
}

struct source_ref inode_ref(const struct mount *mount, const struct inode *inode,
			    struct id_name *which)
{
	*which = id_name(field_integer(inode->facts, "id"));
	return (struct source_ref){ .run = field_text(inode->facts, "run"),
				    .which = which->text,
				    .owner = mount->options.owner };
}

int inode_check_opened(const struct inode *inode, int rc, const json_t *opened, struct error *err)
{
	static const char *const fields[] = { "uuid", "thinned_by", "parts" };
	for (size_t i = 0; rc == 0 && i < sizeof(fields) / sizeof(*fields); i++)
		if (!json_equal(json_object_get(inode->facts, fields[i]),
				json_object_get(opened, fields[i])))
			rc = ERROR_NOT_FOUND;
	if (rc != ERROR_NOT_FOUND)
		return rc;
	return error_set(err, -ESTALE, "%s@id:%lld has been removed or thinned",
			 field_text(inode->facts, "run"), field_integer(inode->facts, "id"));
}

int inode_pin(struct mount *mount, struct inode *inode, struct error *err)
{
	int rc = 0;
	pthread_mutex_lock(&inode->pinning);
	if (inode->pins == 0) {
		struct id_name which;
		struct source_ref ref = inode_ref(mount, inode, &which);
		channel_open(&inode->pin, mount->client);
		rc = pin_open(&inode->pin, &ref, DEADLINE_NEVER, err);
		if ((rc = inode_check_opened(inode, rc, inode->pin.pinned, err)) < 0)
			channel_close(&inode->pin);

		/* A file that is merely open must not undo `ckpt stop`. */
		inode->pin.client = mount->passive_client;
	}
	if (rc == 0) {
		pthread_mutex_lock(&mount->lock);
		inode->references++;
		if (inode->pins++ == 0)
			LIST_INSERT_HEAD(&mount->pinned, inode, link);
		pthread_mutex_unlock(&mount->lock);
	}
	pthread_mutex_unlock(&inode->pinning);
	return rc;
}

void inode_unpin(struct mount *mount, struct inode *inode)
{
	pthread_mutex_lock(&inode->pinning);
	pthread_mutex_lock(&mount->lock);
	if (--inode->pins == 0)
		LIST_REMOVE(inode, link);
	pthread_mutex_unlock(&mount->lock);
	if (inode->pins == 0)
		channel_close(&inode->pin);
	pthread_mutex_unlock(&inode->pinning);
	inode_release(mount, inode, 1);
}

void inodes_renew_pins(struct mount *mount)
{
	struct buffer list = { 0 };
	struct inode *inode;
	pthread_mutex_lock(&mount->lock);
	LIST_FOREACH(inode, &mount->pinned, link) {
		buffer_put(&list, (const void *)&inode, sizeof(struct inode *));
		inode->references += !list.failed;
	}
	pthread_mutex_unlock(&mount->lock);

	struct deadline deadline = deadline_in(RENEW_TIMEOUT_MS);
	for (size_t i = 0; i < BUFFER_COUNT(&list, struct inode *); i++) {
		inode = BUFFER_ITEMS(&list, struct inode *)[i];
		struct error ignored;
		if (!deadline_passed(deadline) && pthread_mutex_trylock(&inode->pinning) == 0) {
			/* A checkpoint that went while the daemon was away is not asked for again.
			 */
			if (inode->pins &&
			    channel_connect(&inode->pin, deadline, &ignored) == ERROR_NOT_FOUND)
				channel_interrupt(&inode->pin);
			pthread_mutex_unlock(&inode->pinning);
		}
		inode_release(mount, inode, 1);
	}
	buffer_free(&list);
}
