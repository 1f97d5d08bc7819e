/* Folds repeated layers: siblings whose names differ only in a number, and whose subtrees have the
 * same names, dtypes and shapes. */
#pragma once

#include "client/inspect/outline.h"

/* The first of each group is renamed ("{0..79}", "block_{1,3,5}") and stands for the others. */
int fold_outline(struct row *root, struct arena *arena, struct error *err);
