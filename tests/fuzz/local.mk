# Made only on request, by tests/scripts/fuzz.sh, since it needs Clang.
EXTRA_PROGRAMS = tests/fuzz/fuzz
tests_fuzz_fuzz_SOURCES = \
	tests/fuzz/bundle.c \
	tests/fuzz/bundle.h \
	tests/fuzz/codec.c \
	tests/fuzz/workers.c \
	tests/fuzz/files.c \
	tests/fuzz/frame.c \
	tests/fuzz/main.c \
	tests/fuzz/object.c \
	tests/fuzz/orbax.c \
	tests/fuzz/reply.c \
	tests/fuzz/s3.c \
	tests/fuzz/scratch.c \
	tests/fuzz/scratch.h \
	tests/fuzz/store.c \
	tests/fuzz/target.h \
	tests/fuzz/text.c \
	tests/fuzz/wire.c \
	tests/fuzz/wire.h \
	client/inspect/report/slice.c \
	client/files/step_name.c \
	tests/unit/random.c \
	$(codec_test_chunks)
tests_fuzz_fuzz_CPPFLAGS = $(AM_CPPFLAGS)
tests_fuzz_fuzz_LDFLAGS = -fsanitize=fuzzer -no-install
# The client is linked as the shared library, since it has inner names in common with the daemon.
tests_fuzz_fuzz_LDADD = tests/unit/formats/libsample.la client/formats/libformats.la \
	client/remote/libremote.la $(ckptd_LDADD) libckpt.la
EXTRA_tests_fuzz_fuzz_DEPENDENCIES = libckpt-extra.la
