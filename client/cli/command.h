/* A command of ckpt: what it takes, what its help says, and the function that runs it. */
#pragma once

#include "proto/arena.h"
#include "proto/error.h"

#include <stdbool.h>
#include <stdint.h>

/* A command returns 0, this, or a negative errno, which main reports and turns into exit status 3
 * if it is ERROR_NOT_FOUND and 2 otherwise. */
#define COMMAND_FOUND 1

struct option_spec {
	const char *name;  /* without its dashes; NULL ends a list */
	const char *value; /* what the help calls the value, or NULL for a flag */
	const char *help;
	bool repeats; /* else a second value is a usage error */
};

struct invocation;

struct command {
	const char *name;
	const char *operands; /* "SRC KEY" */
	size_t operands_min, operands_max;
	const char *summary;		   /* one line, in lower case */
	const char *description;	   /* lines of at most 80 columns; may be NULL */
	const char *examples;		   /* likewise, each starting with "ckpt " */
	const struct option_spec *options; /* may be NULL */
	bool takes_policy;		   /* the POLICY options too */
	int (*run)(struct invocation *call, struct error *err);
};

/* In the order of the help; NULL ends it. */
extern const struct command *const commands[];

/* One command line, parsed. */
struct invocation {
	const struct command *command;
	const char **operands; /* NULL after the last */
	size_t operand_count;
	bool json; /* every command takes --json */

	struct given_option *options;
	size_t option_count;
	struct ckpt_client *client; /* see request_client */
	bool needs_no_store;	    /* --store may name one that is not there yet */
	struct arena arena;	    /* for whatever should last until the command ends */
};

bool option_given(const struct invocation *call, const char *name);

/* NULL if it was not given. */
const char *option_value(const struct invocation *call, const char *name);

/* Every value of an option that repeats, in order. */
const char *const *option_values(const struct invocation *call, const char *name, size_t *count);

/* A whole number from 0 up. Leaves `count` alone if the option was not given. */
int option_count(const struct invocation *call, const char *name, int64_t *count,
		 struct error *err);

/* A usage error if both were given. */
int options_exclusive(const struct invocation *call, const char *one, const char *other,
		      struct error *err);

/* Gives ERROR_INVALID, with a pointer to the command's help after the message. */
#define usage_error(call, err, ...)                                                                \
	(error_format(err, ERROR_INVALID, __VA_ARGS__), usage_hint(call, err), error_code(err))
void usage_hint(const struct invocation *call, struct error *err);
