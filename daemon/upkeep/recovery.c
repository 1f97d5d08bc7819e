/* Compares each section's files with the index, and indexes those that are new or changed. The seal
 * is a number that a clean stop leaves in the index; while it matches the sections' folders, a
 * start can skip the comparison. */
#include "daemon/upkeep/recovery.h"

#include "daemon/core/catalog.h"
#include "daemon/core/health.h"

#include <stdlib.h>

/* The seal has this value while packs are being indexed, which takes several rounds. If a start
 * finds it, the index may list a pack without its deltas, which would pass for dead, or hold a
 * chunk that cannot be looked up. The index is then rebuilt. */
#define SEAL_HALF_ADOPTED 2

/* How a section differs from the index; both are lists of struct store_key. */
struct difference {
	struct buffer unknown; /* to the index */
	struct buffer changed; /* written since, or gone */
};

static void difference_free(struct difference *difference)
{
	buffer_free(&difference->unknown);
	buffer_free(&difference->changed);
}

static bool has_changed(struct store *store, const struct indexed_file *file)
{
	/* Packs are not compared. They never change, and a save checks a pack that has. */
	struct fs_status status;
	struct error ignored;
	return file->key.section != SECTION_PACKS &&
	       (store_stat(store, file->key, &status, &ignored) < 0 || status.mark != file->mark);
}

static int compare_section(struct service *service, enum section section,
			   struct difference *difference, struct error *err)
{
	struct buffer listed = { 0 }, indexed = { 0 };

	/* What the last daemon, or another thread, renamed or unlinked may not have reached the
	 * disk yet. The sync comes second, so that it covers all that the listing shows. */
	int rc = store_list(&service->store, section, &listed, err);
	if (rc == 0)
		rc = store_sync(&service->store, section, err);
	if (rc == 0)
		rc = index_files(service->index, section, &indexed, err);

	const struct store_key *keys = BUFFER_ITEMS(&listed, struct store_key);
	const struct indexed_file *files = BUFFER_ITEMS(&indexed, struct indexed_file);
	size_t key_count = BUFFER_COUNT(&listed, struct store_key);
	size_t file_count = BUFFER_COUNT(&indexed, struct indexed_file);
	for (size_t k = 0, f = 0; rc == 0 && (k < key_count || f < file_count);) {
		int order = k == key_count ? 1 : -1;
		if (k < key_count && f < file_count)
			order = store_key_compare(&keys[k], &files[f].key);
		if (order < 0)
			buffer_put(&difference->unknown, &keys[k], sizeof(*keys));
		else if (order > 0 || has_changed(&service->store, &files[f]))
			buffer_put(&difference->changed, &files[f].key, sizeof(*keys));
		k += order <= 0;
		f += order >= 0;
	}
	if (key_count > 0)
		store_pass_number(&service->store, keys[key_count - 1].number);
	buffer_free(&listed);
	buffer_free(&indexed);
	return difference->unknown.failed || difference->changed.failed ? error_memory(err) : rc;
}

static int mirror_files(struct service *service, const struct buffer *list, struct error *err)
{
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(list, struct store_key); i++) {
		struct store_key key = BUFFER_ITEMS(list, struct store_key)[i];
		rc = key.section == SECTION_RUNS
			     ? catalog_reindex_run(service, key.number, err)
			     : catalog_reindex_commit(service, key.number, key.id, err);
	}
	return rc;
}

/* An index that lost its last transactions may know a pack, but not the damage found in it. */
static int add_damaged_packs(struct store *store, struct buffer *packs, struct error *err)
{
	struct buffer files = { 0 };
	size_t unknown_count = BUFFER_COUNT(packs, struct store_key);
	int rc = store_list(store, SECTION_DAMAGE, &files, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&files, struct store_key); i++) {
		struct store_key key =
			STORE_KEY(SECTION_PACKS, BUFFER_ITEMS(&files, struct store_key)[i].number);
		struct fs_status status;
		if (store_stat(store, key, &status, err) == 0 &&
		    !(unknown_count > 0 &&
		      bsearch(&key, packs->data, unknown_count, sizeof(key), store_key_compare)))
			buffer_put(packs, &key, sizeof(key));
	}
	buffer_free(&files);
	return packs->failed ? error_memory(err) : rc;
}

static int adopt_packs(struct service *service, const struct buffer *keys, struct error *err)
{
	int64_t seal;
	int rc = index_get_seal(service->index, &seal, err);
	if (rc == 0 && seal == SEAL_HALF_ADOPTED)
		return index_rebuild(service->index, "its last recovery was cut short", err);
	if (rc == 0 && (rc = index_set_seal(service->index, SEAL_HALF_ADOPTED, err)) == 0) {
		index_keys_hold(service->index);
		rc = index_keys_release(service->index, recovery_adopt_packs(service, keys, err),
					err);
	}
	return rc < 0 ? rc : index_set_seal(service->index, 0, err);
}

static int reconcile(struct service *service, struct error *err)
{
	struct difference packs = { 0 }, runs = { 0 }, commits = { 0 };
	service->orphans_possible = true;
	int rc = compare_section(service, SECTION_PACKS, &packs, err);
	if (rc == 0 && packs.changed.size > 0) {
		/* Its chunks may have other records, which only reading every pack can tell. */
		rc = index_rebuild(service->index, "a pack that it lists is gone", err);
		goto out;
	}
	if (rc < 0 || (rc = add_damaged_packs(&service->store, &packs.unknown, err)) < 0 ||
	    (rc = adopt_packs(service, &packs.unknown, err)) < 0 ||
	    (rc = compare_section(service, SECTION_RUNS, &runs, err)) < 0 ||
	    (rc = compare_section(service, SECTION_COMMITS, &commits, err)) < 0 ||
	    (rc = mirror_files(service, &runs.unknown, err)) < 0 ||
	    (rc = mirror_files(service, &commits.unknown, err)) < 0 ||
	    (rc = mirror_files(service, &commits.changed, err)) < 0 ||
	    (rc = mirror_files(service, &runs.changed, err)) < 0 ||
	    (rc = catalog_settle(service, err)) < 0)
		goto out;
	rc = health_review(service, UID_ANY, HEALTH_ALL, err);
out:
	difference_free(&packs);
	difference_free(&runs);
	difference_free(&commits);
	return rc;
}

int recovery_reconcile(struct service *service, struct error *err)
{
	struct index_batch batch = { .large = true };
	index_batch_begin(service->index, &batch);
	return index_batch_end(service->index, &batch, reconcile(service, err), err);
}

/* Changes whenever a file is added to a section, replaced or removed. Always odd. */
static int64_t seal_of_sections(const struct store *store)
{
	int64_t marks[SECTION_DRAFTS] = { 0 };
	for (enum section section = 0; section < SECTION_DRAFTS; section++) {
		struct fs_status status;
		if (fs_stat(store->sections[section], "", &status) == 0)
			marks[section] = status.mark;
	}
	return (int64_t)(checksum_of(marks, sizeof(marks)) | 1);
}

int recovery_start(struct service *service, struct error *err)
{
	int64_t seal;
	uint64_t highest;
	int rc = index_get_seal(service->index, &seal, err);
	if (rc == 0 && seal != seal_of_sections(&service->store))
		rc = recovery_reconcile(service, err);
	if (rc == 0)
		rc = index_set_seal(service->index, 0, err);
	if (rc == 0 && (rc = index_highest_number(service->index, &highest, err)) == 0)
		store_pass_number(&service->store, highest);
	return rc;
}

int recovery_seal(struct service *service, struct error *err)
{
	uint64_t run;
	int64_t id;
	int rc = index_find_uncounted(service->index, &run, &id, err);
	if (rc != ERROR_NOT_FOUND || service->stale || service->orphans_possible ||
	    service->pack_unread || service->store.halt_reason)
		return rc == ERROR_NOT_FOUND ? 0 : rc;

	/* The next start will not look for a manifest that a power cut has brought back. */
	if ((rc = store_sync(&service->store, SECTION_MANIFESTS, err)) < 0)
		return rc;
	return index_set_seal(service->index, seal_of_sections(&service->store), err);
}
