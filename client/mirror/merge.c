#include "client/mirror/merge.h"

#include "client/mirror/view.h"
#include "client/remote/marks.h"
#include "client/remote/tags.h"
#include "proto/field.h"
#include "proto/rules/annotation.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int set_flag(json_t *entry, const char *name, bool value)
{
	return json_object_set_new(entry, name, json_boolean(value));
}

/* A commit that cannot be read has only its id, and is taken for the stores' checkpoint of that id.
 */
static json_t *entry_for(json_t *by_uuid, const json_t *checkpoint)
{
	const char *uuid = field_text(checkpoint, "uuid"), *other;
	char key[64];
	json_t *entry;
	if (!*uuid)
		json_object_foreach(by_uuid, other, entry)
			if (field_integer(entry, "id") == field_integer(checkpoint, "id"))
				return entry;
	snprintf(key, sizeof(key), "%s %lld", uuid, *uuid ? 0 : field_integer(checkpoint, "id"));
	if ((entry = json_object_get(by_uuid, key)))
		return entry;
	entry = json_copy((json_t *)checkpoint);
	json_t *fields = json_pack("{s:[],s:{},s:[],s:b,s:b,s:b}", "tags", "holders", "unmarked_at",
				   "complete", false, "damaged", false, "thinned", false);
	if (json_object_update_new(entry, fields) < 0) {
		json_decref(entry);
		return NULL;
	}
	return json_object_set_new(by_uuid, key, entry) < 0 ? NULL : entry;
}

/* What any copy says holds for the checkpoint. A damaged copy does not tell whether it diverged.
 * `marks` may be NULL, and otherwise leave out the tags that were taken off on another node. */
static int absorb(json_t *entry, const json_t *copy, const json_t *marks)
{
	bool diverged = field_integer(copy, "nan_count") > 0 ||
			!(field_flag(copy, "healthy") || field_flag(copy, "damaged"));
	int failed = set_flag(entry, "diverged", field_flag(entry, "diverged") || diverged);
	failed |= set_flag(entry, "complete",
			   field_flag(entry, "complete") || field_flag(copy, "complete"));
	size_t index;
	json_t *tag;
	struct error ignored;
	json_array_foreach(json_object_get(copy, "tags"), index, tag)
		if (json_is_string(tag) &&
		    !marks_say_removed(marks, field_text(copy, "uuid"), json_string_value(tag)))
			tags_change(entry, json_string_value(tag), false, &ignored);
	return failed | annotations_merge(entry, copy, &ignored);
}

static int add_stored(json_t *by_uuid, const json_t *checkpoint, size_t store, const json_t *marks)
{
	json_t *entry = entry_for(by_uuid, checkpoint);
	if (!entry)
		return -1;
	char index[24];
	snprintf(index, sizeof(index), "%zu", store);
	int failed = absorb(entry, checkpoint, marks) | set_flag(entry, "local", true);
	failed |= json_object_set(json_object_get(entry, "holders"), index,
				  json_object_get(checkpoint, "parts"));
	if (!field_flag(checkpoint, "complete"))
		failed |= json_array_append_new(json_object_get(entry, "unmarked_at"),
						json_integer((json_int_t)store));
	failed |= set_flag(entry, "damaged",
			   field_flag(entry, "damaged") || field_flag(checkpoint, "damaged"));
	return failed | set_flag(entry, "thinned",
				 field_flag(entry, "thinned") || field_flag(checkpoint, "thinned"));
}

static int add_mirrored(json_t *by_uuid, const json_t *checkpoint)
{
	json_t *entry = entry_for(by_uuid, checkpoint);
	if (!entry)
		return -1;
	bool is_sound = !field_flag(checkpoint, "damaged"),
	     is_thinned = field_flag(checkpoint, "thinned");
	bool is_preferred = !field_flag(entry, "local") ||
			    (is_sound && (field_flag(entry, "damaged") ||
					  field_flag(entry, "thinned") != is_thinned));
	int failed = absorb(entry, checkpoint, NULL) | set_flag(entry, "remote", true);
	failed |= set_flag(entry, "on_mirror", is_sound) |
		  set_flag(entry, "prefers_mirror", is_preferred);
	if (is_preferred)
		failed |= set_flag(entry, "damaged", !is_sound) |
			  set_flag(entry, "thinned", is_thinned);
	return failed;
}

/* What a store has yet to send to the mirror holds already. A removal yields to a tag that was
 * added elsewhere. */
static void apply_changes(json_t *by_uuid, const json_t *store)
{
	size_t index;
	json_t *change;
	json_array_foreach(json_object_get(json_object_get(store, "mirror"), "changes"), index,
			   change) {
		char key[64];
		struct error ignored;
		snprintf(key, sizeof(key), "%s 0", field_text(change, "uuid"));
		json_t *entry = json_object_get(by_uuid, key);
		if (entry && field_present(change, "tag"))
			tags_change(entry, field_text(change, "tag"), field_flag(change, "delete"),
				    &ignored);
		else if (field_flag(change, "force") ||
			 json_array_size(json_object_get(entry, "tags")) == 0)
			json_object_del(by_uuid, key);
	}
}

/* Each is a lineage, or the marks of a remote. */
static bool is_same_claim(const json_t *a, const json_t *b)
{
	return field_integer(a, "generation") == field_integer(b, "generation") &&
	       strcmp(field_text(a, "writer"), field_text(b, "writer")) == 0;
}

/* A writer that could not reach the mirror has only assumed its generation, and its lineage says
 * how much it had `seen`. Unless it has taken the generation since, it has lost to a writer that
 * took the same one, and to any earlier writer that the mirror has heard from beyond that. */
static bool has_lost_generation(const json_t *entry, const json_t *remote)
{
	const json_t *lineage = json_object_get(entry, "lineage");
	const json_t *marks = json_object_get(remote, "marks");
	if (field_flag(entry, "remote") || !field_present(lineage, "seen") ||
	    is_same_claim(marks, lineage))
		return false;

	/* A later generation may have resumed from it, and the cuts of that one tell. */
	int64_t generation = field_integer(lineage, "generation");
	bool is_beaten = field_integer(marks, "generation") == generation;
	size_t index;
	json_t *other;
	json_array_foreach(view_checkpoints(remote), index, other) {
		const json_t *own = json_object_get(other, "lineage");
		if (is_same_claim(own, lineage))
			return false;
		is_beaten |= field_integer(own, "generation") <= generation &&
			     checkpoint_place(other).position > field_integer(lineage, "seen");
	}
	return is_beaten;
}

static int finish_entry(json_t *entry, const json_t *remote)
{
	size_t ranks = (size_t)field_integer(entry, "ranks"), index;
	bool *held = calloc(ranks + 1, sizeof(*held));
	json_t *lacking = json_array(), *parts, *rank;
	const char *store;
	int failed = !held;
	json_object_foreach(json_object_get(entry, "holders"), store, parts)
		json_array_foreach(parts, index, rank)
			if (held && (size_t)json_integer_value(rank) < ranks)
				held[json_integer_value(rank)] = true;
	for (size_t i = 0; held && i < ranks; i++)
		if (!held[i])
			failed |= json_array_append_new(lacking, json_integer((json_int_t)i));
	free(held);

	bool is_complete = field_flag(entry, "complete") || json_array_size(lacking) == 0;
	failed |= json_object_set_new(entry, "lacking", lacking) |
		  set_flag(entry, "complete", is_complete);
	failed |= set_flag(entry, "healthy",
			   !field_flag(entry, "diverged") && !field_flag(entry, "damaged"));
	if (remote)
		failed |= set_flag(entry, "mirrored", field_flag(entry, "on_mirror"));
	return failed | set_flag(entry, "stale", has_lost_generation(entry, remote));
}

/* Only now is the newest known, whose cuts say what is abandoned. */
static int trace(struct merged *merged, bool has_remote)
{
	const json_t *newest = NULL;
	json_t *entry;
	size_t index;
	json_array_foreach(merged->checkpoints, index, entry)
		if (field_flag(entry, "complete") && !field_flag(entry, "stale"))
			newest = entry;
	int64_t generation = position_generation(checkpoint_place(newest).position);

	int failed = 0;
	json_array_foreach(merged->checkpoints, index, entry) {
		struct retention_item *item = &merged->items[index];
		*item = retention_item_of(entry, newest);
		bool is_left_over = has_remote && !field_flag(entry, "remote") &&
				    position_generation(item->position) < generation;
		bool is_stale =
			field_flag(entry, "stale") || (is_left_over && item->standing != ON_LINE);
		item->complete &= !is_stale;
		item->doubtful =
			is_left_over && json_array_size(json_object_get(entry, "lacking")) > 0;
		failed |= set_flag(entry, "stale", is_stale) |
			  set_flag(entry, "doubtful", item->doubtful) |
			  set_flag(entry, "abandoned", is_stale || item->standing != ON_LINE);
	}
	return failed;
}

int merge_views(const json_t *stores, const json_t *remote, struct merged *merged,
		struct error *err)
{
	*merged = (struct merged){ .checkpoints = json_array() };
	json_t *by_uuid = json_object(), *store, *checkpoint;
	size_t at, index;
	const json_t *marks = json_object_get(remote, "marks");
	int failed = !by_uuid;
	json_array_foreach(stores, at, store)
		json_array_foreach(view_checkpoints(store), index, checkpoint)
			failed |= add_stored(by_uuid, checkpoint, at, marks);
	json_array_foreach(view_checkpoints(remote), index, checkpoint)
		failed |= add_mirrored(by_uuid, checkpoint);
	json_array_foreach(stores, at, store)
		apply_changes(by_uuid, store);

	const char *key;
	json_object_foreach(by_uuid, key, checkpoint)
		if (!marks_say_removed(marks, field_text(checkpoint, "uuid"), ""))
			failed |= finish_entry(checkpoint, remote) |
				  json_array_append(merged->checkpoints, checkpoint);
	json_decref(by_uuid);

	merged->count = json_array_size(merged->checkpoints);
	merged->items = calloc(merged->count + 1, sizeof(*merged->items));
	if (failed || !merged->items || lineage_sort(merged->checkpoints, NULL, err) < 0 ||
	    trace(merged, remote))
		return error_memory(err);
	return 0;
}

void merged_free(struct merged *merged)
{
	json_decref(merged->checkpoints);
	free(merged->items);
	*merged = (struct merged){ 0 };
}

int merged_check_owner(const struct merged *merged, const json_t *remote, struct error *err)
{
	const json_t *here = NULL, *entry;
	for (size_t i = 0; (entry = json_array_get(merged->checkpoints, i)); i++) {
		if (field_flag(entry, "local") && field_flag(entry, "remote"))
			return 0;
		here = field_flag(entry, "local") ? entry : here;
	}
	return here ? owner_check(view_newest(remote), field_text(here, "owner"),
				  json_object_get(here, "lineage"), err)
		    : 0;
}

void merged_entry_strip(json_t *entry)
{
	static const char *const names[] = { "holders",	 "unmarked_at", "lacking",	  "local",
					     "remote",	 "on_mirror",	"prefers_mirror", "stale",
					     "doubtful", "diverged",	"freed_bytes" };
	if (!field_flag(entry, "local"))
		json_array_clear(json_object_get(entry, "parts"));
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		json_object_del(entry, names[i]);
}
