EXTRA_PROGRAMS = ckpt
ckpt_SOURCES = \
	client/cli/command.h client/cli/commands.c \
	client/cli/output.h \
	client/cli/progress_bar.h \
	client/cli/request.h \
	client/cli/table.h \
	client/cli/text.h
ckpt_LDADD = client/lib/libclient.la client/formats/libformats.la proto/libproto.la \
	$(JANSSON_LIBS) -lm
