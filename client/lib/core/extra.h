/* The one way from libckpt up into libckpt-extra, the library of files, formats and remotes.
 *
 * libckpt-extra needs zlib, OpenSSL and curl, which a trainer that saves trees does not. So no
 * program links it: libckpt loads it at the first call that needs it. */
#pragma once

#include "client/lib/core/client.h"
#include "client/lib/read/source_stored.h"

struct get_result;
struct mirror_session;

/* client/extra/table.c fills each member with the function of the same name. */
struct extra {
	int (*parts_open_remote)(ckpt_client *client, const struct source_ref *ref,
				 struct deadline deadline, struct parts **parts, struct error *err);
	int (*source_open_stored_files)(struct stored *stored, struct source **source,
					struct error *err);
	int (*get_folder)(struct source *source, const char *folder,
			  const struct ckpt_get_options *options, struct progress progress,
			  struct get_result *result, struct error *err);
	int (*inspect_open)(ckpt_client *client, const char *src, struct source **source,
			    struct error *err);
	int (*inspect_keys)(struct source *source, char **json, struct error *err);
	int (*inspect_lookup)(struct source *source, const char *key, const ckpt_node **node,
			      const ckpt_node **tree, struct error *err);

	/* For a client with a mirror. The first chooses the generation of a job's first save, and
	 * adds the mirror's newest checkpoint to its description. With no description, it only
	 * moves the store's ids above the mirror's. The second sees that the save will be copied.
	 */
	int (*mirror_before_save)(ckpt_client *client, const char *run, json_t *description,
				  bool is_guest, struct error *err);
	void (*mirror_after_save)(ckpt_client *client, const char *run, int64_t id, bool is_guest);

	/* As source_open_stored, from the store or the mirror. If it reads the latter, `spoilt`
	 * gets an array, to which the reader adds the UUID, under the process's lock, if it meets
	 * damage. */
	int (*mirror_open)(ckpt_client *client, struct source_ref *ref, const char *keep_best,
			   struct deadline deadline, struct source **source, json_t **spoilt,
			   struct error *err);

	/* As the daemon's "list", and its "tag" and "remove", for both places. */
	int (*mirror_list)(ckpt_client *client, const char *run, struct deadline deadline,
			   json_t **items, struct error *err);
	int (*mirror_change)(ckpt_client *client, json_t *request, struct deadline deadline,
			     struct error *err);

	/* As ckpt_mirror_wait and ckpt_mirror_notice. */
	int (*mirror_wait)(ckpt_client *client, const struct ckpt_mirror_options *options,
			   int64_t timeout_ms);
	int (*mirror_notice)(ckpt_client *client);
	void (*mirror_free)(struct mirror_session *first);

	/* Public functions that libckpt only passes on. */
	__typeof__(ckpt_put) *ckpt_put;
	__typeof__(ckpt_inspect) *ckpt_inspect;
	__typeof__(ckpt_annotate) *ckpt_annotate;
	__typeof__(ckpt_look) *ckpt_look;
	__typeof__(ckpt_choose) *ckpt_choose;
	__typeof__(ckpt_follow_open) *ckpt_follow_open;
	__typeof__(ckpt_follow_next) *ckpt_follow_next;
	__typeof__(ckpt_follow_close) *ckpt_follow_close;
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

/* Likewise for a client with a mirror. For any other it gives NULL, and loads nothing. */
static inline int extra_for_mirror(const ckpt_client *client, const struct extra **extra,
				   struct error *err)
{
	*extra = NULL;
	return client_mirror(client) ? extra_load(extra, err) : 0;
}
