/* A remote as a plain store of objects: an S3 prefix or a folder. Keys are relative and made of
 * letters, digits and "-._~/". An object appears whole or not at all, and once a call has returned,
 * every other sees its effect. Any number of threads may share one remote. */
#pragma once

#include "proto/buffer.h"
#include "proto/deadline.h"
#include "proto/error.h"

#include <jansson.h>
#include <stddef.h>

#define REMOTE_THREADS 6	/* large transfers at once */
#define REMOTE_SMALL_THREADS 16 /* small requests at once */
#define REMOTE_KEY_BYTES 256

/* What a listing is of, and what its JSON object maps. */
enum listing_of {
	LIST_OBJECTS,	 /* name: size */
	LIST_FOLDERS,	 /* name: 0 */
	LIST_UNFINISHED, /* a token for `abandon`: the name that the object would have had */
};

struct span {
	const uint8_t *bytes;
	size_t size;
};

struct upload {
	uint64_t size_bytes;
	uint64_t step_bytes; /* the most to ask for at once, of bytes that are needed only once */
	bool exclusive;	     /* ERROR_CONFLICT if the key is taken, where the remote can tell */

	/* Gives 1 to `most` bytes from `offset` on, valid until that thread's next call. Each
	 * thread below REMOTE_THREADS is one thread's, and any bytes may be asked for again. */
	int (*view)(void *context, uint32_t thread, uint64_t offset, uint64_t most,
		    struct span *span, struct error *err);
	void (*sent)(void *context, uint64_t size_bytes); /* from any thread; may be NULL */
	void *context;
};

struct upload upload_of_buffer(struct buffer *buffer);

struct download {
	uint64_t offset;
	size_t most_bytes; /* above 0 */
	uint8_t *out;
	size_t size_bytes; /* the result: less than most_bytes only where the object ends */
};

struct remote;

struct remote_ops {
	/* Adds the entries directly in `folder`, which is "" or ends in '/', that start with
	 * `prefix`. A folder that does not exist has none. */
	int (*list)(struct remote *remote, enum listing_of kind, const char *folder,
		    const char *prefix, json_t *entries, struct error *err);

	/* -ENOENT if there is no such object. */
	int (*get)(struct remote *remote, const char *key, struct download *download,
		   struct error *err);

	/* Durable on success. -ESTALE if someone abandoned the upload meanwhile. */
	int (*put)(struct remote *remote, const char *key, const struct upload *upload,
		   struct error *err);

	/* These succeed if there is nothing to remove. */
	int (*remove)(struct remote *remote, const char *key, struct error *err);
	int (*abandon)(struct remote *remote, const char *key, const char *token,
		       struct error *err);

	/* Makes durable what a writer that died may have left merely visible. May be NULL. */
	int (*settle)(struct remote *remote, const char *folder, struct error *err);
	bool (*is_missing)(const struct remote *remote); /* may be NULL */
	void (*close)(struct remote *remote);
};

struct remote {
	const struct remote_ops *ops;
	char *address;		  /* as the user gave it, for messages */
	struct deadline deadline; /* of every call */

	/* If set, these keep the commits and the bundles of marks that have been read, for an owner
	 * who looks often and uses the remote on one thread. They are closed with the remote. */
	json_t *known_commits, *known_bundles;
};

/* Fails for what is neither an S3 prefix nor a folder, without repeating it. */
int remote_check_address(const char *address, struct error *err);

/* Reads settings, and reaches nothing yet. */
int remote_open(const char *address, struct deadline deadline, struct remote **remote,
		struct error *err);
void remote_close(struct remote *remote);

/* The `list` operation into a new object. */
int remote_list(struct remote *remote, enum listing_of kind, const char *folder, const char *prefix,
		json_t **entries, struct error *err);

/* Whether it is a folder that does not exist yet, and so looks empty. */
static inline bool remote_is_missing(const struct remote *remote)
{
	return remote->ops->is_missing && remote->ops->is_missing(remote);
}

static inline int remote_settle(struct remote *remote, const char *folder, struct error *err)
{
	return remote->ops->settle ? remote->ops->settle(remote, folder, err) : 0;
}

/* Whether a failure means that no other call to the remote would fare better for now. */
static inline bool remote_is_down(int rc)
{
	return rc == ERROR_UNREACHABLE || rc == ERROR_NO_REMOTE || rc == ERROR_DENIED ||
	       rc == ERROR_TIMEOUT;
}

int remote_timeout(const struct remote *remote, struct error *err);

/* For names that no other writer picks. */
int remote_nonce(uint64_t *nonce, struct error *err);

/* ---- For remote_open ---- */

int remote_folder_new(const char *path, struct remote **remote, struct error *err);
int remote_s3_new(const char *bucket_and_prefix, struct remote **remote, struct error *err);
