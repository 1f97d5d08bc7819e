check_PROGRAMS += tests/unit/daemon/test_store
tests_unit_daemon_test_store_LDADD = $(ckptd_LDADD) tests/unit/libsuite.la

check_PROGRAMS += tests/unit/daemon/test_index
tests_unit_daemon_test_index_LDADD = $(ckptd_LDADD) tests/unit/libsuite.la
