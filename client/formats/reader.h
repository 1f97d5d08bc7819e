/* The interface that each format's reader implements. formats.c lists the readers and calls
 * them. */
#pragma once

#include "client/formats/scan.h"

#include <string.h>

#define PROBE_BYTES FORMAT_HEAD_BYTES

#define DCP_TITLE "PyTorch DCP"
#define ORBAX_TITLE "Orbax"

/* The name, size and first bytes of a file, from which its format is recognised. */
struct probe {
	const char *name; /* without its folder */
	uint64_t size_bytes;
	size_t head_bytes;
	uint8_t head[PROBE_BYTES + 1]; /* zeros after head_bytes */
};

enum match {
	MATCH_NO,
	MATCH_MAYBE, /* other files begin so too, so a failure is not reported */
	MATCH_YES,
};

struct reader {
	const char *format;
	const char *title; /* in messages */

	/* For a format that is a folder: whether a file of this name is the one that describes it.
	 * Such readers go first, and claim the files that belong to them. */
	bool (*describes_folder)(const char *name);

	/* For a format that is a file. */
	enum match (*recognize)(const struct probe *probe);

	/* Sets the document's root, or leaves it NULL if the file is not of this format after all.
	 * The name is the file's, unless the reader changes it. */
	int (*read)(struct scan *scan, uint32_t file, struct document *document);

	/* In place of `read`, for a format whose values can lie end to end in a file. Reads the
	 * value that `from` begins with, and gives its size. */
	struct node *(*read_value)(struct scan *scan, const struct storage *from, uint64_t *size);
};

extern const struct reader bson_reader, dcp_reader, dcp_safetensors_reader, equinox_reader,
	gguf_reader, json_reader, msgpack_reader, npy_reader, npz_reader, orbax_reader,
	pickle_reader, pt2_reader, safetensors_reader, torch_legacy_reader, torch_zip_reader;

#define probe_starts_with(probe, literal)                                                          \
	((probe)->head_bytes >= sizeof(literal) - 1 &&                                             \
	 memcmp((probe)->head, literal, sizeof(literal) - 1) == 0)

int probe_read(struct scan *scan, const struct storage *from, struct probe *probe);

/* Reports the signs of a save that did not finish, among the files that no reader claimed. */
int unfinished_report(struct scan *scan);

bool name_promises_checkpoint(const char *name);

/* As format_foreign, and also knows the formats that only a name gives away. */
const char *probe_foreign(const struct probe *probe);

/* Fails with a fault if a file that no reader took is not what its name says. */
int impostor_check(struct scan *scan, const struct probe *probe);

/* The index of a sharded model is read last: it marks the shards' documents. */
bool name_is_shard_index(const char *name);
int shard_index_read(struct scan *scan, uint32_t file);

/* Reports the shards that are absent where there is no index, and only names tell their count. */
int shard_names_check(struct scan *scan);

/* Checks the ranks of the DeepSpeed checkpoints among the documents, which are sorted by name, and
 * appends the joined weights of each. */
int zero_join(struct scan *scan);
