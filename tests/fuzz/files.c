/* The readers of files that frameworks write. sample.c checks what formats.h promises. A zip's
 * CRCs need no repair: they are compared only after the member has been parsed. */
#include "client/formats/archive/members.h"
#include "tests/fuzz/bundle.h"
#include "tests/fuzz/target.h"

#include <string.h>

/* Under a checkpoint's name, every failure has to become a problem with a message. */
static void run_file(const uint8_t *bytes, size_t size)
{
	bundle_read(sample_new("model.ckpt", bytes, size));
}

/* Most bytes are opcodes, so mutations soon find pickles, and would then stay with them. */
static void run_unless_pickle(const uint8_t *bytes, size_t size)
{
	if (size < 2 || bytes[0] != 0x80 || bytes[1] > 5)
		run_file(bytes, size);
}

static void run_folder(const uint8_t *bytes, size_t size)
{
	bundle_read(bundle_open(bytes, size));
}

static void seed_file(const char *path)
{
	struct sample *sample = sample_load(path);

	seed_add(sample->files->bytes.data, sample->files->bytes.size);
	sample_free(sample);
}

/* Each file of a folder by itself. */
static void seed_files(const char *path)
{
	struct sample *sample = sample_load(path);

	for (uint32_t i = 0; i < sample->count; i++)
		seed_add(sample->files[i].bytes.data, sample->files[i].bytes.size);
	sample_free(sample);
}

static void seed_pickle(void)
{
	seed_file("jax/opt_state_jax_arrays.pickle");
	seed_file("jax/opt_state_protocol2.pickle");
	seed_file("jax/opt_state_protocol5.pickle");
	seed_file("other/plain.joblib");
	seed_files("tiny/pickle");
}

static void seed_numpy(void)
{
	seed_file("jax/big_endian.npy");
	seed_file("jax/fortran.npy");
	seed_file("jax/deflated.npz");
	seed_files("tiny/numpy");
}

static void seed_msgpack(void)
{
	seed_file("jax/flax_state.msgpack");
	seed_files("tiny/msgpack");
}

static void seed_bson(void)
{
	seed_file("julia/model-2021-07-14T22:10:34.674.bson");
}

static void seed_torch(void)
{
	seed_file("torch/views.pt");
	seed_file("torch/whole_module.pt");
	seed_files("tiny/torch");
}

static void seed_safetensors(void)
{
	bundle_seed(sample_load("torch/sharded_safetensors"));
	bundle_seed(sample_load("tiny/safetensors"));
}

static void seed_dcp(void)
{
	struct sample *metadata_only = sample_load("torch/dcp_2_ranks");

	sample_remove(metadata_only, "__0_0.distcp");
	sample_remove(metadata_only, "__1_0.distcp");
	bundle_seed(metadata_only);
	bundle_seed(sample_load("tiny/dcp"));
	bundle_seed(sample_load("other/dcp_float8"));
}

static void seed_gguf(void)
{
	seed_file("other/model.gguf");
}

static void seed_equinox(void)
{
	seed_file("other/model.eqx");
}

static void seed_archive(void)
{
	seed_file("other/compressed.pkl");
	seed_files("other/packed");
}

/* Makes the sum of each block that has a tar header's magic right. */
static void run_archive(const uint8_t *bytes, size_t size)
{
	enum {
		BLOCK = 512,
		SUM_AT = 148,
		SUM_BYTES = 8,
		MAGIC_AT = 257
	};
	struct sample *sample = sample_new("model.nemo", bytes, size);

	for (size_t at = 0; at + BLOCK <= size; at += BLOCK) {
		uint8_t *block = sample->files->bytes.data + at;
		unsigned sum = 0;

		if (memcmp(block + MAGIC_AT, "ustar", strlen("ustar")) != 0 ||
		    block[SUM_AT] == CHECKSUM_LEFT_WRONG)
			continue;
		memset(block + SUM_AT, ' ', SUM_BYTES);
		for (size_t i = 0; i < BLOCK; i++)
			sum += block[i];
		(void)snprintf((char *)block + SUM_AT, SUM_BYTES, "%06o", sum);
	}
	bundle_read(sample);
}

/* The members of a .pt2 archive as a folder, so that a mutation need not keep the zip whole. */
static void seed_pt2(void)
{
	struct sample *archive = sample_load("other/program.pt2");
	const struct file_set *files = members_files(sample_read(archive)->members, &archive->set);
	struct sample *folder = sample_new(NULL, NULL, 0);
	struct error err;

	for (uint32_t i = archive->count; i < files->count; i++) {
		const struct file *file = &files->files[i];

		if (!strstr(file->name, "weights/") && !strstr(file->name, "constants/"))
			continue;

		uint8_t *out =
			buffer_extend(&sample_file(folder, file->name)->bytes, file->size_bytes);
		REQUIRE(files->read(files->context, i, 0, out, file->size_bytes, &err) == 0);
	}
	bundle_seed(folder);
	sample_free(archive);
}

static void seed_deepspeed(void)
{
	bundle_seed(sample_load("deepspeed/stage2"));
	bundle_seed(sample_load("deepspeed/stage3"));
}

/* Reading checks that the joined pieces lie in their blobs. The `torch` target reads the blobs. */
static void run_deepspeed(const uint8_t *bytes, size_t size)
{
	struct sample *sample = bundle_open(bytes, size);

	sample_read(sample);
	sample_free(sample);
}

const struct target archive_target = { "archive", seed_archive, run_archive };
const struct target bson_target = { "bson", seed_bson, run_unless_pickle };
const struct target dcp_target = { "dcp", seed_dcp, run_folder };
const struct target deepspeed_target = { "deepspeed", seed_deepspeed, run_deepspeed };
const struct target equinox_target = { "equinox", seed_equinox, run_unless_pickle };
const struct target gguf_target = { "gguf", seed_gguf, run_unless_pickle };
const struct target msgpack_target = { "msgpack", seed_msgpack, run_unless_pickle };
const struct target numpy_target = { "numpy", seed_numpy, run_unless_pickle };
const struct target pickle_target = { "pickle", seed_pickle, run_file };
const struct target pt2_target = { "pt2", seed_pt2, run_folder };
const struct target safetensors_target = { "safetensors", seed_safetensors, run_folder };
const struct target torch_target = { "torch", seed_torch, run_file };
