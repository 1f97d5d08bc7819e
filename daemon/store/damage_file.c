/* Reads and writes damage files. */
#include "daemon/store/damage_file.h"

#include "daemon/store/json_file.h"

int damage_file_read(struct store *store, uint64_t pack, struct buffer *offsets, struct error *err)
{
	json_t *object;
	int rc = json_file_read(store, STORE_KEY(SECTION_DAMAGE, pack), &object, err);
	if (rc < 0)
		return rc == -ENOENT ? 0 : rc;
	const json_t *list = json_object_get(object, "offsets");
	for (size_t i = 0; i < json_array_size(list); i++)
		buffer_u64(offsets, (uint64_t)json_integer_value(json_array_get(list, i)));
	json_decref(object);
	return offsets->failed ? error_memory(err) : 0;
}

int damage_file_write(struct store *store, uint64_t pack, const struct buffer *offsets,
		      struct error *err)
{
	struct store_key key = STORE_KEY(SECTION_DAMAGE, pack);
	if (offsets->size == 0)
		return store_unlink(store, key, err);
	json_t *list = json_array();
	for (size_t i = 0; i < BUFFER_COUNT(offsets, uint64_t); i++)
		json_array_append_new(list, json_integer(BUFFER_ITEMS(offsets, json_int_t)[i]));
	return json_file_write(store, key, json_pack("{s:o}", "offsets", list), err);
}

int damage_files_remove_orphans(struct store *store, struct error *err)
{
	struct buffer keys = { 0 };
	int rc = store_list(store, SECTION_DAMAGE, &keys, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&keys, struct store_key); i++) {
		struct store_key key = BUFFER_ITEMS(&keys, struct store_key)[i];
		struct fs_status status;
		if (store_stat(store, STORE_KEY(SECTION_PACKS, key.number), &status, err) ==
		    -ENOENT)
			rc = store_unlink(store, key, err);
	}
	buffer_free(&keys);
	return rc;
}
