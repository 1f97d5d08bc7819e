ckpt_SOURCES += \
	client/cli/inspect/array.c client/cli/inspect/array.h \
	client/cli/inspect/cat.c \
	client/cli/inspect/catalog.c client/cli/inspect/catalog.h \
	client/cli/inspect/check.c client/cli/inspect/check.h \
	client/cli/inspect/check_elements.c \
	client/cli/inspect/check_optimizer.c \
	client/cli/inspect/check_progress.c \
	client/cli/inspect/check_tree.c \
	client/cli/inspect/comparison.c client/cli/inspect/comparison.h \
	client/cli/inspect/datum.c client/cli/inspect/datum.h \
	client/cli/inspect/diff.c \
	client/cli/inspect/distance.c client/cli/inspect/distance.h \
	client/cli/inspect/doctor.c \
	client/cli/inspect/du.c \
	client/cli/inspect/edit.c \
	client/cli/inspect/element.c client/cli/inspect/element.h \
	client/cli/inspect/export.c \
	client/cli/inspect/fold.c client/cli/inspect/fold.h \
	client/cli/inspect/outline.c client/cli/inspect/outline.h \
	client/cli/inspect/pairing.c client/cli/inspect/pairing.h \
	client/cli/inspect/previous.c client/cli/inspect/previous.h \
	client/cli/inspect/ranking.c client/cli/inspect/ranking.h \
	client/cli/inspect/rewrite.c client/cli/inspect/rewrite.h \
	client/cli/inspect/rewrite_rename.c \
	client/cli/inspect/show.c \
	client/cli/inspect/slice.c client/cli/inspect/slice.h \
	client/cli/inspect/stats.c client/cli/inspect/stats.h \
	client/cli/inspect/usage.c client/cli/inspect/usage.h \
	client/cli/inspect/view.c client/cli/inspect/view.h
ckpt_LDADD += $(XXHASH_LIBS)
