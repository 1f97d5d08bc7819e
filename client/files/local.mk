noinst_LTLIBRARIES += client/files/libfiles.la
client_files_libfiles_la_LIBADD = $(JANSSON_LIBS) $(XXHASH_LIBS) $(ZLIB_LIBS)
client_files_libfiles_la_SOURCES = \
	client/files/contents.c client/files/contents.h \
	client/files/draft.c client/files/draft.h \
	client/files/export.c client/files/export.h \
	client/files/folder.c client/files/folder.h \
	client/files/get.c client/files/get.h \
	client/files/import.c client/files/import.h \
	client/files/inventory.c client/files/inventory.h \
	client/files/inventory_reader.c client/files/inventory_reader.h \
	client/files/model/blend.c client/files/model/blend.h \
	client/files/model/companions.c client/files/model/companions.h \
	client/files/model/floats.c client/files/model/floats.h \
	client/files/model/model.c client/files/model/model.h \
	client/files/model/model_write.c \
	client/files/model/names.c \
	client/files/model/weights.c client/files/model/weights.h \
	client/files/put.c client/files/put.h \
	client/files/read_ahead.c client/files/read_ahead.h \
	client/files/recipe.c client/files/recipe.h \
	client/files/saved_folder.c client/files/saved_folder.h \
	client/files/segments.c client/files/segments.h \
	client/files/selection.c client/files/selection.h \
	client/files/source_backend.h \
	client/files/source_disk.c \
	client/files/source_files.c client/files/source_files.h \
	client/files/source_made_files.c \
	client/files/source_stored_files.c \
	client/files/step_name.c client/files/step_name.h \
	client/files/target.c client/files/target.h \
	client/files/tensor_stream.c client/files/tensor_stream.h \
	client/files/tree_json.c client/files/tree_json.h
