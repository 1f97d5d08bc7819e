/* A store's folder: its lock, and its sections, the subfolders that each hold one kind of numbered
 * file. Any thread may call these functions. A file is written as a draft and renamed into place,
 * so a crash leaves it whole or absent, and at worst a draft that the next start removes. */
#pragma once

#include "daemon/store/fs.h"
#include "proto/buffer.h"
#include "proto/error.h"

#include <pthread.h>
#include <stdatomic.h>

enum section {
	SECTION_PACKS,
	SECTION_MANIFESTS,
	SECTION_COMMITS,
	SECTION_RUNS,
	SECTION_DAMAGE,
	SECTION_DRAFTS,
	SECTIONS
};

/* Names one file. Only a commit has an id; its number is its run's. */
struct store_key {
	enum section section;
	uint64_t number;
	int64_t id;
};

#define STORE_KEY(section, number) ((struct store_key){ section, number, 0 })

struct store {
	char *path; /* absolute */
	int fd;
	int lock_fd;
	int sections[SECTIONS];
	atomic_uint_fast64_t last_number;
	_Atomic(char *) halt_reason;

	pthread_mutex_t strays_lock;
	struct buffer strays; /* struct store_key, of drafts that could not be removed */
};

struct store_options {
	bool allow_network;
	int64_t lock_patience_ms;
};

/* Makes the store if it is not there. ERROR_BUSY if another daemon has it. */
int store_open(struct store *store, const char *path, struct store_options options,
	       struct error *err);
void store_close(struct store *store);

/* False once someone has removed the store from under the daemon. */
bool store_exists(const struct store *store);

/* store_next_number gives a number that no file has had. store_pass_number tells it of one in
 * use. */
uint64_t store_next_number(struct store *store);
void store_pass_number(struct store *store, uint64_t number);

/* After a file of an unknown format, or a folder that would not sync, nothing can be proved dead
 * or durable. Reads go on; writes and GC stop until the next start. */
void store_halt(struct store *store, const struct error *cause);
int store_check_writable(const struct store *store, struct error *err);

/* Whether a failure to read a file is the file's own, and not a lack of memory or descriptors. */
static inline bool store_is_unreadable(int rc)
{
	return rc == ERROR_DAMAGED || rc == ERROR_UNSUPPORTED || rc == -EIO || rc == -EUCLEAN;
}

/* Puts the file's name in front of the message, and halts if its format is unknown. */
void store_name_file(struct store *store, struct store_key key, struct error *err);

static inline int store_blame(struct store *store, struct store_key key, struct error *err)
{
	store_name_file(store, key, err);
	return error_code(err);
}

/* Gives a descriptor. */
int store_open_file(struct store *store, struct store_key key, struct error *err);
int store_stat(struct store *store, struct store_key key, struct fs_status *status,
	       struct error *err);

/* A file that is not there is no failure. */
int store_unlink(struct store *store, struct store_key key, struct error *err);

/* Makes the section's renames and unlinks durable. */
int store_sync(struct store *store, enum section section, struct error *err);

/* Appends the section's struct store_key in rising order. Other names are left alone. */
int store_list(struct store *store, enum section section, struct buffer *keys, struct error *err);
int store_key_compare(const void *left, const void *right);

struct draft {
	int fd; /* -1 when there is none */
	uint64_t number;
};

int draft_open(struct store *store, struct draft *draft, struct error *err);

/* Syncs the draft, renames it and closes it. It is durable after store_sync. */
int draft_publish(struct store *store, struct draft *draft, struct store_key key,
		  struct error *err);

/* Does nothing after draft_publish has succeeded. */
void draft_discard(struct store *store, struct draft *draft);

/* Tries again to remove the drafts that draft_discard could not. */
int store_remove_strays(struct store *store, struct error *err);
