check_PROGRAMS += \
	tests/unit/codec/test_chunker \
	tests/unit/codec/test_codec \
	tests/unit/codec/test_decoder \
	tests/unit/codec/test_digest \
	tests/unit/codec/test_floats \
	tests/unit/codec/test_huffman

codec_test_libs = tests/unit/libsuite.la daemon/codec/libcodec.la proto/libproto.la -lm
codec_test_chunks = tests/unit/codec/chunks.c tests/unit/codec/chunks.h

tests_unit_codec_test_chunker_LDADD = $(codec_test_libs)
tests_unit_codec_test_codec_SOURCES = tests/unit/codec/test_codec.c $(codec_test_chunks)
tests_unit_codec_test_codec_LDADD = $(codec_test_libs)
tests_unit_codec_test_decoder_SOURCES = tests/unit/codec/test_decoder.c $(codec_test_chunks)
tests_unit_codec_test_decoder_LDADD = $(codec_test_libs)
tests_unit_codec_test_digest_LDADD = $(codec_test_libs)
tests_unit_codec_test_floats_SOURCES = tests/unit/codec/test_floats.c $(codec_test_chunks)
tests_unit_codec_test_floats_LDADD = $(codec_test_libs)
tests_unit_codec_test_huffman_SOURCES = tests/unit/codec/test_huffman.c $(codec_test_chunks)
tests_unit_codec_test_huffman_LDADD = $(codec_test_libs)
