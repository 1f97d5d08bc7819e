# One non-recursive build. Each folder lists its own files in its local.mk.
ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -D_GNU_SOURCE -I$(top_srcdir) -include $(top_srcdir)/client/include/ckpt_private.h \
	$(OLD_GLIBC) $(EVENT_CFLAGS) $(SQLITE_CFLAGS) $(ZSTD_CFLAGS) $(CRYPTO_CFLAGS) $(XXHASH_CFLAGS) \
	$(JANSSON_CFLAGS) $(ZLIB_CFLAGS) $(CURL_CFLAGS) $(FUSE_CFLAGS) $(CHECK_CFLAGS)
AM_CFLAGS = -std=c11 -pthread -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes \
	-Wformat=2 -Wno-format-truncation -Wvla -fstack-protector-strong

bin_PROGRAMS =
check_PROGRAMS =
lib_LTLIBRARIES =
noinst_LTLIBRARIES =
noinst_PROGRAMS =
dist_man_MANS =
CLEANFILES =
EXTRA_DIST = .ci .clang-format .clang-tidy CHANGELOG.md pyproject.toml setup docs examples release \
	client/julia client/python $(srcdir)/tests/*.py $(srcdir)/tests/requirements*.txt \
	tests/bench tests/crash tests/data tests/install tests/integration tests/live tests/monitoring \
	tests/python tests/scripts
TESTS = $(check_PROGRAMS)

include proto/local.mk
include daemon/codec/local.mk
include daemon/local.mk
include client/tensor/local.mk
include client/lib/local.mk
include client/formats/local.mk
include client/files/local.mk
include client/remote/local.mk
include client/mirror/local.mk
include client/inspect/local.mk
include client/mount/local.mk
include client/extra/local.mk
include client/cli/local.mk
include systemd/local.mk
include monitoring/local.mk
include tests/model/local.mk
if HAVE_CHECK
include tests/unit/local.mk
include tests/fuzz/local.mk
endif

# These have the version in them, and make does not notice a changed flag.
$(libckpt_la_OBJECTS) $(client_lib_libclient_la_OBJECTS) $(client_remote_libremote_la_OBJECTS) \
	$(daemon_libdaemon_la_OBJECTS) $(ckptd_OBJECTS): $(top_srcdir)/configure.ac

dist-hook:
	chmod -R u+w $(distdir)
	find $(distdir) \( -name __pycache__ -o -name '*.egg-info' \) -prune -exec rm -rf {} +
