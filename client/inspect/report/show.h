/* Lists what a checkpoint holds, without reading any tensor. outline.h gives the same as a tree. */
#pragma once

#include "client/inspect/catalog.h"

/* Gives {source, documents, versions, tensors, values, checkpoint, bytes_read}, with an entry in
 * `tensors` or `values` for each leaf. NULL if memory runs out. */
json_t *show_report(const struct catalog *catalog);
