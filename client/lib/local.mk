# libclient.la is the whole client. ckpt links it as it is; libckpt exports its ckpt_* functions.
noinst_LTLIBRARIES += client/lib/libclient.la
client_lib_libclient_la_CPPFLAGS = $(AM_CPPFLAGS) -DBINDIR='"$(bindir)"'
client_lib_libclient_la_LIBADD = $(JANSSON_LIBS) $(XXHASH_LIBS) -ldl
client_lib_libclient_la_SOURCES = \
	client/lib/api.c client/lib/api.h \
	client/lib/channel.c client/lib/channel.h \
	client/lib/client.c client/lib/client.h \
	client/lib/connection.c client/lib/connection.h \
	client/lib/cuda.c client/lib/cuda.h \
	client/lib/describe.c \
	client/lib/info.c client/lib/info.h \
	client/lib/launch.c client/lib/launch.h \
	client/lib/lineage.c client/lib/lineage.h \
	client/lib/list.c \
	client/lib/origin.c client/lib/origin.h \
	client/lib/parallel.c client/lib/parallel.h \
	client/lib/process.c client/lib/process.h \
	client/lib/save.c client/lib/save.h \
	client/lib/save_handle.c client/lib/save_handle.h \
	client/lib/saver.c client/lib/saver.h \
	client/lib/settings.c client/lib/settings.h \
	client/lib/start.c client/lib/start.h \
	client/lib/state.c client/lib/state.h \
	client/lib/state_array.c client/lib/state_attach.c client/lib/state_save.c \
	client/lib/strided.c client/lib/strided.h \
	client/lib/transfer.c client/lib/transfer.h \
	client/lib/window.c client/lib/window.h

# Sources and restoring.
client_lib_libclient_la_SOURCES += \
	client/lib/block_cache.c client/lib/block_cache.h \
	client/lib/checkpoint.c \
	client/lib/coverage.c client/lib/coverage.h \
	client/lib/inventory.c client/lib/inventory.h \
	client/lib/inventory_reader.c client/lib/inventory_reader.h \
	client/lib/join.c client/lib/join.h \
	client/lib/parts.c client/lib/parts.h client/lib/parts_daemon.c \
	client/lib/pin.c client/lib/pin.h \
	client/lib/restore.c client/lib/restore.h \
	client/lib/scatter.c client/lib/scatter.h \
	client/lib/source.c client/lib/source.h client/lib/source_backend.h \
	client/lib/source_disk.c client/lib/source_stored.c \
	client/lib/tensor_read.c client/lib/tensor_read.h client/lib/tensor_stream.c \
	client/lib/ties.c client/lib/ties.h

# Put and get.
client_lib_libclient_la_SOURCES += \
	client/lib/draft.c client/lib/draft.h \
	client/lib/export.c client/lib/export.h \
	client/lib/folder.c client/lib/folder.h \
	client/lib/get.c client/lib/get.h \
	client/lib/precedence.c client/lib/precedence.h \
	client/lib/put.c client/lib/put.h \
	client/lib/recipe.c client/lib/recipe.h \
	client/lib/selection.c client/lib/selection.h \
	client/lib/step_name.c client/lib/step_name.h \
	client/lib/target.c client/lib/target.h \
	client/lib/tree_json.c client/lib/tree_json.h

# Many ranks.
client_lib_libclient_la_SOURCES += \
	client/lib/ranks.c client/lib/state_digest.c

# Remotes.
client_lib_libclient_la_SOURCES += \
	client/lib/courier.c client/lib/courier.h \
	client/lib/fetch.c client/lib/fetch.h \
	client/lib/lane.c client/lib/lane.h \
	client/lib/parts_remote.c client/lib/pull.c client/lib/push.c client/lib/remotes.c

include_HEADERS = client/lib/ckpt.h

# nodelete: the library's threads and fork handlers must outlive a dlclose.
lib_LTLIBRARIES += libckpt.la
libckpt_la_SOURCES =
libckpt_la_LIBADD = client/lib/libclient.la client/formats/libformats.la \
	client/remote/libremote.la proto/libproto.la
libckpt_la_LDFLAGS = -version-info 0:0:0 -Wl,-z,nodelete \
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
EXTRA_DIST += client/lib/example.c client/lib/ckpt.pc.in client/lib/libckpt.map
