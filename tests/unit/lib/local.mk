check_LTLIBRARIES += tests/unit/lib/libfixture.la
tests_unit_lib_libfixture_la_SOURCES = tests/unit/lib/fixture.c tests/unit/lib/fixture.h

check_PROGRAMS += tests/unit/lib/test_client tests/unit/lib/test_save tests/unit/lib/test_state \
	tests/unit/lib/test_strided
with_daemon = tests/unit/lib/libfixture.la $(whole_client) tests/unit/libsuite.la
tests_unit_lib_test_client_LDADD = $(with_daemon)
tests_unit_lib_test_save_LDADD = $(with_daemon)
tests_unit_lib_test_state_LDADD = $(with_daemon)
tests_unit_lib_test_strided_LDADD = $(whole_client) tests/unit/libsuite.la

check_PROGRAMS += tests/unit/lib/test_files tests/unit/lib/test_join tests/unit/lib/test_recipe \
	tests/unit/lib/test_restore tests/unit/lib/test_tensor_read
memory_parts = tests/unit/lib/memory_parts.c tests/unit/lib/memory_parts.h
tests_unit_lib_test_files_LDADD = $(with_daemon)
tests_unit_lib_test_join_SOURCES = tests/unit/lib/test_join.c $(memory_parts)
tests_unit_lib_test_join_LDADD = $(whole_client) tests/unit/libsuite.la -lm
tests_unit_lib_test_recipe_LDADD = $(whole_client) tests/unit/libsuite.la
tests_unit_lib_test_restore_LDADD = $(with_daemon)
tests_unit_lib_test_tensor_read_SOURCES = tests/unit/lib/test_tensor_read.c $(memory_parts)
tests_unit_lib_test_tensor_read_LDADD = $(whole_client) tests/unit/libsuite.la

check_PROGRAMS += tests/unit/lib/test_limits
tests_unit_lib_test_limits_LDADD = $(with_daemon)

check_PROGRAMS += tests/unit/lib/test_ranks
tests_unit_lib_test_ranks_LDADD = $(with_daemon)

check_PROGRAMS += tests/unit/lib/test_lineage
tests_unit_lib_test_lineage_LDADD = $(with_daemon)
