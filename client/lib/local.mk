# libckpt, the protocol's client. libclient.la has its code, for ckpt and the tests to link too.
noinst_LTLIBRARIES += client/lib/libclient.la
client_lib_libclient_la_CPPFLAGS = $(AM_CPPFLAGS) -DBINDIR='"$(bindir)"'
client_lib_libclient_la_LIBADD = client/tensor/libtensor.la $(JANSSON_LIBS) $(XXHASH_LIBS) -ldl
client_lib_libclient_la_SOURCES = \
	client/lib/core/api.c client/lib/core/api.h \
	client/lib/core/channel.c client/lib/core/channel.h \
	client/lib/core/client.c client/lib/core/client.h \
	client/lib/core/connection.c client/lib/core/connection.h \
	client/lib/core/default_store.c client/lib/core/default_store.h \
	client/lib/core/extra.h \
	client/lib/core/info.c client/lib/core/info.h \
	client/lib/core/keys.c \
	client/lib/core/launch.c client/lib/core/launch.h \
	client/lib/core/lineage.c client/lib/core/lineage.h \
	client/lib/core/list.c \
	client/lib/core/origin.c client/lib/core/origin.h \
	client/lib/core/place.c client/lib/core/place.h \
	client/lib/core/process.c client/lib/core/process.h \
	client/lib/core/settings.c client/lib/core/settings.h \
	client/lib/core/start.c client/lib/core/start.h \
	client/lib/core/whereabouts.c client/lib/core/whereabouts.h \
	client/lib/core/window.c client/lib/core/window.h \
	client/lib/read/checkpoint.c \
	client/lib/read/parts.c client/lib/read/parts.h \
	client/lib/read/parts_daemon.c \
	client/lib/read/pin.c client/lib/read/pin.h \
	client/lib/read/restore.c client/lib/read/restore.h \
	client/lib/read/scatter.c client/lib/read/scatter.h \
	client/lib/read/source.c client/lib/read/source.h \
	client/lib/read/source_stored.c client/lib/read/source_stored.h \
	client/lib/save/describe.c \
	client/lib/save/ranks.c \
	client/lib/save/save.c client/lib/save/save.h \
	client/lib/save/save_handle.c client/lib/save/save_handle.h \
	client/lib/save/saver.c client/lib/save/saver.h \
	client/lib/save/state.c client/lib/save/state.h \
	client/lib/save/state_array.c \
	client/lib/save/state_attach.c \
	client/lib/save/state_digest.c \
	client/lib/save/state_save.c \
	client/lib/save/submission.c client/lib/save/submission.h

include_HEADERS = client/include/ckpt.h
noinst_HEADERS = client/include/ckpt_private.h

# nodelete: the library's threads and fork handlers must outlive a dlclose.
# Bsymbolic-functions: its calls to the functions that it exports stay direct.
lib_LTLIBRARIES += libckpt.la
libckpt_la_SOURCES = client/lib/core/extra.c
libckpt_la_LIBADD = client/lib/libclient.la proto/libproto.la
libckpt_la_LDFLAGS = -version-info 0:0:0 -Wl,-z,nodelete -Wl,-Bsymbolic-functions $(NO_UNDEFINED) \
	-Wl,--version-script=$(srcdir)/client/lib/libckpt.map
EXTRA_libckpt_la_DEPENDENCIES = client/lib/libckpt.map

pkgconfigdir = $(libdir)/pkgconfig
nodist_pkgconfig_DATA = ckpt.pc
# `make install prefix=DIR` changes no file, so the text is compared each time.
.PHONY: check-prefix
ckpt.pc: client/lib/ckpt.pc.in check-prefix
	$(AM_V_at)text=$$($(SED) -e 's|[@]prefix@|$(prefix)|' -e 's|[@]libdir@|$(libdir)|' \
		-e 's|[@]includedir@|$(includedir)|' -e 's|[@]VERSION@|$(VERSION)|' \
		-e 's|dir=$(prefix)/|dir=$${prefix}/|' $(srcdir)/client/lib/ckpt.pc.in) && \
	{ test "$$text" = "$$(cat $@ 2>/dev/null)" || printf '%s\n' "$$text" >$@; }

CLEANFILES += ckpt.pc
dist_man_MANS += docs/man/libckpt.3
EXTRA_DIST += client/lib/ckpt.pc.in client/lib/libckpt.map
