/* Joins the trees of a checkpoint's parts into one: their union by key, or by index in a list. The
 * shards of a tensor become its pieces. A scalar, or a tensor that is whole, comes from the lowest
 * rank that has it, and None gives way to anything else. A node with a CKPT_PER_RANK_NOTE is not
 * merged with those of other ranks. */
#pragma once

#include "proto/tree.h"

#define JOIN_ALL UINT32_MAX

/* `roots` are in order of rank, their pieces index one array of blobs, and they are taken apart.
 * Some may be NULL. Unless `as_rank` is JOIN_ALL, the result is that rank's tree, and the others
 * only add pieces to its tensors.
 * Ranks that disagree on what a key is, or on a tensor's dtype or shape, are ERROR_INVALID. */
int trees_join(struct node *const *roots, uint32_t count, uint32_t as_rank, struct arena *arena,
	       struct node **joined, struct error *err);
