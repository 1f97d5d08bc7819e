noinst_LTLIBRARIES += client/inspect/libinspect.la
client_inspect_libinspect_la_LIBADD = $(JANSSON_LIBS) $(XXHASH_LIBS) -lm
client_inspect_libinspect_la_SOURCES = \
	client/inspect/api.c client/inspect/api.h \
	client/inspect/catalog.c client/inspect/catalog.h \
	client/inspect/datum.c client/inspect/datum.h \
	client/inspect/element.c client/inspect/element.h \
	client/inspect/outline.c client/inspect/outline.h \
	client/inspect/ranking.c client/inspect/ranking.h \
	client/inspect/src.c client/inspect/src.h \
	client/inspect/view.c client/inspect/view.h \
	client/inspect/diff/comparison.c client/inspect/diff/comparison.h \
	client/inspect/diff/distance.c client/inspect/diff/distance.h \
	client/inspect/diff/pairing.c client/inspect/diff/pairing.h \
	client/inspect/doctor/check.h \
	client/inspect/doctor/check_elements.c \
	client/inspect/doctor/check_optimizer.c \
	client/inspect/doctor/check_progress.c \
	client/inspect/doctor/check_tree.c \
	client/inspect/doctor/check_weights.c \
	client/inspect/doctor/doctor.c client/inspect/doctor/doctor.h \
	client/inspect/doctor/previous.c client/inspect/doctor/previous.h \
	client/inspect/edit/average.c client/inspect/edit/average.h \
	client/inspect/edit/derived.c client/inspect/edit/derived.h \
	client/inspect/edit/edit.c client/inspect/edit/edit.h \
	client/inspect/edit/rewrite.c client/inspect/edit/rewrite.h \
	client/inspect/edit/rewrite_rename.c \
	client/inspect/report/fold.c client/inspect/report/fold.h \
	client/inspect/report/lookup.c client/inspect/report/lookup.h \
	client/inspect/report/show.c client/inspect/report/show.h \
	client/inspect/report/slice.c client/inspect/report/slice.h \
	client/inspect/report/stats.c client/inspect/report/stats.h \
	client/inspect/report/usage.c client/inspect/report/usage.h
