/* Parses the JSON that describes a zarr array. A setting that would change the meaning of the
 * bytes, and is not understood, is refused. */
#include "client/formats/json_tree.h"
#include "client/formats/numpy/numpy_dtype.h"
#include "client/formats/orbax/zarr.h"

#include <math.h>
#include <string.h>

static int unsupported(struct scan *scan, const char *what, const char *name)
{
	return scan_fail(scan, FAULT_UNSUPPORTED, "its %s \"%.64s\" is not one that is read", what,
			 name);
}

static bool has_text(const json_t *object, const char *key, const char *text)
{
	return strcmp(json_tree_text(object, key), text) == 0;
}

static int parse_dtype(struct scan *scan, const char *text, struct zarr_layout *layout)
{
	int rc = numpy_dtype_parse(scan, text, &layout->element);

	if (rc == 0)
		return unsupported(scan, "dtype", text);
	return rc < 0 ? rc : 0;
}

static int parse_v2(struct scan *scan, const json_t *description, struct zarr_layout *layout)
{
	const json_t *compressor = json_object_get(description, "compressor");
	const json_t *filter = json_array_get(json_object_get(description, "filters"), 0);

	if (filter)
		return unsupported(scan, "filter", json_tree_text(filter, "id"));
	if (has_text(compressor, "id", "zstd"))
		layout->encoding = STORAGE_ZSTD;
	else if (compressor && !json_is_null(compressor))
		return unsupported(scan, "compressor", json_tree_text(compressor, "id"));
	if (!json_tree_shape(json_object_get(description, "chunks"), &layout->shard))
		return scan_fail(scan, FAULT_DAMAGED, "it has no valid shape of chunks");
	layout->chunk = layout->shard;
	layout->column_major = has_text(description, "order", "F");
	layout->separator = has_text(description, "dimension_separator", "/") ? '/' : '.';
	return parse_dtype(scan, json_tree_text(description, "dtype"), layout);
}

/* The chain that is read: bytes, then perhaps zstd, then perhaps crc32c. */
static int parse_codecs(struct scan *scan, const json_t *codecs, bool *big_endian,
			enum storage_encoding *encoding, bool *checksum)
{
	const json_t *first = json_array_get(codecs, 0);
	size_t next = 1;

	if (!has_text(first, "name", "bytes"))
		return unsupported(scan, "codec", json_tree_text(first, "name"));
	*big_endian = has_text(json_object_get(first, "configuration"), "endian", "big");
	*encoding = STORAGE_RAW;
	if (has_text(json_array_get(codecs, next), "name", "zstd")) {
		*encoding = STORAGE_ZSTD;
		next++;
	}
	*checksum = has_text(json_array_get(codecs, next), "name", "crc32c");
	next += *checksum;
	if (next < json_array_size(codecs))
		return unsupported(scan, "codec",
				   json_tree_text(json_array_get(codecs, next), "name"));
	return 0;
}

static int parse_sharding(struct scan *scan, const json_t *sharding, struct zarr_layout *layout)
{
	enum storage_encoding encoding;
	bool big_endian;

	layout->sharded = true;
	layout->index_first = has_text(sharding, "index_location", "start");
	if (!json_tree_shape(json_object_get(sharding, "chunk_shape"), &layout->chunk))
		return scan_fail(scan, FAULT_DAMAGED, "it has no valid shape of inner chunks");

	int rc = parse_codecs(scan, json_object_get(sharding, "index_codecs"), &big_endian,
			      &encoding, &layout->index_checksum);
	if (rc == 0 && (big_endian || encoding != STORAGE_RAW))
		return unsupported(scan, "codec of indexes", big_endian ? "big-endian" : "zstd");
	return rc;
}

static int parse_v3(struct scan *scan, const json_t *description, struct zarr_layout *layout)
{
	const json_t *grid = json_object_get(description, "chunk_grid");
	const json_t *keys = json_object_get(description, "chunk_key_encoding");
	const json_t *codecs = json_object_get(description, "codecs");
	const char *separator = json_tree_text(json_object_get(keys, "configuration"), "separator");

	if (!has_text(grid, "name", "regular"))
		return unsupported(scan, "grid", json_tree_text(grid, "name"));
	if (!json_tree_shape(json_object_get(json_object_get(grid, "configuration"), "chunk_shape"),
			     &layout->shard))
		return scan_fail(scan, FAULT_DAMAGED, "it has no valid shape of chunks");
	layout->chunk = layout->shard;
	layout->key_has_c = !has_text(keys, "name", "v2");
	layout->separator = layout->key_has_c ? '/' : '.';
	if (*separator)
		layout->separator = *separator;

	int rc = parse_dtype(scan, json_tree_text(description, "data_type"), layout);
	if (rc == 0 && json_array_size(codecs) == 1 &&
	    has_text(json_array_get(codecs, 0), "name", "sharding_indexed")) {
		const json_t *sharding =
			json_object_get(json_array_get(codecs, 0), "configuration");

		rc = parse_sharding(scan, sharding, layout);
		codecs = json_object_get(sharding, "codecs");
	}
	return rc < 0 ? rc
		      : parse_codecs(scan, codecs, &layout->element.big_endian, &layout->encoding,
				     &layout->chunk_checksum);
}

static bool is_zero(const json_t *number)
{
	return json_is_number(number) && json_number_value(number) == 0 &&
	       !signbit(json_number_value(number));
}

static bool chunks_are_valid(const struct zarr_layout *layout)
{
	if (layout->shard.dims != layout->shape.dims || layout->chunk.dims != layout->shape.dims ||
	    shape_bytes(&layout->shard, layout->element.size) == UINT64_MAX ||
	    shape_bytes(&layout->shape, layout->element.size) == UINT64_MAX)
		return false;
	for (uint32_t d = 0; d < layout->shape.dims; d++)
		if (layout->chunk.sizes[d] == 0 || layout->shard.sizes[d] == 0 ||
		    layout->shard.sizes[d] % layout->chunk.sizes[d] != 0)
			return false;
	return true;
}

int zarr_layout_parse(struct scan *scan, const json_t *description, struct zarr_layout *layout)
{
	const json_t *fill = json_object_get(description, "fill_value");

	if (scan_check_dims(scan, json_array_size(json_object_get(description, "shape"))) < 0)
		return scan_failure(scan);
	if (!json_tree_shape(json_object_get(description, "shape"), &layout->shape))
		return scan_fail(scan, FAULT_DAMAGED, "it has no valid shape");
	layout->fills_with_zero =
		json_is_null(fill) || json_is_false(fill) || is_zero(fill) ||
		(is_zero(json_array_get(fill, 0)) && is_zero(json_array_get(fill, 1)));

	int rc = layout->version == 2 ? parse_v2(scan, description, layout)
				      : parse_v3(scan, description, layout);
	if (rc == 0 && !chunks_are_valid(layout))
		return scan_fail(scan, FAULT_DAMAGED, "its chunks do not suit its shape");
	return rc;
}
