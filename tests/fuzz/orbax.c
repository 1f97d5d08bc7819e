/* Orbax folders: their metadata, OCDBT and zarr. TensorStore compresses its nodes, which hides them
 * from mutations, so one seed is a database that is written here, plain and two levels deep. */
#include "client/formats/orbax/crc32c.h"
#include "tests/fuzz/bundle.h"
#include "tests/fuzz/target.h"

#include <string.h>

#define MANIFEST_MAGIC "\x0c\xdb\x3a\x2a"
#define NODE_MAGIC "\x0c\xdb\x20\xde"
#define MAGIC_BYTES 4
#define HEADER_BYTES 14
#define NODE_BYTES 512 /* what the seed's nodes claim, and are padded to */
#define NODE_BYTES_MAX 8192
#define SHARD_INDEX_BYTES (2 * 16 + CRC32C_BYTES) /* of the seed's shard */

static const char metadata[] =
	"{\"tree_metadata\":{\"a\":{\"key_metadata\":[{\"key\":\"a\",\"key_type\":2}],"
	"\"value_metadata\":{\"value_type\":\"jax.Array\",\"write_shape\":[2]}}},"
	"\"store_array_data_equal_to_fill_value\":false}";

static const char zarr2[] = "{\"shape\":[6],\"chunks\":[4],\"dtype\":\"<u2\",\"order\":\"C\","
			    "\"fill_value\":null,\"filters\":null}";

static const char zarr3[] =
	"{\"shape\":[3,4],\"data_type\":\"uint8\",\"fill_value\":0,\"chunk_grid\":{\"name\":"
	"\"regular\",\"configuration\":{\"chunk_shape\":[2,4]}},\"chunk_key_encoding\":{\"name\":"
	"\"default\"},\"codecs\":[{\"name\":\"sharding_indexed\",\"configuration\":{"
	"\"chunk_shape\":[2,2],\"codecs\":[{\"name\":\"bytes\"},{\"name\":\"crc32c\"}],"
	"\"index_codecs\":[{\"name\":\"bytes\"},{\"name\":\"crc32c\"}]}}]}";

static void repair_trailer(uint8_t *bytes, size_t size)
{
	uint32_t crc = crc32c(0, bytes, size - CRC32C_BYTES);

	if (bytes[size - CRC32C_BYTES] != CHECKSUM_LEFT_WRONG)
		memcpy(bytes + size - CRC32C_BYTES, &crc, sizeof(crc));
}

/* A manifest is told its size. A node gets the size that it claims, which its parent repeats. */
static void repair_block(struct buffer *file)
{
	uint64_t size = file->size;

	if (memcmp(file->data, MANIFEST_MAGIC, MAGIC_BYTES) == 0)
		memcpy(file->data + MAGIC_BYTES, &size, sizeof(size));
	else if (memcmp(file->data, NODE_MAGIC, MAGIC_BYTES) == 0)
		memcpy(&size, file->data + MAGIC_BYTES, sizeof(size));
	else
		return;
	if (size < HEADER_BYTES || size > NODE_BYTES_MAX)
		return;
	while (file->size < size)
		buffer_u8(file, 0);
	repair_trailer(file->data, size);
}

static void run(const uint8_t *bytes, size_t size)
{
	struct sample *sample = bundle_open(bytes, size);

	for (struct sample_file *file = sample->files; file < sample->files + sample->count; file++)
		if (strstr(file->name, "/c/") && file->bytes.size >= SHARD_INDEX_BYTES)
			repair_trailer(file->bytes.data + file->bytes.size - SHARD_INDEX_BYTES,
				       SHARD_INDEX_BYTES);
		else if (file->bytes.size >= HEADER_BYTES)
			repair_block(&file->bytes);
	bundle_read(sample);
}

static struct sample *folder_new(void)
{
	return sample_new("_METADATA", metadata, strlen(metadata));
}

static struct buffer *block_begin(struct sample *sample, const char *name, const char *magic)
{
	struct buffer *out = &sample_file(sample, name)->bytes;

	buffer_put(out, magic, MAGIC_BYTES);
	buffer_u64(out, NODE_BYTES);
	PUT(out, "\0\0"); /* the version, and no compression */
	return out;
}

/* Each table of names is a count, the columns of lengths, and the letters. */
static void seed_database(void)
{
	struct sample *sample = folder_new();
	struct buffer *out = block_begin(sample, "manifest.ocdbt", MANIFEST_MAGIC);

	PUT(out, "0123456789abcdef\0\x40\x40\4\0"); /* the configuration */
	PUT(out, "\1\3\0d/r");
	PUT(out, "\1\1\1\0\0"); /* one version, whose root has height 1 */
	buffer_varint(out, NODE_BYTES);
	buffer_u32(out, 0);

	out = block_begin(sample, "d/r", NODE_MAGIC);
	PUT(out, "\1\2\2\3\1\0\0d/xy");
	PUT(out, "\2\2\3\1\2\2a/.0");
	PUT(out, "\0\1\0\0");
	buffer_varint(out, NODE_BYTES);
	buffer_varint(out, NODE_BYTES);

	out = block_begin(sample, "d/x", NODE_MAGIC);
	PUT(out, "\0\0\1\7.zarray");
	buffer_varint(out, strlen(zarr2));
	buffer_u8(out, 0);
	PUT(out, zarr2);

	out = block_begin(sample, "d/y", NODE_MAGIC);
	PUT(out, "\0\1\3\0d/z\2\0\1\1");
	PUT(out, "01\x08\x08\0\1\0\0inlined!");
	PUT(&sample_file(sample, "d/z")->bytes, "indirect");
	bundle_seed(sample);
}

static void seed_shard(void)
{
	struct sample *sample = folder_new();
	struct buffer *out = &sample_file(sample, "a/c/0/0")->bytes;

	PUT(&sample_file(sample, "a/zarr.json")->bytes, zarr3);
	PUT(out, "abcd");
	buffer_u32(out, crc32c(0, "abcd", 4));
	buffer_u64(out, 0);
	buffer_u64(out, 8);
	buffer_u64(out, UINT64_MAX);
	buffer_u64(out, UINT64_MAX);
	buffer_u32(out, 0);
	bundle_seed(sample);
}

static void seed(void)
{
	bundle_seed(sample_load("jax/orbax_default"));
	bundle_seed(sample_load("jax/orbax_no_ocdbt"));
	bundle_seed(sample_load("jax/orbax_zarr3"));
	bundle_seed(sample_load("tiny/orbax"));
	seed_database();
	seed_shard();
}

const struct target orbax_target = { "orbax", seed, run };
