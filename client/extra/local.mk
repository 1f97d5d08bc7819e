# libckpt-extra: the folders above client/lib. libckpt loads it at the first call that needs it.
noinst_LTLIBRARIES += client/extra/libextra.la
client_extra_libextra_la_SOURCES = client/extra/table.c
client_extra_libextra_la_LIBADD = \
	client/files/libfiles.la \
	client/formats/libformats.la \
	client/inspect/libinspect.la \
	client/mirror/libmirror.la \
	client/remote/libremote.la \
	client/remote/libtransfer.la

# For programs that link the whole client statically, and so load nothing. It is one archive, since
# the two halves call each other.
noinst_LTLIBRARIES += client/libwhole.la
client_libwhole_la_SOURCES =
client_libwhole_la_LIBADD = client/extra/libextra.la client/lib/libclient.la
whole_client = client/libwhole.la proto/libproto.la

# libckpt is named by its file and not as libckpt.la, or libtool would link this library again when
# it installs it, and refuse `make install prefix=DIR`. No rpath is needed: libckpt is loaded first.
lib_LTLIBRARIES += libckpt-extra.la
libckpt_extra_la_SOURCES =
libckpt_extra_la_LIBADD = client/extra/libextra.la -lm
libckpt_extra_la_LDFLAGS = -module -avoid-version -release $(VERSION) $(NO_UNDEFINED) \
	-Wl,.libs/libckpt.so -Wl,--version-script=$(srcdir)/client/extra/libckpt-extra.map
EXTRA_libckpt_extra_la_DEPENDENCIES = libckpt.la client/extra/libckpt-extra.map
EXTRA_DIST += client/extra/libckpt-extra.map
