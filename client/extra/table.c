/* The table through which libckpt calls libckpt-extra. client/lib/core/extra.h explains it. */
#include "client/files/get.h"
#include "client/files/source_backend.h"
#include "client/inspect/api.h"
#include "client/mirror/hooks.h"

const struct extra ckpt__extra = {
	.parts_open_remote = parts_open_remote,
	.source_open_stored_files = source_open_stored_files,
	.get_folder = get_folder,
	.inspect_open = inspect_open,
	.inspect_keys = inspect_keys,
	.inspect_lookup = inspect_lookup,
	.mirror_before_save = mirror_before_save,
	.mirror_after_save = mirror_after_save,
	.mirror_open = mirror_open,
	.mirror_list = mirror_list,
	.mirror_change = mirror_change,
	.mirror_wait = mirror_wait,
	.mirror_notice = mirror_notice,
	.mirror_free = mirror_free,
	.ckpt_put = ckpt_put,
	.ckpt_inspect = ckpt_inspect,
	.ckpt_annotate = ckpt_annotate,
	.ckpt_look = ckpt_look,
	.ckpt_choose = ckpt_choose,
	.ckpt_follow_open = ckpt_follow_open,
	.ckpt_follow_next = ckpt_follow_next,
	.ckpt_follow_close = ckpt_follow_close,
	.ckpt_push_parts = ckpt_push_parts,
	.ckpt_push_commit = ckpt_push_commit,
	.ckpt_push = ckpt_push,
	.ckpt_pull = ckpt_pull,
	.ckpt_remote_list = ckpt_remote_list,
	.ckpt_remote_prune = ckpt_remote_prune,
	.ckpt_remote_tag = ckpt_remote_tag,
	.ckpt_remote_untag = ckpt_remote_untag,
	.ckpt_remote_remove = ckpt_remote_remove,
};

/* Whatever has this file linked in has nothing to load. */
int extra_load(const struct extra **extra, struct error *err)
{
	(void)err;
	*extra = &ckpt__extra;
	return 0;
}
