/* Parses a command line. Options stand anywhere, even before the command, until "--". */
#pragma once

#include "client/cli/command.h"

extern const struct option_spec global_options[], policy_options[];

/* NULL if there is none of that name. */
const struct command *command_find(const char *name);

/* For an unknown command: ERROR_INVALID, with the likeliest one that was meant. */
int command_unknown(const char *name, struct error *err);

/* Gives a command's options and then the global ones, by index; NULL past the last. With a NULL
 * command, gives only the global ones. */
const struct option_spec *command_option_at(const struct command *command, size_t index);

/* Fills a zeroed invocation, which points into `words`. Without a command, or with "help" in its
 * place, `command` stays NULL and the operands are what follows. Does not count the operands. */
int arguments_parse(char *const *words, size_t count, struct invocation *call, struct error *err);

/* A run may be written @USER/RUN, as `ls --names` writes another user's. This rewrites such names
 * to RUN with --owner USER, so that no command has to know the form. */
int arguments_take_owner(struct invocation *call, struct error *err);

/* The rest of a command's usage from its operand `index` on, such as "REF DIR"; the last operand
 * may repeat. */
const char *operand_kind(const struct command *command, size_t index);
