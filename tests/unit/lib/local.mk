check_LTLIBRARIES += tests/unit/lib/libfixture.la
tests_unit_lib_libfixture_la_SOURCES = tests/unit/lib/fixture.c tests/unit/lib/fixture.h

check_PROGRAMS += tests/unit/lib/test_client tests/unit/lib/test_save tests/unit/lib/test_state \
	tests/unit/lib/test_strided
with_daemon = tests/unit/lib/libfixture.la $(libckpt_la_LIBADD) tests/unit/libsuite.la
tests_unit_lib_test_client_LDADD = $(with_daemon)
tests_unit_lib_test_save_LDADD = $(with_daemon)
tests_unit_lib_test_state_LDADD = $(with_daemon)
tests_unit_lib_test_strided_LDADD = $(libckpt_la_LIBADD) tests/unit/libsuite.la
