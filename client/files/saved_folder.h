/* A tree that stands for a training framework's files. An adapter saves one straight from memory,
 * and `get` writes the files that the framework would have written.
 *
 * The root is a dict by file name. A plain file is bytes or a uint8 tensor. Any other file is the
 * tree of what it holds, and has a recipe under its name in the root's "__files__". If the root has
 * "__file__" instead, the whole tree is the one file whose recipe is there.
 *
 * A recipe is a dict. Its "text" is the file without its tensors: bytes, or a uint8 tensor. Its
 * "holes" is a JSON array, in order of the offset in the text at which each hole is filled:
 *
 *	[offset, key, dtype, size_bytes]	the elements of the tensor with that key
 *	[offset, index]				the CRC-32 of the tensor in that earlier hole
 *
 * So nothing here knows a file format. Where the ranks saved different values, the lowest rank's
 * is taken. */
#pragma once

#include "client/files/segments.h"

struct saved_folder {
	struct arena arena;
	struct buffer files;   /* struct file, each folder before its contents */
	struct segments bytes; /* of all the files, end to end */
};

struct selection;

/* Whether the child of the root holds recipes, and so is no part of the state. */
bool saved_folder_is_recipes(const struct node *child);
bool saved_folder_is_recipe_key(const char *key); /* likewise for a dotted key below the root */
bool saved_folder_is_folder(const struct node *root);

/* If the child of the root is a plain file, gives its bytes or its tensor. Otherwise NULL. */
const struct node *saved_folder_plain(const struct node *child, const char **name,
				      uint64_t *size_bytes);

/* The source's documents. In a saved folder each file that is no plain one is a document, so that
 * its tensors get the keys that they would have if the folder had been put. If memory runs out,
 * gives NULL and a count that is not 0. */
const struct document *saved_folder_documents(const struct source *source, struct arena *arena,
					      uint32_t *count);

/* Makes those the source's own documents, together with the ones that the readers join from them,
 * such as ZeRO's weights. Leaves any other source as it is. */
int saved_folder_unfold(struct source *source, struct error *err);

/* Fills a zeroed folder with the selected files. Gives 1, or 0 if the tree stands for no files or
 * no longer fits its recipes, as after some of a file's keys were thinned. */
int saved_folder_open(struct saved_folder *folder, struct source *source,
		      struct selection *selection, struct error *err);
void saved_folder_close(struct saved_folder *folder);
