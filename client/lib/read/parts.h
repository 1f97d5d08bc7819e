/* A checkpoint has one part for each rank that saved it. This is the interface through which a
 * source reads them, whether from the daemon (parts_daemon.c) or from a remote. One thread uses
 * it at a time. */
#pragma once

#include "client/lib/read/source.h"

struct stream_read {
	uint64_t offset; /* in a part's stream */
	uint64_t size_bytes;
	void *out;
};

struct blob_facts {
	bool known;	    /* false on disk, and for a blob that is encoded inside a stored file */
	uint8_t digest[32]; /* equal digests mean equal bytes */
	uint64_t nan_count;
	uint64_t stored_bytes; /* what it takes in the store or, known or not, in its file */
	uint64_t own_bytes;    /* of those, what no other checkpoint shares */
};

struct parts;

struct parts_ops {
	/* Fills a zeroed layout, and appends a u64 count of NaNs for each of its blobs. */
	int (*layout)(struct parts *parts, uint32_t rank, struct layout *layout,
		      struct buffer *nan_counts, struct error *err);

	/* Sets the digest and the sizes of each of the part's blobs. */
	int (*usage)(struct parts *parts, uint32_t rank, struct blob_facts *facts, uint32_t count,
		     struct error *err);

	/* `reads` are sorted by offset, are not empty, and may overlap. */
	int (*read)(struct parts *parts, uint32_t rank, const struct stream_read *reads,
		    size_t count, struct error *err);
	void (*close)(struct parts *parts);
};

struct parts {
	const struct parts_ops *ops;
	json_t *info;	/* the checkpoint's description */
	uint32_t count; /* of ranks; those that parts_include names are all there */
	uint64_t bytes_read;

	/* Set by parts_choose. Zero means all parts, joined. */
	bool partial, has_store, as_rank;
	uint32_t rank;
};

/* Decides from `ref` which parts the reader uses. Call it once `info` and `count` are set. */
void parts_choose(struct parts *parts, const struct source_ref *ref);
bool parts_include(const struct parts *parts, uint32_t rank);

/* The lowest rank that is included and that `info` does not list; `count` if there is none. */
uint32_t parts_first_absent(const struct parts *parts);

/* Pins a checkpoint on a connection of its own, and finds it again if the daemon restarts. Only
 * if `ref` has a remote may the store lack parts. */
int parts_open_daemon(ckpt_client *client, const struct source_ref *ref, struct deadline deadline,
		      struct parts **parts, struct error *err);

/* For a `ref` with a remote. It is in libckpt-extra, so libckpt calls it through extra.h. */
int parts_open_remote(ckpt_client *client, const struct source_ref *ref, struct deadline deadline,
		      struct parts **parts, struct error *err);

/* Makes a source of the parts. The source owns `parts`, which a failure closes. */
int source_open_parts(struct parts *parts, struct source **source, struct error *err);
