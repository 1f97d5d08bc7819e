# Copying, reading and joining tensors, wherever their bytes come from. It knows nothing of the
# daemon or of file formats, and is linked into libckpt.
noinst_LTLIBRARIES += client/tensor/libtensor.la
client_tensor_libtensor_la_LIBADD = -ldl
client_tensor_libtensor_la_SOURCES = \
	client/tensor/coverage.c client/tensor/coverage.h \
	client/tensor/cuda.c client/tensor/cuda.h \
	client/tensor/document.h \
	client/tensor/join.c client/tensor/join.h \
	client/tensor/late_copy.c client/tensor/late_copy.h \
	client/tensor/parallel.c client/tensor/parallel.h \
	client/tensor/source.c client/tensor/source.h \
	client/tensor/strided.c client/tensor/strided.h \
	client/tensor/tensor_cursor.c \
	client/tensor/tensor_read.c client/tensor/tensor_read.h \
	client/tensor/ties.c client/tensor/ties.h
