/* A file set in memory, which a test loads from the samples or makes up, edits, and reads. */
#pragma once

#include "client/formats/formats.h"
#include "tests/unit/suite.h"

#include <jansson.h>

#define SAMPLE_FILES_MAX 64

/* A file is `bytes`, with `hole_bytes` that take no memory let in at `hole_at`. They are zeros, or
 * `hole_text` over and over. */
struct sample_file {
	char name[256];
	struct buffer bytes;
	uint64_t hole_at, hole_bytes;
	const char *hole_text;
};

struct sample {
	bool is_folder;
	uint32_t count;
	struct sample_file files[SAMPLE_FILES_MAX];

	/* Set by sample_read. */
	struct file listing[SAMPLE_FILES_MAX];
	struct file_set set;
	struct reading reading;
	uint64_t bytes_read;

	uint64_t read_budget_bytes; /* if set, reading more fails with EIO */
};

/* The samples' expected.json: each sample's tensors, by its path. */
json_t *sample_expectations(void);

/* A file or folder of the samples. */
struct sample *sample_load(const char *path);

/* One file, whose bytes are a string literal. */
#define sample_of(name, literal) sample_new(name, literal, sizeof(literal) - 1)
struct sample *sample_new(const char *name, const void *bytes, size_t size);
struct sample *sample_safetensors(const char *header, uint64_t data_bytes);
void sample_free(struct sample *sample);

/* The file of that name, which is added if there is none. */
struct sample_file *sample_file(struct sample *sample, const char *name);
void sample_remove(struct sample *sample, const char *name);
void sample_replace(struct sample *sample, const char *name, const char *old, const char *new);

/* Ends the file's bytes so far with a hole. */
void sample_hole(struct sample_file *file, const char *text, uint64_t size_bytes);

#define PUT(buffer, literal) buffer_put(buffer, literal, sizeof(literal) - 1)

/* Moves every file into a subfolder. */
void sample_nest(struct sample *sample, const char *folder);

/* Reads, and on success checks every promise that formats.h makes of a reading. */
int sample_try_read(struct sample *sample, struct error *err);
const struct reading *sample_read(struct sample *sample);

/* Reads the start of every blob and verifies every checksum. Each succeeds or is called damage. */
void sample_read_blobs(struct sample *sample);

/* Of the first document. */
struct node *sample_node(struct sample *sample, const char *key);

/* Row-major and little-endian. Fails if an element cannot be read or is in no piece. */
int sample_elements(struct sample *sample, const struct tensor *tensor, struct buffer *out,
		    struct error *err);

/* Reads, and asserts that there is exactly one problem, of that kind and with those words. */
const struct problem *sample_problem(struct sample *sample, const char *kind, const char *words);

/* The same, and that there is no document. Frees the sample. */
void sample_refused(struct sample *sample, const char *kind, const char *words);
