#include "tests/fuzz/bundle.h"
#include "tests/fuzz/target.h"

#include <string.h>

void bundle_seed(struct sample *sample)
{
	struct buffer out = { 0 };

	for (uint32_t i = 0; i < sample->count; i++) {
		buffer_printf(&out, PIECE_MARK "%s\n", sample->files[i].name);
		buffer_put(&out, sample->files[i].bytes.data, sample->files[i].bytes.size);
	}
	seed_take(&out);
	sample_free(sample);
}

static void add_file(struct sample *sample, struct cursor piece)
{
	const uint8_t *newline = memchr(piece.at, '\n', piece.left);
	char name[sizeof(sample->files->name)] = "";

	if (!newline || (size_t)(newline - piece.at) >= sizeof(name))
		return;
	cursor_copy(&piece, name, (size_t)(newline - piece.at));
	if (file_name_is_safe(name) && sample->count < SAMPLE_FILES_MAX)
		buffer_put(&sample_file(sample, name)->bytes, piece.at + 1, piece.left - 1);
}

struct sample *bundle_open(const uint8_t *bytes, size_t size)
{
	struct sample *sample = sample_new(NULL, NULL, 0);

	sample->is_folder = true;
	for (struct cursor in = cursor_over(bytes, size); in.left > 0;)
		add_file(sample, piece_next(&in));
	return sample;
}

/* `ckpt edit` stores such a tree. A limit may stop that, but what is written has to decode. */
static void check_storable(const struct reading *reading, struct node *root)
{
	struct layout layout = { .blob_count = reading->blob_count,
				 .blobs = reading->blobs,
				 .root = root },
		      decoded = { 0 };
	struct buffer bytes = { 0 };
	struct error err;

	if (layout_place(&layout, &err) == 0 && layout_encode(&layout, &bytes, &err) == 0)
		REQUIRE_THAT(layout_decode(bytes.data, bytes.size, true, &decoded, &err) == 0, "%s",
			     err.message);
	layout_free(&decoded);
	buffer_free(&bytes);
}

void bundle_read(struct sample *sample)
{
	const struct reading *reading = sample_read(sample);

	if (reading->document_count > 0)
		check_storable(reading, reading->documents->root);
	sample_read_blobs(sample);
	sample_free(sample);
}
