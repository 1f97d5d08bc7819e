/* A scan is one pass of the readers over a set of files. It holds what they have built so far,
 * their budgets of memory and work, and the problems that they have found. Private to this folder.
 *
 * A function that fails, by a negative return or by NULL, has described the failure in `err`. If
 * the files are to blame, `fault` is set too, and the failure becomes a problem that the user sees.
 * Any other failure ends the scan. */
#pragma once

#include "client/formats/decoder.h"
#include "proto/limits.h"

/* docs/file-formats.md lists these for users. */
#define NESTING_MAX 200			/* leaves room below TREE_DEPTH_MAX to join documents */
#define METADATA_BYTES_MAX (256 * MIB)	/* one header, directory or index, once decompressed */
#define PARSED_BYTES_MAX (2 * GIB)	/* the memory of all trees; likewise of one pickle */
#define TEXT_BYTES_ALWAYS KIB		/* text this short is always loaded */
#define TEXT_BYTES_MAX MIB		/* longer text stays in its file, as a tensor */
#define TEXT_BYTES_TOTAL_MAX (16 * MIB) /* and so does any, once this much has been loaded */
#define PROBLEMS_MAX 1000

/* A parser that has met this many values first counts the rest, so that it can refuse a huge file
 * before building it. A fuzzer's inputs are short, so it gets a lower limit. */
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
#define UNCOUNTED_VALUES_MAX 32
#else
#define UNCOUNTED_VALUES_MAX (1U << 16)
#endif

#define NO_FILE UINT32_MAX

enum fault {
	FAULT_NONE,
	FAULT_TRUNCATED,
	FAULT_DAMAGED,
	FAULT_UNFINISHED,
	FAULT_LFS_POINTER,
	FAULT_HTML,
	FAULT_MISSING_FILE,
	FAULT_INCONSISTENT,
	FAULT_UNSUPPORTED,
	FAULT_TOO_LARGE,
};

struct budget {
	uint64_t reserve, shares_left; /* as they were when the document was begun */
	uint64_t start, share;	       /* of the document */
};

struct scan {
	const struct file_set *files;
	struct arena *arena; /* the reading's */
	struct buffer documents, blobs, storages, problems, checksums;
	bool *claimed; /* by file: a reader has accounted for it */
	uint64_t text_bytes;
	struct budget memory, work, inflation;
	uint64_t held_bytes, steps, inflated_bytes;

	/* The files [first, end) are being read: the caller's, or the members of one archive. */
	uint32_t first, end;
	uint32_t archive_depth;
	struct members *members;

	/* Of the document being read. */
	const char *title; /* its format, for messages */
	struct node *versions;
	uint64_t input_bytes;
	uint64_t node_count;
	uint32_t depth;
	bool surveyed; /* its values have been counted */

	enum fault fault;
	struct error *err;
};

/* These record a fault of the files. scan_fail gives a negative code, and scan_refuse gives
 * NULL. */
#define scan_fail(scan, kind, ...)                                                                 \
	((scan)->fault = (kind), error_set((scan)->err, ERROR_DAMAGED, __VA_ARGS__))
#define scan_refuse(scan, kind, ...) ((void)scan_fail(scan, kind, __VA_ARGS__), NULL)

/* The code of the failure that a NULL stood for. */
static inline int scan_failure(const struct scan *scan)
{
	return error_code(scan->err);
}

/* Returns `memory`. If that is NULL, it first records that memory ran out. */
void *scan_check_memory(struct scan *scan, void *memory);

/* Budgets: scan_budget.c. */

void scan_budget_open(struct scan *scan);

/* Closes the budget of the previous document, and opens that of the files [first, end). The
 * members of an archive all stay on the archive's budget. */
void scan_budget_turn(struct scan *scan, uint32_t first, uint32_t end);

/* The memory that the document may still take; scan_afford fails if `bytes` do not fit it. */
uint64_t scan_room(const struct scan *scan);
int scan_afford(struct scan *scan, uint64_t bytes);

/* Charges temporary memory to the budget, and adds it to `*held`. scan_release gives it back. */
int scan_hold(struct scan *scan, uint64_t bytes, uint64_t *held);
void scan_release(struct scan *scan, uint64_t held);

/* Makes room for array data that has to be kept in memory, however well it was compressed. */
void scan_grant(struct scan *scan, uint64_t bytes);

/* Counts work that may leave nothing in memory. A step is about that of one pickle opcode. */
int scan_work(struct scan *scan, uint64_t steps);

/* The bytes that an archive's members may still decompress to, and a charge against them. */
uint64_t scan_inflation_room(const struct scan *scan);
int scan_inflate(struct scan *scan, uint64_t bytes);

/* Problems: problem.c. */

/* Turns the pending fault into a problem and gives 0, so that reading goes on. Gives any other
 * `rc` back. A missing or truncated file is reported once. */
int scan_report(struct scan *scan, int rc, const char *file, const char *key, bool unreadable);

/* Reports a part of a file that may be sound but is left out of its tree; reading goes on. */
#define scan_unread(scan, file, ...)                                                               \
	scan_report(scan, scan_fail(scan, FAULT_UNSUPPORTED, __VA_ARGS__), scan_name(scan, file),  \
		    "", false)

/* Whether a problem names the file. */
bool scan_has_problem(const struct scan *scan, const char *file);

/* Checksums: checksum.c. Lists a CRC, with a copy of its name, for checksum_verify to check
 * later. */
int scan_checksum(struct scan *scan, struct checksum checksum);

/* Files: scan_files.c. A folder is named by its prefix: "" or "name/". */

const char *scan_name(const struct scan *scan, uint32_t file);
struct storage scan_whole_file(const struct scan *scan, uint32_t file);
const char *name_base(const char *name);
bool name_ends_with(const char *name, const char *suffix);

/* The prefix of the folder that holds a file. */
const char *scan_folder_of(struct scan *scan, uint32_t file);

/* A folder's prefix without its slash. */
const char *scan_folder_name(struct scan *scan, const char *folder);

/* The regular file of that name in a folder, or NO_FILE. */
uint32_t scan_find(const struct scan *scan, const char *folder, const char *name);

/* The entries under a folder, at any depth, are [*first, *end). */
void scan_folder_range(const struct scan *scan, const char *folder, uint32_t *first, uint32_t *end);

/* The document of that name, or NULL. The documents must have been sorted by name. */
struct document *scan_document(const struct scan *scan, const char *name);

/* Reads exactly `size` decoded bytes. */
int scan_read(struct scan *scan, const struct storage *from, uint64_t offset, void *out,
	      size_t size);

/* Counts the decoded bytes, and stops at `most`. */
int scan_measure(struct scan *scan, const struct storage *from, uint64_t most, uint64_t *size);

/* The size of all the decoded bytes; fails past METADATA_BYTES_MAX. */
int scan_size(struct scan *scan, const struct storage *from, uint64_t *size);

/* Appends all the decoded bytes, up to METADATA_BYTES_MAX. Compressed ones must fit the budget. */
int scan_load(struct scan *scan, const struct storage *from, struct buffer *out);

/* Reads up to `size` bytes, and blames the files for those that do not decode. Takes a NULL
 * `decoder` or `out` as a lack of memory. */
int scan_decode(struct scan *scan, struct decoder *decoder, uint64_t offset, void *out, size_t size,
		size_t *got);

/* Nodes and blobs: scan_nodes.c. */

struct element {
	const char *dtype; /* lives as long as the reading */
	uint32_t size;
	bool big_endian;
};

#define ELEMENT_BYTE ((struct element){ "uint8", 1, false })

struct shape {
	uint32_t dims;
	uint64_t sizes[TENSOR_DIMS_MAX];
};

/* scan_charge counts nodes against the document's limits. scan_expect only checks that they fit. */
int scan_charge(struct scan *scan, uint64_t nodes);
int scan_expect(struct scan *scan, uint64_t nodes);

int scan_check_dims(struct scan *scan, uint64_t dims);

/* Brackets every level of recursion; scan_ascend follows only a success. */
int scan_descend(struct scan *scan);
void scan_ascend(struct scan *scan);

struct node *scan_node(struct scan *scan, enum node_kind kind, const char *type);
struct node *scan_integer(struct scan *scan, enum node_kind kind, int64_t value);
struct node *scan_unsigned(struct scan *scan, uint64_t number);
struct node *scan_float(struct scan *scan, double value);
struct node *scan_text(struct scan *scan, enum node_kind kind, const void *bytes, size_t size);
struct node *scan_string(struct scan *scan, const char *text);
const char *scan_printf(struct scan *scan, const char *format, ...)
	__attribute__((format(printf, 2, 3)));

/* A string or bytes of `size` decoded bytes: loaded if short, else a tensor. */
struct node *scan_stored_text(struct scan *scan, enum node_kind kind, const struct storage *from,
			      uint64_t size);

/* Text or bytes as a uint8 tensor that stays in the file. `blob` is as for scan_array. */
struct node *scan_text_tensor(struct scan *scan, enum node_kind kind, const struct storage *from,
			      uint64_t size, uint32_t *blob);

/* These take a NULL node as a failure that has been described, so that calls can nest. */
int scan_append(struct scan *scan, struct node *parent, struct node *key, struct node *child);
int scan_put(struct scan *scan, struct node *parent, const char *key, struct node *child);
int scan_note(struct scan *scan, struct node *node, const char *key, struct node *value);
int scan_flag(struct scan *scan, struct node *node, const char *key);

/* Records the version of a program that wrote the file. The first value for a key stays. */
int scan_version(struct scan *scan, const char *key, const char *value);

/* Adds a blob, copying a storage that is in memory. It gets its key once the tree is finished. */
int scan_blob(struct scan *scan, struct element element, uint64_t size_bytes,
	      const struct storage *storage, uint32_t *blob);
const struct blob *scan_blob_at(const struct scan *scan, uint32_t blob);

/* The size of an array, or UINT64_MAX if no array can be that large. */
uint64_t shape_bytes(const struct shape *shape, uint32_t element_size);

/* The byte strides of a dense array. */
void shape_strides(const struct shape *shape, uint32_t element_size, bool column_major,
		   int64_t *strides);

struct node *scan_tensor(struct scan *scan, const char *type, struct element element,
			 const struct shape *shape, uint32_t piece_count);

/* Stands for a value of which nothing can be read. */
struct node *scan_lost(struct scan *scan);

struct array {
	const char *type;
	struct element element;
	struct shape shape;
	bool column_major;
};

/* Makes a tensor of a dense array that fills a storage. So that arrays can share a blob, `*blob`
 * remembers it as its index plus one, and starts as 0. `blob` may be NULL. */
struct node *scan_array(struct scan *scan, const struct array *array, const struct storage *storage,
			uint32_t *blob);
