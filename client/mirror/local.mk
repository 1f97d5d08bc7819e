noinst_LTLIBRARIES += client/mirror/libmirror.la
client_mirror_libmirror_la_SOURCES = \
	client/mirror/act.c client/mirror/act.h \
	client/mirror/agent.c client/mirror/agent.h \
	client/mirror/annotate.c client/mirror/annotate.h \
	client/mirror/choose.c client/mirror/choose.h \
	client/mirror/follow.c client/mirror/follow.h \
	client/mirror/generation.c client/mirror/generation.h \
	client/mirror/hooks.h \
	client/mirror/merge.c client/mirror/merge.h \
	client/mirror/plan.c client/mirror/plan.h \
	client/mirror/reading.c \
	client/mirror/session.c client/mirror/session.h \
	client/mirror/view.c client/mirror/view.h \
	client/mirror/writing.c
