bin_PROGRAMS += ckpt
ckpt_SOURCES = \
	client/cli/arguments.c client/cli/arguments.h \
	client/cli/command.h \
	client/cli/commands.c \
	client/cli/complete.c client/cli/complete.h \
	client/cli/field.h \
	client/cli/get.c \
	client/cli/help.c client/cli/help.h \
	client/cli/json_write.c client/cli/json_write.h \
	client/cli/listing.c client/cli/listing.h \
	client/cli/ls.c \
	client/cli/main.c \
	client/cli/output.c client/cli/output.h \
	client/cli/policy.c client/cli/policy.h \
	client/cli/progress_bar.c client/cli/progress_bar.h \
	client/cli/prometheus.c client/cli/prometheus.h \
	client/cli/prune.c \
	client/cli/push.c \
	client/cli/put.c \
	client/cli/request.c client/cli/request.h \
	client/cli/rm.c \
	client/cli/selection.c client/cli/selection.h \
	client/cli/slip.c client/cli/slip.h \
	client/cli/sql.c \
	client/cli/status.c \
	client/cli/table.c client/cli/table.h \
	client/cli/tag.c \
	client/cli/text.c client/cli/text.h \
	client/cli/upkeep.c
ckpt_LDADD = client/lib/libclient.la client/formats/libformats.la client/remote/libremote.la \
	proto/libproto.la $(JANSSON_LIBS) -lm
include client/cli/inspect/local.mk

bashcompletiondir = $(datadir)/bash-completion/completions
dist_bashcompletion_DATA = client/cli/completion/ckpt
dist_man_MANS += docs/man/ckpt.1
EXTRA_DIST += tests/command_line.py tests/terminal.py
