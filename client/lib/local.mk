# libclient.la is the whole client. ckpt links it as it is; libckpt exports its ckpt_* functions.
noinst_LTLIBRARIES += client/lib/libclient.la
client_lib_libclient_la_CPPFLAGS = $(AM_CPPFLAGS) -DBINDIR='"$(bindir)"'
client_lib_libclient_la_LIBADD = $(JANSSON_LIBS) $(XXHASH_LIBS) -ldl
client_lib_libclient_la_SOURCES = \
	client/lib/core/api.c client/lib/core/api.h \
	client/lib/core/channel.c client/lib/core/channel.h \
	client/lib/core/client.c client/lib/core/client.h \
	client/lib/core/connection.c client/lib/core/connection.h \
	client/lib/core/cuda.c client/lib/core/cuda.h \
	client/lib/core/info.c client/lib/core/info.h \
	client/lib/core/keys.c \
	client/lib/core/launch.c client/lib/core/launch.h \
	client/lib/core/lineage.c client/lib/core/lineage.h \
	client/lib/core/list.c \
	client/lib/core/origin.c client/lib/core/origin.h \
	client/lib/core/parallel.c client/lib/core/parallel.h \
	client/lib/core/process.c client/lib/core/process.h \
	client/lib/core/settings.c client/lib/core/settings.h \
	client/lib/core/start.c client/lib/core/start.h \
	client/lib/core/strided.c client/lib/core/strided.h \
	client/lib/core/window.c client/lib/core/window.h \
	client/lib/read/block_cache.c client/lib/read/block_cache.h \
	client/lib/read/checkpoint.c \
	client/lib/read/coverage.c client/lib/read/coverage.h \
	client/lib/read/join.c client/lib/read/join.h \
	client/lib/read/parts.c client/lib/read/parts.h \
	client/lib/read/parts_daemon.c \
	client/lib/read/pin.c client/lib/read/pin.h \
	client/lib/read/restore.c client/lib/read/restore.h \
	client/lib/read/scatter.c client/lib/read/scatter.h \
	client/lib/read/source.c client/lib/read/source.h \
	client/lib/read/source_backend.h \
	client/lib/read/source_stored.c \
	client/lib/read/tensor_read.c client/lib/read/tensor_read.h \
	client/lib/read/ties.c client/lib/read/ties.h \
	client/lib/save/describe.c \
	client/lib/save/precedence.c client/lib/save/precedence.h \
	client/lib/save/ranks.c \
	client/lib/save/save.c client/lib/save/save.h \
	client/lib/save/save_handle.c client/lib/save/save_handle.h \
	client/lib/save/saver.c client/lib/save/saver.h \
	client/lib/save/state.c client/lib/save/state.h \
	client/lib/save/state_array.c \
	client/lib/save/state_attach.c \
	client/lib/save/state_digest.c \
	client/lib/save/state_save.c \
	client/lib/save/submission.c client/lib/save/submission.h \
	client/files/draft.c client/files/draft.h \
	client/files/export.c client/files/export.h \
	client/files/folder.c client/files/folder.h \
	client/files/get.c client/files/get.h \
	client/files/inventory.c client/files/inventory.h \
	client/files/inventory_reader.c client/files/inventory_reader.h \
	client/files/put.c client/files/put.h \
	client/files/recipe.c client/files/recipe.h \
	client/files/selection.c client/files/selection.h \
	client/files/source_disk.c \
	client/files/step_name.c client/files/step_name.h \
	client/files/target.c client/files/target.h \
	client/files/tensor_stream.c \
	client/files/tree_json.c client/files/tree_json.h \
	client/remote/transfer/transfer.c client/remote/transfer/transfer.h \
	client/remote/transfer/fetch.c client/remote/transfer/fetch.h \
	client/remote/transfer/records.c client/remote/transfer/records.h \
	client/remote/transfer/parts_remote.c \
	client/remote/transfer/pull.c \
	client/remote/transfer/push.c \
	client/remote/remotes.c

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
