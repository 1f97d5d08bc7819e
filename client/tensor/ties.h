/* Which tensors of a tree are the very same elements. */
#pragma once

#include "proto/tree.h"

struct ties {
	struct buffer tied; /* struct tie, by address */
};

/* Zeroed ties are given the tensors at and below some nodes, and then find those that are tied.
 * Their pieces index `blob_count` blobs. */
void ties_add(struct ties *ties, const struct node *node);
int ties_find(struct ties *ties, uint32_t blob_count, struct error *err);
void ties_free(struct ties *ties);

/* A number that a tensor shares with exactly those that it is tied to, or 0 if there are none.
 * The numbers count up from 1. */
int64_t ties_get(const struct ties *ties, const struct tensor *tensor);
