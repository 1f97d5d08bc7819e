/* Restores tensors into the arrays that a caller of the C API describes. */
#pragma once

#include "client/lib/read/source.h"

/* As ckpt_read_many. The nodes are under `root`, which names them in messages. */
int restore_arrays(struct source *source, struct node *root, const ckpt_node *const *nodes,
		   const struct ckpt_tensor *arrays, size_t count, bool check_only,
		   struct error *err);
