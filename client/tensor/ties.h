/* Finds tied tensors: keys of a tree that name the very same elements, as the input and output
 * embeddings of a language model often do. */
#pragma once

#include "proto/tree.h"

struct ties {
	struct buffer tied; /* struct tie, by address */
};

/* Start with a zeroed struct, call ties_add for each tree, and then ties_find once. `blob_count`
 * is the number of blobs that the tensors' pieces index. */
void ties_add(struct ties *ties, const struct node *node);
int ties_find(struct ties *ties, uint32_t blob_count, struct error *err);
void ties_free(struct ties *ties);

/* A number that a tensor shares with exactly those that it is tied to, or 0 if there are none.
 * The numbers count up from 1. */
int64_t ties_get(const struct ties *ties, const struct tensor *tensor);
