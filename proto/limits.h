/* Every limit that the daemon and its clients share. docs/limits.md lists them for users. */
#pragma once

#include <stdint.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define TIB ((uint64_t)1 << 40)

#define RUN_NAME_BYTES_MAX 1024
#define LABEL_BYTES_MAX 256 /* a tag, a metric's name, a metadata key */
#define TAGS_MAX 256	    /* on one checkpoint */
#define METRICS_MAX 4096
#define RANKS_MAX 65536
#define GENERATION_MAX (1 << 22) /* jobs that have written one mirrored run */
#define CUTS_MAX 256		 /* rollbacks that a line remembers */
#define POLICY_ENTRIES_MAX 32	 /* keep-best rules, and thin rules */

#define REQUEST_JSON_BYTES_MAX MIB /* so also a checkpoint's metrics and metadata together */
#define REPLY_JSON_BYTES_MAX (64 * MIB)
#define FRAME_BODY_BYTES_MAX (256 * MIB)
#define LAYOUT_BYTES_MAX (224 * MIB) /* leaves room in a frame for the NaN counts */

#define PART_BYTES_MAX (16 * TIB)
#define BLOBS_MAX (1U << 21)
#define FILES_MAX (1U << 20)
#define FILE_NAME_BYTES_MAX 4095
#define TREE_NODES_MAX (1U << 24)
#define TREE_DEPTH_MAX 256
#define TENSOR_DIMS_MAX 64

#define CHUNK_ELEMENTS (256 * KIB)
#define CHUNK_ELEMENT_BYTES_MAX 16 /* wider elements are chunked as plain bytes */
#define CHUNK_BYTES_MAX (CHUNK_ELEMENTS * CHUNK_ELEMENT_BYTES_MAX)

/* Every client is granted this much staging, whatever is left of the budget. */
#define WINDOW_BYTES_MIN (2 * CHUNK_BYTES_MAX)

/* A smaller part is soon read from the disk, and is not kept in memory for a restart. */
#define KEPT_BYTES_MIN (64 * MIB)
#define READ_RANGES_MAX (1U << 20)
