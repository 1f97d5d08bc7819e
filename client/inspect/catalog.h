/* A source's trees as one flat list of leaves, which is what the inspecting commands work on. */
#pragma once

#include "client/inspect/view.h"

/* See datum_is_leaf. A callable is a leaf too, and what it drags in follows it. */
struct leaf {
	const char *key;  /* within its document */
	const char *file; /* the document's name in a folder; NULL if there is nothing to choose */
	const char *tree; /* see catalog_tree_name */
	const struct document *document;
	const struct node *node;
	const struct tensor *tensor; /* or NULL */
	const struct leaf *tie;	     /* an earlier leaf that is the very same elements, or NULL */
};

/* A zeroed catalog is empty. */
struct catalog {
	struct source *source;
	struct arena arena;
	struct leaf *leaves; /* document by document, in the order of key_walk */
	size_t count;
	bool many_trees; /* the shards of a set count as one */
};

#define catalog_foreach(leaf, catalog)                                                             \
	for (const struct leaf *leaf = (catalog)->leaves;                                          \
	     (leaf) && (leaf) < (catalog)->leaves + (catalog)->count; (leaf)++)

/* Takes `source`, even on failure, and parses it. Accepts files that cannot be read. */
int catalog_read(struct source *source, struct catalog *catalog, struct error *err);

/* Fails if the source has no tree, or a file that is damaged or missing. Appends the message of
 * each lesser problem to `warnings`, as a `const char *` that the source owns. Unless `file` is
 * NULL, other files are ignored. Comparing or copying needs the stricter source_check_whole too. */
int catalog_check(const struct source *source, const char *file, struct buffer *warnings,
		  struct error *err);

/* Sets `what` to a description, as format_foreign does, if no reader took the file; else to NULL.
 */
int catalog_foreign_format(struct source *source, uint32_t file, const char **what,
			   struct error *err);
void catalog_close(struct catalog *catalog);

/* The document's name, or that of its set; "" if the source has one tree. */
const char *catalog_tree_name(const struct catalog *catalog, const struct document *document);

/* Whether it is a JSON file, such as the configuration beside the weights. */
bool document_is_json(const struct document *document);

bool document_is_folder(const struct document *document);

/* Whether the source has a document that is no JSON file. */
bool catalog_holds_state(const struct source *source);

/* As struct leaf has it. */
const char *catalog_file_name(const struct source *source, const struct document *document);

/* What the source says of the programs that wrote it, by name; NULL when memory runs out. */
json_t *catalog_versions(const struct catalog *catalog);
