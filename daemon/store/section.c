/* Names, lists and removes the numbered files in a store's sections, and publishes drafts there. */
#include "daemon/store/section.h"
#include "daemon/log.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
	const char *folder;
	const char *suffix;
} sections[SECTIONS] = {
	[SECTION_PACKS] = { "packs", "pack" },
	[SECTION_MANIFESTS] = { "manifests", "manifest" },
	[SECTION_COMMITS] = { "commits", "commit" },
	[SECTION_RUNS] = { "runs", "run" },
	[SECTION_DAMAGE] = { "damage", "damage" },
	[SECTION_DRAFTS] = { "drafts", "draft" },
};

struct file_name {
	char text[64];
};

static struct file_name name_of(struct store_key key)
{
	struct file_name name;
	char id[24] = "";
	if (key.section == SECTION_COMMITS)
		snprintf(id, sizeof(id), "-%" PRId64, key.id);
	snprintf(name.text, sizeof(name.text), "%016" PRIx64 "%s.%s", key.number, id,
		 sections[key.section].suffix);
	return name;
}

const char *section_folder(enum section section)
{
	return sections[section].folder;
}

static int fail(struct error *err, int rc, const char *action, struct store_key key)
{
	return error_errno(err, rc, "%s %s/%s", action, section_folder(key.section),
			   name_of(key).text);
}

void store_name_file(struct store *store, struct store_key key, struct error *err)
{
	if (error_prefix(err, "%s/%s", section_folder(key.section), name_of(key).text) ==
	    ERROR_UNSUPPORTED)
		store_halt(store, err);
}

int store_open_file(struct store *store, struct store_key key, struct error *err)
{
	int fd = fs_open(store->sections[key.section], name_of(key).text, O_RDONLY);
	return fd < 0 ? fail(err, fd, "open", key) : fd;
}

int store_stat(struct store *store, struct store_key key, struct fs_status *status,
	       struct error *err)
{
	int rc = fs_stat(store->sections[key.section], name_of(key).text, status);
	return rc < 0 ? fail(err, rc, "stat", key) : 0;
}

int store_unlink(struct store *store, struct store_key key, struct error *err)
{
	int rc = fs_unlink(store->sections[key.section], name_of(key).text);
	return rc < 0 && rc != -ENOENT ? fail(err, rc, "remove", key) : 0;
}

int store_sync(struct store *store, enum section section, struct error *err)
{
	int rc = fs_sync(store->sections[section]);
	if (rc == 0)
		return 0;
	rc = error_errno(err, rc, "sync the folder %s", section_folder(section));
	store_halt(store, err);
	return rc;
}

int store_key_compare(const void *left, const void *right)
{
	const struct store_key *a = left, *b = right;
	if (a->number != b->number)
		return a->number < b->number ? -1 : 1;
	return (a->id > b->id) - (a->id < b->id);
}

struct listing {
	enum section section;
	struct buffer *keys;
};

static void add_key(const char *name, void *context)
{
	struct listing *listing = context;
	char *rest;
	struct store_key key = STORE_KEY(listing->section, strtoull(name, &rest, 16));
	if (*rest == '-')
		key.id = strtoll(rest + 1, NULL, 10);
	if (key.number < INT64_MAX / 2 && key.id >= 0 && strcmp(name, name_of(key).text) == 0)
		buffer_put(listing->keys, &key, sizeof(key));
}

int store_list(struct store *store, enum section section, struct buffer *keys, struct error *err)
{
	int rc = fs_list(store->sections[section], add_key, &(struct listing){ section, keys });
	if (rc < 0)
		return error_errno(err, rc, "list the folder %s", section_folder(section));
	if (keys->failed)
		return error_memory(err);
	if (keys->size > 0)
		qsort(keys->data, BUFFER_COUNT(keys, struct store_key), sizeof(struct store_key),
		      store_key_compare);
	return 0;
}

int draft_open(struct store *store, struct draft *draft, struct error *err)
{
	*draft = (struct draft){ -1, store_next_number(store) };
	int rc = store_check_writable(store, err);
	if (rc < 0)
		return rc;
	struct store_key key = STORE_KEY(SECTION_DRAFTS, draft->number);
	int fd = fs_open(store->sections[SECTION_DRAFTS], name_of(key).text,
			 O_WRONLY | O_CREAT | O_EXCL);
	if (fd < 0)
		return fail(err, fd, "create", key);
	draft->fd = fd;
	return 0;
}

int draft_publish(struct store *store, struct draft *draft, struct store_key key, struct error *err)
{
	ASSERT(draft->fd >= 0 && key.section != SECTION_DRAFTS);
	int rc = fs_sync(draft->fd);
	if (rc < 0)
		return fail(err, rc, "sync", key);

	rc = fs_rename(store->sections[SECTION_DRAFTS],
		       name_of(STORE_KEY(SECTION_DRAFTS, draft->number)).text,
		       store->sections[key.section], name_of(key).text);
	if (rc < 0)
		return fail(err, rc, "rename to", key);
	fs_close(draft->fd);
	draft->fd = -1;
	return 0;
}

void draft_discard(struct store *store, struct draft *draft)
{
	if (draft->fd < 0)
		return;
	struct error err;
	struct store_key key = STORE_KEY(SECTION_DRAFTS, draft->number);
	if (store_unlink(store, key, &err) < 0) {
		log_write(LOG_WARNING, "%s", err.message);
		pthread_mutex_lock(&store->strays_lock);
		buffer_put(&store->strays, &key, sizeof(key));
		pthread_mutex_unlock(&store->strays_lock);
	}
	fs_close(draft->fd);
	draft->fd = -1;
}

int store_remove_strays(struct store *store, struct error *err)
{
	int rc = 0;
	pthread_mutex_lock(&store->strays_lock);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&store->strays, struct store_key); i++)
		rc = store_unlink(store, BUFFER_ITEMS(&store->strays, struct store_key)[i], err);
	if (rc == 0)
		buffer_free(&store->strays);
	pthread_mutex_unlock(&store->strays_lock);
	return rc;
}
