bin_PROGRAMS += ckpt
ckpt_SOURCES = \
	client/cli/arguments.c client/cli/arguments.h \
	client/cli/command.h \
	client/cli/commands.c \
	client/cli/complete.c client/cli/complete.h \
	client/cli/field.h \
	client/cli/help.c client/cli/help.h \
	client/cli/json_write.c client/cli/json_write.h \
	client/cli/main.c \
	client/cli/output.c client/cli/output.h \
	client/cli/progress_bar.c client/cli/progress_bar.h \
	client/cli/request.c client/cli/request.h \
	client/cli/typo.c client/cli/typo.h \
	client/cli/table.c client/cli/table.h \
	client/cli/text.c client/cli/text.h \
	client/cli/commands/annotate.c \
	client/cli/commands/fork.c \
	client/cli/commands/get.c \
	client/cli/commands/listing.c client/cli/commands/listing.h \
	client/cli/commands/ls.c \
	client/cli/commands/mirror.c \
	client/cli/commands/mount.c \
	client/cli/commands/policy.c client/cli/commands/policy.h \
	client/cli/commands/prometheus.c client/cli/commands/prometheus.h \
	client/cli/commands/prune.c \
	client/cli/commands/push.c \
	client/cli/commands/put.c client/cli/commands/put.h \
	client/cli/commands/rm.c \
	client/cli/commands/selection.c client/cli/commands/selection.h \
	client/cli/commands/sql.c \
	client/cli/commands/status.c \
	client/cli/commands/tag.c \
	client/cli/commands/upkeep.c \
	client/cli/drain/drain.c client/cli/drain/drain.h \
	client/cli/drain/pull_all.c \
	client/cli/drain/push_all.c \
	client/cli/inspect/array.c client/cli/inspect/array.h \
	client/cli/inspect/average.c \
	client/cli/inspect/cat.c \
	client/cli/inspect/diff.c \
	client/cli/inspect/doctor.c \
	client/cli/inspect/du.c \
	client/cli/inspect/edit.c \
	client/cli/inspect/export.c \
	client/cli/inspect/operand.c client/cli/inspect/operand.h \
	client/cli/inspect/show.c \
	client/cli/report/html.c client/cli/report/html.h \
	client/cli/report/page.c client/cli/report/page.h \
	client/cli/report/plot.c client/cli/report/plot.h \
	client/cli/report/report.c
ckpt_LDADD = client/mount/libmount.la $(whole_client) $(JANSSON_LIBS) $(XXHASH_LIBS) -lm

bashcompletiondir = $(datadir)/bash-completion/completions
dist_bashcompletion_DATA = client/cli/completion/ckpt
dist_man_MANS += docs/man/ckpt.1
EXTRA_DIST += tests/command_line.py tests/terminal.py
