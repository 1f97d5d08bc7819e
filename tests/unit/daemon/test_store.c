/* Packs, manifests and commit files, in a real store folder, and their recovery. */
#include "daemon/index/database.h"
#include "daemon/store/commit.h"
#include "daemon/store/manifest.h"
#include "daemon/store/pack.h"
#include "daemon/upkeep/recovery.h"
#include "tests/unit/suite.h"

#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define RECORDS 40

static struct error err;
static struct store store;
static char folder[] = "/tmp/ckptd-store-XXXXXX";

static void open_store(void)
{
	ck_assert_ptr_nonnull(mkdtemp(folder));
	ck_assert_int_eq(store_open(&store, folder, (struct store_options){ 0 }, &err), 0);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
	(void)status, (void)kind, (void)walk;
	return remove(path);
}

static void remove_store(void)
{
	store_close(&store);
	ck_assert_int_eq(nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS), 0);
}

static void flip(const char *section, uint64_t number, const char *suffix, long offset)
{
	char path[128];
	snprintf(path, sizeof(path), "%s/%s/%016llx.%s", folder, section,
		 (unsigned long long)number, suffix);
	FILE *file = fopen(path, "r+");
	ck_assert_ptr_nonnull(file);
	fseek(file, offset, offset < 0 ? SEEK_END : SEEK_SET);
	int byte = fgetc(file);
	fseek(file, -1, SEEK_CUR);
	fputc(byte ^ 1, file);
	fclose(file);
}

static const uint64_t chunk_counts[] = { 0, 1, 128, 129, 100000 };

START_TEST(a_manifest_of_any_length_finds_every_byte)
{
	uint64_t count = chunk_counts[_i], end = 0;
	struct manifest_chunk *chunks = calloc(count + 1, sizeof(*chunks));
	for (uint64_t i = 0; i < count; i++)
		chunks[i] = (struct manifest_chunk){ end += 1 + test_random_below(1000),
						     digest_of(&i, sizeof(i)) };
	struct manifest_draft contents = { "layout", 6, NULL, 0, chunks, count };
	struct draft draft;
	struct manifest *manifest;
	ck_assert_int_eq(manifest_write(&store, &contents, &draft, &err), 0);
	ck_assert_int_eq(draft_publish(&store, &draft, STORE_KEY(SECTION_MANIFESTS, 1), &err), 0);
	ck_assert_int_eq(manifest_open(&store, 1, &manifest, &err), 0);

	struct chunk_place found;
	for (int round = 0; count > 0 && round < 2000; round++) {
		uint64_t index = round < 2 ? round * (count - 1) : test_random_below(count);
		ck_assert(manifest_chunk_holding(manifest, chunks[index].end - 1, &found, &err) ==
				  0 &&
			  found.index == index &&
			  memcmp(&found.digest, &chunks[index].digest, DIGEST_BYTES) == 0);
	}
	ck_assert_int_eq(manifest_chunk_holding(manifest, end, &found, &err), ERROR_INVALID);
	manifest_close(manifest);

	if (count > 0) {
		flip("manifests", 1, "manifest", -20);
		ck_assert_int_eq(manifest_open(&store, 1, &manifest, &err), 0);
		ck_assert_int_eq(manifest_chunk_at(manifest, count - 1, &found, &err),
				 ERROR_DAMAGED);
		manifest_close(manifest);
	}
	free(chunks);
}
END_TEST

/* Of every size, up to the largest that a block must hold; a thread changes every few. */
static struct pack_writer *write_pack(uint8_t *block)
{
	struct pack_writer *writer;
	ck_assert_int_eq(pack_writer_new(&store, 7, &writer, &err), 0);
	for (int i = 0; i < RECORDS; i++) {
		if (i % 8 == 0)
			pack_lend(writer, block);
		uint32_t size = i % 13 == 5 ? CHUNK_BYTES_MAX : 8 + test_random_below(1U << i % 20);
		uint8_t *body = pack_next_body(writer, i % 2);
		test_random_fill(body, size);
		struct record record = { .codec = i % 2 ? CODEC_DELTA : CODEC_RAW,
					 .plain_bytes = size,
					 .body_bytes = size,
					 .digest = digest_of(body, size) };
		ck_assert_int_eq(pack_add(writer, record, &err), 0);
		if (i % 8 == 7)
			ck_assert_int_eq(pack_take_back(writer, &err), 0);
	}
	ck_assert_int_eq(pack_publish(&writer, 1, &err), 0);
	return writer;
}

static void expect_records(uint64_t number, uint8_t *block, bool whole, size_t count)
{
	struct pack_contents contents;
	struct pack_reader reader = { .store = &store, .block = block };
	ck_assert_int_eq(pack_read_contents(&store, number, &contents, &err), 0);
	ck_assert(contents.uid == 7 && contents.whole == whole);
	ck_assert_uint_eq(BUFFER_COUNT(&contents.records, struct record), count);
	for (size_t i = 0; i < count; i++) {
		struct record listed = BUFFER_ITEMS(&contents.records, struct record)[i], read;
		const uint8_t *body;
		ck_assert_int_eq(pack_read_record(&reader, number, listed.offset,
						  record_bytes(&listed), &read, &body, &err),
				 0);
		struct digest digest = digest_of(body, read.body_bytes);
		ck_assert_mem_eq(&digest, &listed.digest, DIGEST_BYTES);
	}
	pack_reader_rest(&reader);
	buffer_free(&contents.records);
}

START_TEST(a_pack_gives_back_its_records_even_without_its_table)
{
	uint8_t *block = aligned_alloc(FS_BLOCK_BYTES, PACK_BLOCK_BYTES);
	struct pack_writer *writer = write_pack(block);
	uint64_t number = writer->contents.number;
	expect_records(number, block, true, RECORDS);

	flip("packs", number, "pack", -100);
	expect_records(number, block, false, RECORDS);
	flip("packs", number, "pack",
	     (long)BUFFER_ITEMS(&writer->contents.records, struct record)[5].offset + 10);
	expect_records(number, block, false, RECORDS - 1);
	pack_writer_free(writer);
	free(block);
}
END_TEST

static int fill_index(void *service, struct error *failure)
{
	return recovery_reconcile(service, failure);
}

static void open_index(struct service *service)
{
	service->store = store;
	ck_assert_int_eq(index_open(store.fd, fill_index, service, &service->index, &err), 0);
}

/* Makes a few chunks count as so many changes that their batch is committed. */
static void swell_batch(void *index, int kind, const char *db, const char *table, sqlite3_int64 row)
{
	(void)kind, (void)db, (void)row;
	if (strcmp(table, "chunk") == 0)
		((struct index *)index)->committed_changes = INT32_MIN;
}

static int die(void *context, sqlite3 *db, const char *name, int pages)
{
	(void)context, (void)db, (void)name, (void)pages;
	return raise(SIGKILL);
}

START_TEST(a_kill_between_the_rows_of_a_recovery_and_their_keys_loses_no_chunk)
{
	uint8_t *block = aligned_alloc(FS_BLOCK_BYTES, PACK_BLOCK_BYTES);
	struct pack_writer *writer = write_pack(block);
	struct service service = { 0 };
	pid_t child = fork();
	if (child == 0) {
		open_index(&service);
		sqlite3_update_hook(service.index->db, swell_batch, service.index);
		sqlite3_wal_hook(service.index->db, die, NULL);
		_exit(recovery_start(&service, &err));
	}
	int status;
	ck_assert(waitpid(child, &status, 0) == child && WIFSIGNALED(status));

	const struct record *records = BUFFER_ITEMS(&writer->contents.records, struct record);
	struct indexed_chunk found;
	uint64_t known_pack;
	open_index(&service);
	ck_assert(index_highest_number(service.index, &known_pack, &err) == 0 && known_pack > 0);
	ck_assert_int_eq(index_chunk_get(service.index, 7, &records[0].digest, &found, &err),
			 ERROR_NOT_FOUND);
	ck_assert_int_eq(recovery_start(&service, &err), 0);
	for (int i = RECORDS; i-- > 0;) {
		ck_assert_int_eq(
			index_chunk_get(service.index, 7, &records[i].digest, &found, &err), 0);
		ck_assert_uint_eq(found.offset, records[i].offset);
	}
	index_close(service.index);
	pack_writer_free(writer);
	free(block);
}
END_TEST

START_TEST(a_commit_file_that_lists_a_rank_twice_is_damaged_and_not_complete)
{
	struct commit commit;
	ck_assert_int_eq(commit_init(&commit, 1, 1, &err), 0);
	commit.ranks = 2;
	for (int i = 0; i < 2; i++)
		ck_assert_int_eq(commit_add_part(&commit, (struct commit_part){ 0 }, &err), 0);
	commit.complete = false;
	ck_assert_int_eq(commit_write(&store, &commit, &err), 0);
	commit_free(&commit);
	ck_assert_int_eq(commit_read(&store, 1, 1, &commit, &err), ERROR_DAMAGED);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("store");
	TCase *all = tcase_create("all");
	tcase_add_checked_fixture(all, open_store, remove_store);
	tcase_add_loop_test(all, a_manifest_of_any_length_finds_every_byte, 0,
			    sizeof(chunk_counts) / sizeof(*chunk_counts));
	tcase_add_test(all, a_pack_gives_back_its_records_even_without_its_table);
	tcase_add_test(all, a_kill_between_the_rows_of_a_recovery_and_their_keys_loses_no_chunk);
	tcase_add_test(all, a_commit_file_that_lists_a_rank_twice_is_damaged_and_not_complete);
	suite_add_tcase(suite, all);
	return suite;
}
