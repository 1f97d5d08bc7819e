# Work on tensors and trees in memory, which knows nothing of the daemon. It is linked into libckpt.
noinst_LTLIBRARIES += client/tensor/libtensor.la
client_tensor_libtensor_la_LIBADD = -ldl
client_tensor_libtensor_la_SOURCES = \
	client/tensor/coverage.c client/tensor/coverage.h \
	client/tensor/cuda.c client/tensor/cuda.h \
	client/tensor/join.c client/tensor/join.h \
	client/tensor/parallel.c client/tensor/parallel.h \
	client/tensor/strided.c client/tensor/strided.h \
	client/tensor/ties.c client/tensor/ties.h
