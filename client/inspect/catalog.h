/* A catalog lists the tensors and values of a source's trees as one flat array of leaves. Every
 * inspection starts from one. Nothing in this folder prints: each function gives data. */
#pragma once

#include "client/inspect/view.h"

/* Bounds the leaves of a catalog, and the rows of its outline. */
#define CATALOG_KEYS_MAX (1U << 22)

/* A node for which datum_is_leaf holds, a container of very many plain values, or a callable, which
 * is followed by the state it holds. */
struct leaf {
	const char *key;  /* within its document */
	const char *file; /* the document's name in a folder; NULL if there is nothing to choose */
	const char *tree; /* see catalog_tree_name */
	const struct document *document;
	const struct node *node;
	const struct tensor *tensor; /* or NULL */
	const struct leaf *tie;	     /* an earlier leaf that is the very same elements, or NULL */
	bool is_bulk;		     /* such a container */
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

/* Parses `source` and owns it from then on, even on failure. Unreadable files are no failure. */
int catalog_read(struct source *source, struct catalog *catalog, struct error *err);

/* The error for a source that has too many keys. */
int catalog_refuse_size(const struct source *source, struct error *err);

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

/* If the source is a tree that stands for a framework's files, reads those instead and gives 1. */
int catalog_as_files(struct catalog *catalog, struct error *err);

/* The name of a document's tree: its own, or that of its set of shards. "" if there is one tree. */
const char *catalog_tree_name(const struct catalog *catalog, const struct document *document);

/* Whether the document is a JSON file, such as the configuration beside the weights. */
bool document_is_json(const struct document *document);

bool document_is_folder(const struct document *document);

/* Whether the source has a document that is no JSON file. */
bool catalog_holds_state(const struct source *source);

/* The name by which a user picks the document out of a folder; NULL if there is no choice. */
const char *catalog_file_name(const struct source *source, const struct document *document);

/* The versions of the programs that wrote the source, by name; NULL if memory runs out. */
json_t *catalog_versions(const struct catalog *catalog);
