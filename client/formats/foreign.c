/* Names a file that was not read, so that it is not taken for damage: one of a format that no
 * reader opens, or an archive or a conversion that lies beside a checkpoint. */
#include "client/formats/reader.h"

#include <fnmatch.h>

#define MAGIC(offset, bytes, what)                                                                 \
	{                                                                                          \
		offset, sizeof(bytes) - 1, bytes, what                                             \
	}

static const struct {
	size_t offset, size;
	const char *magic, *what;
} formats[] = {
	MAGIC(257, "ustar", "a tar archive"),
	MAGIC(0, "\x1f\x8b", "a gzip file"),
	MAGIC(0, "PK\3\4", "a zip archive"),
	MAGIC(0, "\x28\xb5\x2f\xfd", "a zstd file"),
	MAGIC(0, "\3757zXZ", "an xz file"),
	MAGIC(0, "\x5d\0\0", "an LZMA file"),
	MAGIC(0, "BZh", "a bzip2 file"),
	MAGIC(0, "\x04\x22\x4d\x18", "an LZ4 file"),
	MAGIC(0, "7z\xbc\xaf", "a 7-Zip archive"),
	MAGIC(0, "Rar!\x1a", "a RAR archive"),
	MAGIC(0, "ZF0x", "a compressed file of joblib before 0.10"),
	MAGIC(0, "\x89HDF", "an HDF5 file"),
	MAGIC(0, "HDF5-based Julia Data Format", "a JLD2 file"),
	MAGIC(0, "Julia data file (HDF5)", "a JLD file"),
	MAGIC(0, "7JL", "a file of Julia's Serialization"),
	MAGIC(0, "MATLAB ", "a MATLAB file"),
	MAGIC(0, "GGUF", "a GGUF file"),
	MAGIC(0, "lmgg", "a GGML file"),
	MAGIC(0, "fmgg", "a GGML file"),
	MAGIC(0, "tjgg", "a GGML file"),
	MAGIC(4, "TFL3", "a TensorFlow Lite model"),
	MAGIC(4, "ET12", "an ExecuTorch program"),
	MAGIC(0, "\x12\x01\0\0\0\0\0\0", "an MXNet file"),
	MAGIC(0, "model_checkpoint_path:", "the state file of a TensorFlow checkpoint"),
};

/* These have no signature: they are protocol buffers, raw tensors, or tables that end in theirs. */
static const char *const names[][2] = {
	{ "*.onnx", "an ONNX model" },
	{ "*.onnx[._]data", "the tensors of an ONNX model" },
	{ "*.data-[0-9]*-of-[0-9]*", "the data of a TensorFlow checkpoint" },
	{ "saved_model.pb", "a TensorFlow SavedModel" },
	{ "*.mlmodel", "a Core ML model" },
	{ "*.caffemodel", "a Caffe model" },
};

const char *format_foreign(const uint8_t head[FORMAT_HEAD_BYTES])
{
	for (size_t i = 0; i < sizeof(formats) / sizeof(formats[0]); i++)
		if (memcmp(head + formats[i].offset, formats[i].magic, formats[i].size) == 0)
			return formats[i].what;

	/* ONNX begins with its version, from 3 on, and then the producer's name or the graph. */
	if (head[0] == 0x08 && head[1] >= 3 && head[1] < 32 && (head[2] == 0x12 || head[2] == 0x3a))
		return "an ONNX model";

	/* The first entry of the table has an empty key, a count of shards and a version. */
	if (memcmp(head, "\0\0", 2) == 0 && head[3] == 0x08 &&
	    memcmp(head + 5, "\x1a\x02\x08", 3) == 0)
		return "the index of a TensorFlow checkpoint";
	return NULL;
}

const char *probe_foreign(const struct probe *probe)
{
	for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++)
		if (fnmatch(names[i][0], probe->name, 0) == 0)
			return names[i][1];
	if (format_foreign(probe->head))
		return format_foreign(probe->head);
	if (strstr(probe->name, ".pkl") || strstr(probe->name, ".pickle"))
		if (probe->head[0] && strchr("(]}c", probe->head[0]))
			return "a pickle of protocol 0 or 1";

	/* torch.save writes its magic number first, which these protocols spell in decimal. */
	if (probe_starts_with(probe, "L119547037146038801333356L"))
		return "a PyTorch file in a pickle of protocol 0 or 1";
	return NULL;
}
