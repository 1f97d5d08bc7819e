/* The steps by which formats.c gets one document from the readers. */
#pragma once

#include "client/formats/reader.h"

/* Each gives 1 if a reader made a document or a problem of the file, and 0 if none took it. The
 * first is for a file that describes its folder. The second asks only the readers that recognise
 * the file at least as well as `least`. */
int document_read_folder(struct scan *scan, uint32_t file);
int document_read_file(struct scan *scan, uint32_t file, const struct probe *probe,
		       enum match least);

/* Starts the counts that each document has of its own. `title` names its format in messages. */
void document_begin(struct scan *scan, const char *title);

/* Names each blob from `first` on after its first tensor, and adds up the size of the blobs that no
 * tensor uses. */
int document_place_blobs(struct scan *scan, struct node *root, size_t first, uint64_t *stray_bytes);

/* Adds a finished document to the scan. */
int document_keep(struct scan *scan, struct document *document);

/* The sizes of the scan's lists, so that what a failed attempt added can be taken back. */
struct watermark {
	size_t blobs, storages, checksums;
};

static inline struct watermark watermark_of(const struct scan *scan)
{
	return (struct watermark){ scan->blobs.size, scan->storages.size, scan->checksums.size };
}

static inline void watermark_restore(struct scan *scan, struct watermark mark)
{
	scan->blobs.size = mark.blobs;
	scan->storages.size = mark.storages;
	scan->checksums.size = mark.checksums;
}
