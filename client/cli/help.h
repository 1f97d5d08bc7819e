/* --help, made from the command table. */
#pragma once

#include "client/cli/command.h"

/* Of one command, or with NULL of ckpt itself. */
int help_print(const struct command *command, struct error *err);
