/* The one way from libckpt up into libckpt-extra, the library of files, formats and remotes.
 *
 * libckpt-extra needs zlib, OpenSSL and curl, which a trainer that saves trees does not. So no
 * program links it: libckpt loads it at the first call that needs it. */
#pragma once

#include "client/lib/read/source_stored.h"

struct get_result;

/* client/extra/table.c fills each member with the function of the same name. */
struct extra {
	int (*parts_open_remote)(ckpt_client *client, const struct source_ref *ref,
				 struct deadline deadline, struct parts **parts, struct error *err);
	int (*source_open_stored_files)(struct stored *stored, struct source **source,
					struct error *err);
	int (*get_folder)(struct source *source, const char *folder,
			  const struct ckpt_get_options *options, struct progress progress,
			  struct get_result *result, struct error *err);

	/* Public functions that libckpt only passes on. */
	__typeof__(ckpt_put) *ckpt_put;
	__typeof__(ckpt_push_parts) *ckpt_push_parts;
	__typeof__(ckpt_push_commit) *ckpt_push_commit;
	__typeof__(ckpt_push) *ckpt_push;
	__typeof__(ckpt_pull) *ckpt_pull;
	__typeof__(ckpt_remote_list) *ckpt_remote_list;
	__typeof__(ckpt_remote_prune) *ckpt_remote_prune;
	__typeof__(ckpt_remote_tag) *ckpt_remote_tag;
	__typeof__(ckpt_remote_untag) *ckpt_remote_untag;
	__typeof__(ckpt_remote_remove) *ckpt_remote_remove;
};

/* The only symbol that libckpt-extra exports. */
extern const struct extra ckpt__extra;

/* Gives the table, or ERROR_UNSUPPORTED if the library cannot be loaded. In a program that links
 * the whole client statically, such as ckpt, it cannot fail. */
int extra_load(const struct extra **extra, struct error *err);
