check_LTLIBRARIES += tests/unit/formats/libsample.la
tests_unit_formats_libsample_la_SOURCES = tests/unit/formats/sample.c tests/unit/formats/sample.h
tests_unit_formats_libsample_la_CPPFLAGS = $(AM_CPPFLAGS) \
	-DSAMPLES_FOLDER='"$(abs_top_srcdir)/tests/data/samples"'

check_PROGRAMS += \
	tests/unit/formats/test_damage \
	tests/unit/formats/test_hostile \
	tests/unit/formats/test_limits \
	tests/unit/formats/test_samples \
	tests/unit/formats/test_trees

formats_test_libs = tests/unit/formats/libsample.la tests/unit/libsuite.la \
	client/formats/libformats.la proto/libproto.la $(JANSSON_LIBS) $(CHECK_LIBS)

tests_unit_formats_test_damage_LDADD = $(formats_test_libs)
tests_unit_formats_test_hostile_LDADD = $(formats_test_libs)
tests_unit_formats_test_limits_LDADD = $(formats_test_libs) $(ZLIB_LIBS)
tests_unit_formats_test_samples_LDADD = $(formats_test_libs) $(CRYPTO_LIBS)
tests_unit_formats_test_trees_LDADD = $(formats_test_libs)
