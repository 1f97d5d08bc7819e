/* Opens the SRC operand of an inspecting command, and prints the warnings about it on stderr. */
#pragma once

#include "client/cli/request.h"
#include "client/inspect/catalog.h"

/* Opens and parses `src`. With `whole`, it also runs operand_check on every file. */
int operand_open(struct invocation *call, const char *src, bool whole, struct catalog *catalog,
		 struct error *err);

/* Runs catalog_check and prints its warnings. */
int operand_check(const struct source *source, const char *file, struct error *err);

/* Names the archives, HDF5 and GGUF files beside a checkpoint. They are no part of it, but may hold
 * tensors that the user expects it to have. */
int operand_note_foreign(struct source *source, struct error *err);

/* Prints the keys that lay beside a model's weights and were not taken, if there are any. */
void operand_print_left_out(const json_t *keys);
