/* One libFuzzer program for every target, since linking each would take longer than its short run.
 *
 *   fuzz --list
 *   fuzz --target=NAME --seed-into=FOLDER
 *   fuzz --target=NAME [libFuzzer's options] [FOLDER or FILE...]
 *
 * libFuzzer ignores options that start with two dashes. */
#include "daemon/index/query.h"
#include "tests/fuzz/target.h"

#include <limits.h>
#include <string.h>

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static const struct target *const targets[] = {
	&archive_target,   &bson_target,    &codec_target,  &commit_target, &dcp_target,
	&deepspeed_target, &equinox_target, &frame_target,  &gguf_target,   &layout_target,
	&msgpack_target,   &numpy_target,   &object_target, &orbax_target,  &pack_target,
	&pickle_target,	   &pt2_target,	    &reply_target,  &s3_target,	    &safetensors_target,
	&text_target,	   &torch_target,
};

static const struct target *chosen;
static const char *seed_folder;

void seed_add(const void *bytes, size_t size)
{
	static unsigned count;
	char path[PATH_MAX];

	(void)snprintf(path, sizeof(path), "%s/seed-%03u", seed_folder, count++);

	FILE *out = fopen(path, "wb");
	REQUIRE_THAT(out && fwrite(bytes, 1, size, out) == size && fclose(out) == 0,
		     "cannot write %s", path);
}

void seed_take(struct buffer *bytes)
{
	seed_add(bytes->data, bytes->size);
	buffer_free(bytes);
}

struct cursor piece_next(struct cursor *in)
{
	const uint8_t *mark =
		in->left ? memmem(in->at, in->left, PIECE_MARK, strlen(PIECE_MARK)) : NULL;
	struct cursor piece = cursor_over(in->at, mark ? (size_t)(mark - in->at) : in->left);

	cursor_take(in, piece.left + (mark ? strlen(PIECE_MARK) : 0));
	return piece;
}

int described(int rc, const struct error *err)
{
	REQUIRE_THAT(rc >= 0 || (rc == err->code && rc != -ENOMEM && *err->message), "%d, %d: %s",
		     rc, err->code, err->message);
	return rc;
}

static const char *find_option(int argc, char **argv, const char *prefix)
{
	for (int i = 1; i < argc; i++)
		if (strncmp(argv[i], prefix, strlen(prefix)) == 0)
			return argv[i] + strlen(prefix);
	return NULL;
}

int LLVMFuzzerInitialize(const int *argc, char ***argv)
{
	/* The daemon of `frame` starts this program again for each query. */
	if (strcmp(**argv, QUERY_PROGRAM_NAME) == 0)
		exit(query_main());

	const char *name = find_option(*argc, *argv, "--target=");
	bool list = find_option(*argc, *argv, "--list");

	for (size_t i = 0; i < sizeof(targets) / sizeof(targets[0]); i++) {
		if (list)
			puts(targets[i]->name);
		if (name && strcmp(name, targets[i]->name) == 0)
			chosen = targets[i];
	}
	if (list)
		exit(0);
	if (!chosen) {
		(void)fputs("Give --target=NAME; --list prints the names.\n", stderr);
		exit(2);
	}
	seed_folder = find_option(*argc, *argv, "--seed-into=");
	if (seed_folder) {
		chosen->seed();
		exit(0);
	}
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
	chosen->run(bytes, size);
	return 0;
}
