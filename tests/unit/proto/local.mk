check_PROGRAMS += tests/unit/proto/test_layout tests/unit/proto/test_retention \
	tests/unit/proto/test_lineage tests/unit/proto/test_text
with_proto = proto/libproto.la tests/unit/libsuite.la
tests_unit_proto_test_layout_LDADD = $(with_proto)
tests_unit_proto_test_lineage_LDADD = $(with_proto)
tests_unit_proto_test_retention_LDADD = $(with_proto)
tests_unit_proto_test_text_LDADD = $(with_proto)
