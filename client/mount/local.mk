# Only ckpt links libfuse, so that a trainer does not need it.
noinst_LTLIBRARIES += client/mount/libmount.la
client_mount_libmount_la_LIBADD = $(FUSE_LIBS)
client_mount_libmount_la_SOURCES = \
	client/mount/blocks.c client/mount/blocks.h \
	client/mount/folders.c client/mount/folders.h \
	client/mount/inodes.c client/mount/inodes.h \
	client/mount/links.c client/mount/links.h \
	client/mount/mount.c client/mount/mount.h \
	client/mount/patience.c client/mount/patience.h \
	client/mount/readers.c client/mount/readers.h \
	client/mount/requests.c client/mount/requests.h \
	client/mount/state.h
