/* The readers of files that frameworks write. sample.c checks what formats.h promises. A zip's
 * CRCs need no repair: they are compared only after the member has been parsed. */
#include "tests/fuzz/bundle.h"
#include "tests/fuzz/target.h"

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
}

const struct target bson_target = { "bson", seed_bson, run_unless_pickle };
const struct target dcp_target = { "dcp", seed_dcp, run_folder };
const struct target msgpack_target = { "msgpack", seed_msgpack, run_unless_pickle };
const struct target numpy_target = { "numpy", seed_numpy, run_unless_pickle };
const struct target pickle_target = { "pickle", seed_pickle, run_file };
const struct target safetensors_target = { "safetensors", seed_safetensors, run_folder };
const struct target torch_target = { "torch", seed_torch, run_file };
