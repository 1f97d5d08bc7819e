/* Writes a source out as files. No file is half-written under its final name, none is replaced
 * unasked, and none is outside the target. Each is durable on return. */
#pragma once

#include "client/lib/read/source.h"

struct get_result {
	uint64_t file_count;
	uint64_t tensor_count; /* when a tree was written */
	uint64_t size_bytes;
	uint64_t renamed_count; /* tensors whose name got "#2", since their key was taken */
	uint64_t untyped_count; /* tensors written as bytes, since safetensors lacks their dtype */
};

/* Files as they were put, or as an adapter saved them; any other tree as tensors.safetensors and
 * tree.json. */
int get_folder(struct source *source, const char *folder, const struct ckpt_get_options *options,
	       struct progress progress, struct get_result *result, struct error *err);
