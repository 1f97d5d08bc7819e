/* The command table. */
#include "client/cli/command.h"

extern const struct command put_command, get_command, ls_command, tag_command, rm_command;
extern const struct command policy_command, prune_command, gc_command, verify_command;
extern const struct command compact_command, status_command, sql_command, stop_command;
extern const struct command show_command, du_command, cat_command, diff_command, doctor_command;
extern const struct command edit_command, export_command, push_command, pull_command,
	mirror_command;
extern const struct command average_command, report_command;
extern const struct command mount_command, annotate_command, cp_command, mv_command;

/* clang-format off */
const struct command *const commands[] = {
	&put_command,
	&get_command,
	&mount_command,
	&ls_command,
	&show_command,
	&du_command,
	&cat_command,
	&diff_command,
	&doctor_command,
	&edit_command,
	&export_command,
	&average_command,
	&push_command,
	&pull_command,
	&mirror_command,
	&tag_command,
	&annotate_command,
	&cp_command,
	&mv_command,
	&rm_command,
	&policy_command,
	&prune_command,
	&gc_command,
	&compact_command,
	&verify_command,
	&status_command,
	&sql_command,
	&report_command,
	&stop_command,
	NULL,
};
/* clang-format on */
