/* --help, made from the command table. */
#pragma once

#include "client/cli/command.h"

/* Prints the help of one command, or with NULL that of ckpt itself. */
int help_print(const struct command *command, struct error *err);
