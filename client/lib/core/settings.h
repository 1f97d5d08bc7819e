/* A client's options, completed from the environment and the defaults. */
#pragma once

#include "client/lib/core/api.h"
#include "proto/arena.h"

struct settings {
	struct arena arena; /* owns the strings */

	/* Exactly one of `socket` and `store` is set. Paths are absolute, so that they outlast a
	 * change of directory. */
	struct ckpt_client_options options;
	const char *socket_path; /* `socket`, or the one in `store` */

	/* Why there is no default store; then neither is set. Only a connection fails for it, since
	 * some calls, such as listing a remote, need no daemon. */
	struct error refusal;
	struct error doubt; /* why the default store may be wiped */

	/* The user's default store, if it exists and the system service was chosen over it. */
	const char *hidden_store;
};

/* Fills zeroed settings, which need settings_free whatever the result. `given` may be NULL. */
int settings_resolve(const struct ckpt_client_options *given, struct settings *settings,
		     struct error *err);
void settings_free(struct settings *settings);
