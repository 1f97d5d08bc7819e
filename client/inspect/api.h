/* Inspection for the bindings: what libckpt passes on from the functions under "Inspecting" in
 * ckpt.h. */
#pragma once

#include "client/lib/read/source.h"

/* Opens a SRC and parses it. A saved folder appears as its files. */
int inspect_open(ckpt_client *client, const char *src, struct source **source, struct error *err);
int inspect_keys(struct source *source, char **json, struct error *err);
int inspect_lookup(struct source *source, const char *key, const ckpt_node **node,
		   const ckpt_node **tree, struct error *err);
