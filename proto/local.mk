noinst_LTLIBRARIES += proto/libproto.la
proto_libproto_la_LIBADD = $(JANSSON_LIBS) -lm
proto_libproto_la_SOURCES = \
	proto/address.c \
	proto/address.h \
	proto/arena.c \
	proto/arena.h \
	proto/buffer.c \
	proto/buffer.h \
	proto/chunk_entry.h \
	proto/cursor.c \
	proto/cursor.h \
	proto/deadline.c \
	proto/deadline.h \
	proto/divergence.c \
	proto/divergence.h \
	proto/dtype.c \
	proto/dtype.h \
	proto/error.c \
	proto/error.h \
	proto/field.h \
	proto/frame.c \
	proto/frame.h \
	proto/key.c \
	proto/key.h \
	proto/layout.c \
	proto/layout.h \
	proto/limits.h \
	proto/lineage.c \
	proto/lineage.h \
	proto/name.c \
	proto/name.h \
	proto/policy.c \
	proto/policy.h \
	proto/quantity.c \
	proto/quantity.h \
	proto/retention.c \
	proto/retention.h \
	proto/spelling.c \
	proto/spelling.h \
	proto/suggest.c \
	proto/suggest.h \
	proto/thread.c \
	proto/thread.h \
	proto/tree.c \
	proto/tree.h \
	proto/tree_codec.c
