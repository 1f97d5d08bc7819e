noinst_LTLIBRARIES += daemon/codec/libcodec.la
daemon_codec_libcodec_la_SOURCES = \
	daemon/codec/chunker.c daemon/codec/chunker.h \
	daemon/codec/codec.c daemon/codec/codec.h \
	daemon/codec/delta.c daemon/codec/delta.h \
	daemon/codec/digest.c daemon/codec/digest.h \
	daemon/codec/digest_pairs.c \
	daemon/codec/huffman.c daemon/codec/huffman.h \
	daemon/codec/huffman_table.c daemon/codec/huffman_table.h \
	daemon/codec/kernels.c daemon/codec/kernels.h \
	daemon/codec/kernels_avx2.c daemon/codec/kernels_body.h daemon/codec/kernels_lane.h \
	daemon/codec/lanes.h \
	daemon/codec/memo.c daemon/codec/memo.h \
	daemon/codec/nan.c daemon/codec/nan.h \
	daemon/codec/plane.c daemon/codec/plane.h \
	daemon/codec/sample.c daemon/codec/sample.h \
	daemon/codec/split.c daemon/codec/split.h
# At -O2, GCC vectorises no loop of unknown length unless it is asked to.
daemon_codec_libcodec_la_CFLAGS = $(AM_CFLAGS) -ftree-vectorize
daemon_codec_libcodec_la_LIBADD = $(ZSTD_LIBS) $(CRYPTO_LIBS) $(XXHASH_LIBS)
