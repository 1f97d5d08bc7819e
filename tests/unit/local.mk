check_LTLIBRARIES = tests/unit/libsuite.la
tests_unit_libsuite_la_SOURCES = tests/unit/random.c tests/unit/random.h tests/unit/require.h \
	tests/unit/suite.c tests/unit/suite.h
tests_unit_libsuite_la_LIBADD = $(CHECK_LIBS)

include tests/unit/proto/local.mk
include tests/unit/codec/local.mk
include tests/unit/daemon/local.mk
include tests/unit/formats/local.mk
include tests/unit/lib/local.mk
include tests/unit/remote/local.mk
include tests/unit/mirror/local.mk
