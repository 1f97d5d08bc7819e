/* The objects of a remote, which is here a list in memory. An input is a part object, or else the
 * JSON of commit objects, a piece for each. What follows the first letter then names a further
 * object in each section, which is stamped as a notice. */
#include "client/remote/lookup.h"
#include "client/remote/notice.h"
#include "client/remote/part_object.h"
#include "client/remote/survey.h"
#include "client/remote/sweep.h"
#include "tests/fuzz/target.h"

#include <string.h>

#define UUID "01234567-89ab-cdef-0123-456789abcdef"
#define COMMITS_MAX 3
#define OBJECTS_MAX (2 * COMMITS_MAX + 2)

/* Places in a part's header. */
#define FEATURES_AT 12
#define CONTENTS_BYTES_AT 88
#define DIGESTS_AT (PART_HEADER_BYTES - 3 * SHA256_BYTES)

static struct object {
	struct object_key key;
	struct buffer bytes;
} objects[OBJECTS_MAX];
static size_t object_count;

static int list(struct remote *remote, enum listing_of kind, const char *folder, const char *prefix,
		json_t *entries, struct error *err)
{
	(void)remote, (void)err;
	if (kind == LIST_FOLDERS)
		json_object_set_new(entries, "gpt", json_integer(0));
	for (size_t i = 0; kind == LIST_OBJECTS && i < object_count; i++) {
		const char *key = objects[i].key.text, *name = key + strlen(folder);

		if (strncmp(key, folder, strlen(folder)) == 0 &&
		    strncmp(name, prefix, strlen(prefix)) == 0)
			json_object_set_new(entries, name,
					    json_integer((json_int_t)objects[i].bytes.size));
	}
	return 0;
}

static int get(struct remote *remote, const char *key, struct download *download, struct error *err)
{
	(void)remote;
	for (size_t i = 0; i < object_count; i++) {
		struct cursor in = cursor_over(objects[i].bytes.data, objects[i].bytes.size);

		if (strcmp(key, objects[i].key.text) != 0)
			continue;
		cursor_take(&in, download->offset < in.left ? download->offset : in.left);
		download->size_bytes =
			in.left < download->most_bytes ? in.left : download->most_bytes;
		cursor_copy(&in, download->out, download->size_bytes);
		return 0;
	}
	return error_set(err, -ENOENT, "there is no %s", key);
}

static const struct remote_ops ops = { .list = list, .get = get };
static struct remote remote = { &ops, "memory", { INT64_MAX } };
static const struct remote_run gpt = { &remote, "gpt", "gpt" };

static struct buffer *object_add(struct object_key key)
{
	objects[object_count].key = key;
	return &objects[object_count++].bytes;
}

static struct part_name name_of_part(int64_t id)
{
	return (struct part_name){ id, UUID, 0, 1 };
}

static struct buffer *part_add(int64_t id)
{
	struct part_name name = name_of_part(id);

	return object_add(object_key(&gpt, SECTION_OF_PARTS, part_name_text(&name).text));
}

static void repair_digest(uint8_t *at, const uint8_t *bytes, size_t size)
{
	if (bytes && *at != CHECKSUM_LEFT_WRONG)
		memcpy(at, sha256_of(bytes, size).bytes, SHA256_BYTES);
}

static void repair_part(struct buffer *part)
{
	struct cursor sizes = cursor_over(part->data + CONTENTS_BYTES_AT, 12);
	struct cursor in = cursor_over(part->data, part->size);
	size_t contents_bytes = cursor_u32(&sizes);
	size_t list_bytes = cursor_u32(&sizes) * sizeof(struct chunk_entry);
	uint8_t *digests = part->data + DIGESTS_AT;

	cursor_take(&in, PART_HEADER_BYTES);
	uint8_t *sources = part->data[FEATURES_AT] & FEATURE_SHARING &&
					   cursor_take(&in, PART_SOURCES_HEADER_BYTES)
				   ? part->data + PART_HEADER_BYTES
				   : NULL;
	repair_digest(digests, cursor_take(&in, contents_bytes), contents_bytes);
	repair_digest(digests + SHA256_BYTES, cursor_take(&in, list_bytes), list_bytes);
	repair_digest(digests + SHA256_BYTES + SHA256_BYTES, part->data,
		      PART_HEADER_BYTES - SHA256_BYTES);
	if (!sources)
		return;

	sizes = cursor_over(sources + sizeof(uint64_t), sizeof(uint32_t));
	size_t link_bytes = cursor_u32(&sizes) * sizeof(struct chunk_link);
	digests = sources + PART_SOURCES_HEADER_BYTES - SHA256_BYTES - SHA256_BYTES;
	repair_digest(digests, cursor_take(&in, link_bytes), link_bytes);
	repair_digest(digests + SHA256_BYTES, sources, PART_SOURCES_HEADER_BYTES - SHA256_BYTES);
}

static void check_chunks(const struct part_object *part)
{
	uint8_t byte;
	struct error err;

	for (struct chunk_mark mark = { 0 }; mark.index < part->chunk_count;
	     mark = part_object_next(part, mark)) {
		REQUIRE(part_object_find_plain(part, mark.plain_at).index == mark.index);
		if (part_object_entry(part, mark.index)->record_bytes)
			REQUIRE(part_object_find_record(part, mark.record_at).index == mark.index);

		struct chunk_link chain[CHUNK_CHAIN_MAX];
		for (size_t i = part_object_chain(part, mark, chain); i-- > 0;)
			described(part_object_read_records(
					  &gpt, part, chain[i].source,
					  (struct download){ chain[i].offset, 1, &byte, 0 }, &err),
				  &err);
	}
}

static void run_part(const uint8_t *bytes, size_t size)
{
	struct part_object part = { .name = name_of_part(2) };
	struct buffer *object = part_add(2);
	struct error err;

	buffer_put(object, bytes, size);
	if (size >= PART_HEADER_BYTES)
		repair_part(object);
	if (described(part_object_read_header(&gpt, &part, &err), &err) == 0 &&
	    described(part_object_read_contents(&gpt, &part, &err), &err) == 0 &&
	    described(part_object_read_chunks(&gpt, &part, &err), &err) == 0)
		check_chunks(&part);
	part_object_free(&part);
}

static void discard(int rc, json_t **result, const struct error *err)
{
	if (described(rc, err) == 0)
		json_decref(*result);
}

/* Each question reads every commit again, so the first letter picks one. */
static void ask(uint8_t letter)
{
	static const char *const whiches[] = { "latest", "healthy", "best", "100", "id:1", "a" };
	json_t *result;
	struct error err;

	if (letter == 'r')
		discard(lookup_runs(&remote, &result, &err), &result, &err);
	else if (letter == 'l')
		discard(lookup_checkpoints(&gpt, &result, &err), &result, &err);
	else if (letter == 's')
		discard(sweep_remote(&remote, (struct sweep_plan){ .dry_run = true }, &result,
				     &err),
			&result, &err);
	else
		discard(lookup_commit(&gpt, whiches[letter % 6], letter & 8, &result, &err),
			&result, &err);
}

static void put_document(struct buffer *object, const char *magic, struct cursor json)
{
	remote_stamp_put(object, magic, 0);
	buffer_put(object, json.at, json.left);
	buffer_put(object, sha256_of(object->data, object->size).bytes, SHA256_BYTES);
}

/* A line for the name, and then the JSON. */
static void add_strays(struct cursor piece)
{
	char name[128] = "";

	for (size_t i = 0; i + 1 < sizeof(name) && piece.left > 0 && *piece.at != '\n'; i++)
		name[i] = (char)cursor_u8(&piece);
	if (!*name || strchr(name, '/'))
		return;
	put_document(object_add(object_key(&gpt, SECTION_OF_PARTS, name)), NOTICE_MAGIC, piece);
	put_document(object_add(object_key(&gpt, SECTION_OF_COMMITS, name)), NOTICE_MAGIC, piece);
}

static void run_commits(struct cursor in)
{
	struct cursor first = piece_next(&in);
	uint8_t letter = cursor_u8(&first);

	for (int64_t id = 1; id <= COMMITS_MAX && in.left > 0; id++) {
		put_document(object_add(commit_object_key(&gpt, id)), COMMIT_MAGIC,
			     piece_next(&in));
		buffer_u8(part_add(id), 0);
	}
	add_strays(first);
	ask(letter);
}

static void run(const uint8_t *bytes, size_t size)
{
	if (size > 0 && *bytes == 'C')
		run_part(bytes, size);
	else
		run_commits(cursor_over(bytes, size));
	while (object_count > 0)
		buffer_free(&objects[--object_count].bytes);
}

static void seed_part(uint32_t chunk_count, uint32_t link_count)
{
	struct part_object part = { .name = name_of_part(2),
				    .source_count = link_count > 0,
				    .sources = { { name_of_part(1), 100 } },
				    .ranks = 1,
				    .layout_bytes = 6 };
	struct buffer out = { 0 };
	struct error err;

	buffer_printf(&part.contents, "layout");
	buffer_u64(&part.contents, 0);
	for (uint32_t i = 0; i < chunk_count; i++)
		buffer_put(&part.chunks, &(struct chunk_entry){ { 0 }, 8, 2 },
			   sizeof(struct chunk_entry));
	for (uint32_t i = 0; i < link_count; i++)
		buffer_put(&part.links, &(struct chunk_link){ .chunk = i / 2, .record_bytes = 3 },
			   sizeof(struct chunk_link));
	REQUIRE(part_object_seal(&part, &out, &err) == 0);
	buffer_put(&out, part.contents.data, part.contents.size);
	buffer_put(&out, part.chunks.data, part.chunks.size);
	buffer_put(&out, part.links.data, part.links.size);
	memset(buffer_extend(&out, part.record_bytes), 0, part.record_bytes);
	part_object_free(&part);
	seed_take(&out);
}

static void seed_commits(char letter)
{
	struct buffer out = { 0 };
	struct part_name stray = name_of_part(3);

	buffer_printf(&out, "%c%s\n{\"parts\":{\"a\":1}}", letter,
		      letter == 's' ? notice_name(1, 1).text : part_name_text(&stray).text);
	for (int id = 1; id <= 2; id++) {
		struct part_name name = name_of_part(id);

		buffer_printf(&out,
			      PIECE_MARK "{\"checkpoint\":{\"id\":%d,\"run\":\"gpt\",\"ranks\":1,"
					 "\"uuid\":\"" UUID "\",\"step\":%d00,\"time\":1.5,"
					 "\"healthy\":true,\"logical_bytes\":9223372036854775000,"
					 "\"tags\":[%s],\"metrics\":{\"loss\":0.%d}},\"policy\":{"
					 "\"keep_last\":1,\"keep_daily\":1,\"max_size\":1},"
					 "\"parts\":[{\"name\":\"%s\",\"bytes\":1}]}",
			      id, id, id == 2 ? "\"a\"" : "", id, part_name_text(&name).text);
	}
	seed_take(&out);
}

static void seed(void)
{
	seed_part(2, 0);
	seed_part(40, 0);
	seed_part(4, 5);
	for (const char *letter = "rls012345"; *letter; letter++)
		seed_commits(*letter);
}

const struct target object_target = { "object", seed, run };
