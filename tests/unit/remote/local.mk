check_PROGRAMS += tests/unit/remote/test_remote_api tests/unit/remote/test_s3
tests_unit_remote_test_remote_api_LDADD = $(with_daemon)
tests_unit_remote_test_s3_LDADD = client/remote/libremote.la proto/libproto.la \
	tests/unit/libsuite.la
