/* Where credentials come from, in two steps. credential_chain.c picks a *source* by the settings
 * alone, and credential_fetch.c asks that source for *keys*. Both are JSON objects, so that they
 * can be compared, and shared between threads. Neither changes once it is made.
 *
 * AWS's own library, aws-c-auth, would bring seven libraries with a second HTTP and TLS stack and
 * an event loop, none of which Debian 12 packages. The requests are few, so they use http.h.
 *
 * A source has an "origin", for messages, and a "kind" with its own fields:
 *   keys       id, secret, token
 *   process    command: the words of a command line
 *   role       form: STS's parameters; url, region; and either token_file or source
 *   container  url, token_file, token
 *   instance   url, timeout_s, attempts, needs_token; absent: what to say if it has no keys
 * Keys have an "id", a "secret" and an "origin", and if temporary a "token" and "expires_s". */
#pragma once

#include "client/remote/s3/http.h"

#define CREDENTIAL_BYTES_MAX (64 << 10) /* of a token, or of a program's output */

/* Reads the variables and the shared files, and reaches nothing else. `region` is that of STS. */
int credential_source_find(const char *region, bool skips_environment_keys, json_t **source,
			   struct error *err);

struct credential_fetch {
	struct http *http;
	struct deadline deadline;
	int attempts; /* of each request */
};

/* ERROR_DENIED if the source refuses, and ERROR_UNREACHABLE if it may do better later. */
int credential_fetch(const struct credential_fetch *fetch, const json_t *source, json_t **keys,
		     struct error *err);

/* Runs an array of words as a command, and appends what it prints to each stream. Gives its exit
 * status, or a negative errno if it did not start or did not end. */
int credential_process_run(const json_t *command, struct deadline deadline, struct buffer *output,
			   struct buffer *complaints, struct error *err);

/* Blanks out the keys in a server's message, since some servers repeat the request. */
void keys_hide(const json_t *keys, struct buffer *text);

/* Sets a field, unless `text` is NULL. A path or a secret need not be UTF-8. */
static inline void credential_field_set(json_t *object, const char *name, const char *text)
{
	if (text)
		json_object_set_new_nocheck(object, name, json_string_nocheck(text));
}
