check_PROGRAMS += tests/unit/daemon/test_store
tests_unit_daemon_test_store_LDADD = $(ckptd_LDADD) tests/unit/libsuite.la
