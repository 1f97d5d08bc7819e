check_PROGRAMS += tests/unit/mirror/test_plan
tests_unit_mirror_test_plan_LDADD = $(whole_client) tests/unit/libsuite.la
