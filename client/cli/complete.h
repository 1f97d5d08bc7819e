/* The shell completion behind `ckpt --complete LINE WORD`. It starts no daemon, evaluates nothing,
 * and says nothing when it fails. */
#pragma once

#include "client/cli/command.h"

/* `line` is the command line up to the cursor, and `word` the end of it that the shell will
 * replace. Prints the replacements, one a line, quoted for the shell. `call` is zeroed. */
int complete_line(struct invocation *call, const char *line, const char *word);
