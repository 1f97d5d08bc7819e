noinst_LTLIBRARIES += client/formats/libformats.la
client_formats_libformats_la_LIBADD = $(JANSSON_LIBS) $(ZLIB_LIBS) $(ZSTD_LIBS)
client_formats_libformats_la_SOURCES = \
	client/formats/block_cache.c client/formats/block_cache.h \
	client/formats/checksum.c \
	client/formats/decoder.c client/formats/decoder.h \
	client/formats/document.c client/formats/document.h \
	client/formats/foreign.c \
	client/formats/formats.c client/formats/formats.h \
	client/formats/gguf.c \
	client/formats/impostor.c \
	client/formats/json.c \
	client/formats/json_tree.c client/formats/json_tree.h \
	client/formats/path_tree.c client/formats/path_tree.h \
	client/formats/problem.c \
	client/formats/reader.h \
	client/formats/safetensors.c client/formats/safetensors.h \
	client/formats/scan.h \
	client/formats/scan_budget.c \
	client/formats/scan_files.c \
	client/formats/scan_nodes.c \
	client/formats/shard_index.c \
	client/formats/storage_reader.c \
	client/formats/stream.c client/formats/stream.h \
	client/formats/unfinished.c \
	client/formats/value.c client/formats/value.h \
	client/formats/zip.c client/formats/zip.h \
	client/formats/archive/archive.c client/formats/archive/archive.h \
	client/formats/archive/members.c client/formats/archive/members.h \
	client/formats/archive/tar.c \
	client/formats/bson/bson.c \
	client/formats/bson/bson_values.c client/formats/bson/bson_values.h \
	client/formats/msgpack/flax_chunks.c client/formats/msgpack/flax_chunks.h \
	client/formats/msgpack/msgpack.c client/formats/msgpack/msgpack.h \
	client/formats/numpy/equinox.c \
	client/formats/numpy/npy.c client/formats/numpy/npy.h \
	client/formats/numpy/npz.c \
	client/formats/numpy/numpy_dtype.c client/formats/numpy/numpy_dtype.h \
	client/formats/orbax/crc32c.c client/formats/orbax/crc32c.h \
	client/formats/orbax/keyspace.c client/formats/orbax/keyspace.h \
	client/formats/orbax/ocdbt.c \
	client/formats/orbax/orbax.c \
	client/formats/orbax/zarr.c client/formats/orbax/zarr.h \
	client/formats/orbax/zarr_layout.c \
	client/formats/pickle/pickle.c \
	client/formats/pickle/pickle_machine.c client/formats/pickle/pickle_machine.h \
	client/formats/pickle/pickle_numpy.c \
	client/formats/pickle/pickle_opcodes.c client/formats/pickle/pickle_opcodes.h \
	client/formats/pickle/pickle_stack.c client/formats/pickle/pickle_stack.h \
	client/formats/pickle/pickle_survey.c client/formats/pickle/pickle_survey.h \
	client/formats/pickle/pickle_torch.c \
	client/formats/pickle/pickle_tree.c client/formats/pickle/pickle_tree.h \
	client/formats/torch/dcp.c \
	client/formats/torch/dcp_safetensors.c \
	client/formats/torch/flat.c client/formats/torch/flat.h \
	client/formats/torch/pt2.c \
	client/formats/torch/torch.h \
	client/formats/torch/torch_legacy.c \
	client/formats/torch/torch_types.c \
	client/formats/torch/torch_zip.c \
	client/formats/torch/zero.c
