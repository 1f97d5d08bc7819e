/* What a run's objects are called on a remote, and how they are framed. docs/remotes.md has the
 * format. */
#pragma once

#include "client/remote/remote.h"
#include "proto/buffer.h"
#include "proto/cursor.h"

#define RUN_FOLDER_BYTES 104
#define UUID_TEXT_BYTES 37

struct remote_run {
	struct remote *remote;
	const char *name; /* NULL where only the folder is known */
	char folder[RUN_FOLDER_BYTES];
};

int remote_run_init(struct remote_run *run, struct remote *remote, const char *name,
		    struct error *err);

/* False if no run's folder would be called that. */
bool remote_run_in_folder(struct remote_run *run, struct remote *remote, const char *folder);

struct object_key {
	char text[REMOTE_KEY_BYTES];
};

#define SECTION_OF_COMMITS "commits"
#define SECTION_OF_PARTS "parts"

/* With `name` "", the section as a folder. */
struct object_key object_key(const struct remote_run *run, const char *section, const char *name);
struct object_key commit_object_key(const struct remote_run *run, int64_t id);

/* Of one checkpoint, or with `id` 0 of all. */
int section_list(const struct remote_run *run, enum listing_of kind, const char *section,
		 int64_t id, json_t **entries, struct error *err);

/* The id that a name begins with, or 0. With a `suffix`, 0 unless the name ends in it. */
int64_t object_name_id(const char *name, const char *suffix);

/* No name is ever used twice, so a late deletion cannot hit a new upload. */
struct part_name {
	int64_t id;
	char uuid[UUID_TEXT_BYTES];
	uint32_t rank;
	uint64_t serial; /* its top 16 bits count the uploads of this part; the rest is random */
};

struct object_key part_name_text(const struct part_name *name);
bool part_name_parse(const char *text, struct part_name *name);
struct object_key notice_name(int64_t id, uint64_t nonce);

/* The required feature of a part that has sources, and of a commit that names such a part. */
#define FEATURE_SHARING 1U

/* Every object begins with a stamp: 8 bytes of magic, a version and required features. */
void remote_stamp_put(struct buffer *out, const char *magic, uint32_t features);
int remote_stamp_check(struct cursor *in, const char *magic, uint32_t *features, struct error *err);

enum document_flags {
	DOCUMENT_EXCLUSIVE = 1, /* as in struct upload */
	DOCUMENT_SHARES = 2,	/* it requires FEATURE_SHARING */
};

/* A document is a stamp, JSON, and the SHA-256 of both. */
int document_write(struct remote *remote, const char *key, const char *magic, const json_t *json,
		   unsigned flags, struct error *err);

/* -ENOENT if there is none. */
int document_read(struct remote *remote, const char *key, const char *magic, json_t **json,
		  struct error *err);

/* Bytes that fail a check are fetched this many times in all, since the fault may be the wire's. */
#define FETCH_TRIES 3
