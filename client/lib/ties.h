/* Which tensors of a tree are the very same elements. */
#pragma once

#include "proto/tree.h"

struct ties {
	struct buffer tied; /* struct tie, by address */
};

/* Fills zeroed ties. The tree's pieces index `blob_count` blobs. */
int ties_find(struct ties *ties, const struct node *root, uint32_t blob_count, struct error *err);
void ties_free(struct ties *ties);

/* A number that a tensor shares with exactly those that it is tied to, or 0 if there are none. */
int64_t ties_get(const struct ties *ties, const struct tensor *tensor);
