noinst_LTLIBRARIES += client/formats/libformats.la
client_formats_libformats_la_LIBADD = $(JANSSON_LIBS) $(ZLIB_LIBS) $(ZSTD_LIBS)
client_formats_libformats_la_SOURCES = \
	client/formats/decoder.c \
	client/formats/decoder.h \
	client/formats/formats.c \
	client/formats/formats.h \
	client/formats/impostor.c \
	client/formats/json.c \
	client/formats/json_tree.c \
	client/formats/json_tree.h \
	client/formats/numpy_dtype.c \
	client/formats/numpy_dtype.h \
	client/formats/pickle.c \
	client/formats/pickle_machine.c \
	client/formats/pickle_machine.h \
	client/formats/pickle_numpy.c \
	client/formats/pickle_opcodes.h \
	client/formats/pickle_torch.c \
	client/formats/pickle_tree.c \
	client/formats/pickle_tree.h \
	client/formats/problem.c \
	client/formats/reader.h \
	client/formats/safetensors.c \
	client/formats/scan.h \
	client/formats/scan_files.c \
	client/formats/scan_nodes.c \
	client/formats/shard_index.c \
	client/formats/storage_reader.c \
	client/formats/stream.c \
	client/formats/stream.h \
	client/formats/torch.h \
	client/formats/torch_legacy.c \
	client/formats/torch_types.c \
	client/formats/torch_zip.c \
	client/formats/unfinished.c \
	client/formats/value.c \
	client/formats/value.h \
	client/formats/zip.c \
	client/formats/zip.h
