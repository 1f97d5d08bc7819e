/* The daemon's command line, and the configuration that it leads to. */
#pragma once

#include "daemon/config.h"

struct arguments {
	enum {
		ACTION_SERVE,
		ACTION_CHECK,
		ACTION_HELP,
		ACTION_VERSION
	} action;
	bool on_demand;
	int ready_fd; /* or -1 */
};

extern const char arguments_help[];

/* Options override the file, which is --config or else the store's own ckptd.conf. */
int arguments_parse(int count, char **words, struct arguments *arguments, struct config *config,
		    struct error *err);
