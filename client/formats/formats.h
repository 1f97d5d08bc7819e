/* Readers of the files that frameworks write. They tell formats by content, read metadata only,
 * execute nothing, and do no I/O of their own, so they work alike on files on disk and in a store.
 * Every input is untrusted.
 *
 * The trees say what was saved. docs/file-formats.md has the rest; in short:
 *
 * Tensors. `type` is "torch.Tensor", "torch.nn.Parameter" (or a subclass's name), "torch.Storage",
 *   "numpy.ndarray", "numpy.generic" (a NumPy scalar, 0-d), "jax.Array", "Core.Array" (Julia), or
 *   NULL (safetensors). A Python scalar that Orbax stored as an array is 0-d, of type
 *   "builtins.int", "builtins.float", "builtins.bool" or "builtins.complex". Bytes or text too
 *   long to load are a uint8 vector of type "builtins.bytes" or "builtins.str". Notes: "device"
 *   ("cpu", "cuda:0"), "prng_impl" (JAX's random keys), and when true "requires_grad" and
 *   "weak_type". Tied tensors and views share a blob, never a `struct tensor`. Where a
 *   shard is lost there is a problem, and no piece; a value of which nothing is left is a 0-d
 *   tensor of dtype "lost" without pieces, so that reading it fails.
 * Containers. Python's own dict, list, tuple and set have no `type`; subclasses have theirs
 *   ("collections.OrderedDict", "collections.Counter", "torch.Size", "builtins.frozenset"). A
 *   state_dict's _metadata is notes["_metadata"]. A namedtuple or Julia struct whose file names no
 *   fields is a NODE_TUPLE with a type. Keys keep their kind; one that is a tensor or an object
 *   becomes its position, a NODE_INT.
 * Names. A NODE_STRING of type "torch.dtype" ("float32"), "numpy.dtype" ("float32") or
 *   "torch.device" ("cuda:0") stands for that value.
 * Objects. Any other instance is a NODE_OBJECT: its constructor's arguments under 0, 1, ..., then
 *   its fields (an "argparse.Namespace" has only fields, an enum only key 0). A torch.nn.Module has
 *   notes["module"] = true, and its parameters, buffers and submodules among its fields.
 * Code. A function or class is a NODE_CODE without children. A bound method has the type
 *   "OWNER'S CLASS.NAME", notes["bound"] = true, and its owner's fields as children. */
#pragma once

#include "client/tensor/document.h"

/* One file, or the files under a folder. Only each file's name, kind and size are used. */
struct file_set {
	bool is_folder;
	uint32_t count;
	const struct file *files; /* sorted by name, as strcmp does */

	/* Reads exactly `size` bytes that lie inside the file. Small reads are cheap. */
	int (*read)(void *context, uint32_t file, uint64_t offset, void *out, size_t size,
		    struct error *err);
	void *context;

	/* Leaves compressed archives shut, for a caller that only wants the raw storages. */
	bool raw_only;
};

enum storage_encoding {
	STORAGE_RAW, /* the file's bytes are the elements */
	STORAGE_DEFLATE,
	STORAGE_ZSTD,
	STORAGE_GZIP, /* or zlib's wrapper; only for the members of archives */
	STORAGE_LATIN1_IN_UTF8,
	STORAGE_MEMORY, /* decoded while reading metadata */
};

/* Where the bytes of a blob are. Raw storages of one file may overlap only in a hostile file. */
struct storage {
	enum storage_encoding encoding;
	uint32_t file; /* past the caller's files: a compressed member, which storage_read reads */
	uint64_t offset; /* in the file */
	uint64_t stored_bytes;
	uint64_t skip_bytes; /* of the decoded bytes, before the blob's first */

	/* If set, the stored bytes are here and not at `offset`: always for STORAGE_MEMORY, and for
	 * a compressed chunk that lay inside compressed metadata. Never for STORAGE_RAW. */
	const uint8_t *memory;
};

/* Something wrong with the files, or a part of them that is not in the trees. A reader accounts for
 * every byte: what it cannot read, it reports. Other files are still read. */
struct problem {
	const char *kind; /* "truncated", "damaged", "unfinished", "lfs-pointer", "html",
			     "missing-file", "inconsistent", "unsupported", "too-large" */
	const char *file;
	const char *key;     /* or "" */
	const char *message; /* the format, the place, the cause, and what to do */
	bool unreadable;     /* no document came of it */
};

/* A CRC that a file states of a zip member or a zarr chunk. Reading compares none of them. */
struct checksum {
	const char *name;	/* of the member or the chunk */
	struct storage storage; /* it covers the decoded bytes */
	uint32_t crc;
	bool is_crc32c;
	const char *file; /* the caller's file that holds it */
};

struct reading {
	struct arena arena; /* owns everything below */
	uint32_t document_count;
	struct document *documents;

	/* Pieces index both arrays, and lie inside their blob. A blob has the dtype of its
	 * elements (for big-endian ones, an unsigned type of that size) and its first key. */
	uint32_t blob_count;
	struct blob *blobs;
	struct storage *storages;

	uint32_t problem_count;
	struct problem *problems;

	uint32_t checksum_count;
	struct checksum *checksums;

	/* By file: it is a document, a part of one, an index of shards, or an archive of those. */
	bool *claimed;
	struct members *members; /* of archives; NULL if none was opened */
};

/* Fills a zeroed reading. A file of no known format gives neither a document nor a problem,
 * unless its name promises a checkpoint. An archive is opened, and a foreign format is named in a
 * problem, if the file has such a name or there is no other checkpoint. A model that is complete in
 * one file, such as a .gguf or a .nemo, is read only if no other file has tensors. Fails only if
 * `read` does, or memory. */
int formats_read(const struct file_set *files, struct reading *reading, struct error *err);
void reading_free(struct reading *reading);

/* The bytes of the caller's files that a blob takes; an estimate inside a compressed archive. */
uint64_t reading_stored_bytes(const struct reading *reading, uint32_t blob);

/* The joined weights of a DeepSpeed ZeRO folder are a document of format "deepspeed", which has
 * this name inside that folder. Its tensors view the blobs of the ranks' own documents. */
#define ZERO_WEIGHTS_NAME "fp32_weights"

/* For trees that stand for a folder's files and were never written as such. Fills a zeroed reading
 * with those documents, the joined ones that formats_read would add, and the problems of joining.
 * The reading has no blobs: all pieces index the caller's. */
int formats_join(const struct document *documents, uint32_t count, struct reading *reading,
		 struct error *err);

/* Reads all that a checksum covers. ERROR_DAMAGED if they differ; `*key` is then that of a tensor
 * in those bytes, or "". */
int checksum_verify(const struct file_set *files, const struct reading *reading,
		    const struct checksum *checksum, const char **key, struct error *err);

#define FORMAT_HEAD_BYTES 512

/* What a file that no reader opens is ("an HDF5 file"), by its first bytes and then zeros; or NULL.
 */
const char *format_foreign(const uint8_t head[FORMAT_HEAD_BYTES]);

/* How a safetensors header names a tensor's dtype ("F32"); NULL if the format has no such type. */
const char *safetensors_dtype_code(const struct tensor *tensor);

/* Reads ranges of blobs, whatever their encoding, in bounded memory. Ranges of one blob in
 * rising order cost one pass over it. One thread uses a reader at a time. */
struct storage_reader;

struct storage_reader *storage_reader_new(const struct file_set *files,
					  const struct reading *reading);
void storage_reader_free(struct storage_reader *reader);
int storage_read(struct storage_reader *reader, uint32_t blob, uint64_t offset, void *out,
		 size_t size, struct error *err);
