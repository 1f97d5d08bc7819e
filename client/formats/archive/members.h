/* The members of the archives that a scan has opened. They are numbered on from the caller's files,
 * so every reader works on a member as it does on a file. A compressed member is read at random
 * through a decoder that keeps marks. The reading owns this, since its blobs may lie in members. */
#pragma once

#include "client/formats/scan.h"

/* Archives inside archives, as a zip in a tar in a gzip file. */
#define ARCHIVE_DEPTH_MAX 3

struct member {
	const char *name; /* lives as long as the reading */
	uint64_t size_bytes;
	struct storage place; /* in the archive */
	uint32_t crc;	      /* 0 if none is stated */
	uint32_t position;    /* in the archive's listing */
};

/* Appends members to the scan's files. `*first` is the number of the first. */
int members_add(struct scan *scan, const struct member *added, size_t count, uint32_t *first);

/* Ends the scan's use of the members. A storage inside an uncompressed member becomes a range of
 * the archive itself, so that it is stored and read as if it lay in any other file. */
void members_finish(struct scan *scan);

void members_free(struct members *members);

/* The caller's files and, if there are any, the members. */
const struct file_set *members_files(const struct members *members, const struct file_set *outer);

/* Gives the caller's file that holds a file, and scales `*bytes` of it to their share of that. */
uint32_t members_origin(const struct members *members, uint32_t file, uint64_t *bytes);
