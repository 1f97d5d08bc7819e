/* A cut is the array [position, step, before]. It abandons what is ordered after that position and
 * step, and has a position below `before`. Cuts are listed oldest first. */
#include "proto/rules/lineage.h"

#include "proto/field.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define ID_BITS 40

static int compare(int64_t a, int64_t b)
{
	return (a > b) - (a < b);
}

int64_t position_of(int64_t generation, int64_t id)
{
	if (generation <= 0)
		return id;
	return (MIN(generation, GENERATION_MAX) << ID_BITS) + MIN(id, (1LL << ID_BITS) - 1);
}

int64_t position_generation(int64_t position)
{
	return position >> ID_BITS;
}

int place_compare(struct place a, struct place b)
{
	if (a.position != b.position)
		return compare(a.position, b.position);
	return a.step != b.step ? compare(a.step, b.step) : compare(a.id, b.id);
}

struct place lineage_place(const json_t *lineage, int64_t step, int64_t id)
{
	int64_t position = field_integer(lineage, "position");
	if (position <= 0)
		position = position_of(field_integer(lineage, "generation"), id);
	return (struct place){ position, step, id };
}

struct place checkpoint_place(const json_t *checkpoint)
{
	return lineage_place(json_object_get(checkpoint, "lineage"),
			     field_integer(checkpoint, "step"), field_integer(checkpoint, "id"));
}

json_t *checkpoint_summary(const json_t *checkpoint)
{
	static const char *const names[] = { "id",     "step",	"time", "lineage",
					     "origin", "owner", "run" };
	json_t *summary = json_object();
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		json_object_set_new(summary, names[i],
				    json_deep_copy(json_object_get(checkpoint, names[i])));
	return summary;
}

/* The last place before the cut. Any save of that step stays on the line. */
static struct place cut_start(const json_t *cut)
{
	return (struct place){ json_integer_value(json_array_get(cut, 0)),
			       json_integer_value(json_array_get(cut, 1)), INT64_MAX };
}

enum standing lineage_standing(const json_t *newest, struct place place)
{
	size_t index;
	json_t *cut;
	json_array_foreach(json_object_get(newest, "cuts"), index, cut) {
		struct place start = cut_start(cut);
		if (place_compare(place, start) > 0 &&
		    place.position < json_integer_value(json_array_get(cut, 2)))
			return start.position == 0 ? ABANDONED_BY_RESTART : ABANDONED;
	}
	return ON_LINE;
}

json_t *lineage_after(struct place parent, const json_t *inherited, int64_t position, bool cuts_off)
{
	int64_t generation = position_generation(position);
	cuts_off |= generation > position_generation(parent.position);
	json_t *cuts = json_array(), *cut;
	size_t index;
	int failed = 0;

	/* The new cut covers those that begin after the parent. */
	json_array_foreach(json_object_get(inherited, "cuts"), index, cut)
		if (!cuts_off || place_compare(cut_start(cut), parent) < 0)
			failed |= json_array_append_new(cuts, json_deep_copy(cut));
	if (cuts_off)
		failed |= json_array_append_new(
			cuts, json_pack("[III]", (json_int_t)parent.position,
					(json_int_t)parent.step, (json_int_t)position));

	/* The oldest rollback is forgotten first. The first cut is spared, as it may be a restart.
	 */
	if (json_array_size(cuts) > CUTS_MAX)
		json_array_remove(cuts, 1);
	json_t *lineage = json_pack(
		"{s:o?,s:o*,s:o*,s:o*,s:o}", "parent", parent.id ? json_integer(parent.id) : NULL,
		"generation", generation ? json_integer(generation) : NULL, "adopted",
		json_deep_copy(json_object_get(inherited, "adopted")), "forked_from",
		json_deep_copy(json_object_get(inherited, "forked_from")), "cuts", cuts);
	if (!failed)
		return lineage;
	json_decref(lineage);
	return NULL;
}

json_t *lineage_before(struct place successor, const json_t *inherited)
{
	json_t *lineage = lineage_after((struct place){ 0 }, inherited, 0, false);
	if (json_object_set_new(lineage, "position", json_integer(successor.position)) == 0)
		return lineage;
	json_decref(lineage);
	return NULL;
}

int lineage_check(const json_t *lineage, struct error *err)
{
	json_t *cuts = json_object_get(lineage, "cuts"), *cut;
	bool sound = json_is_object(lineage) && json_array_size(cuts) <= CUTS_MAX;
	size_t index;
	json_int_t number;
	json_array_foreach(cuts, index, cut)
		sound = sound && json_unpack(cut, "[III!]", &number, &number, &number) == 0;
	return sound ? 0
		     : error_set(err, ERROR_INVALID,
				 "a lineage is an object with up to %d cuts of three integers",
				 CUTS_MAX);
}

struct sortable {
	struct place place;
	size_t index;
	json_t *item;
};

static int compare_sortables(const void *left, const void *right)
{
	const struct sortable *a = left, *b = right;
	int order = place_compare(a->place, b->place);
	return order ? order : compare((int64_t)a->index, (int64_t)b->index);
}

int lineage_sort(json_t *items, const char *field, struct error *err)
{
	size_t count = json_array_size(items);
	struct sortable *order = calloc(count + 1, sizeof(*order));
	if (!order)
		return error_memory(err);
	for (size_t i = 0; i < count; i++) {
		json_t *item = json_incref(json_array_get(items, i));
		order[i] = (struct sortable){
			checkpoint_place(field ? json_object_get(item, field) : item), i, item
		};
	}
	qsort(order, count, sizeof(*order), compare_sortables);
	for (size_t i = 0; i < count; i++)
		json_array_set_new(items, i, order[i].item);
	free(order);
	return 0;
}

int lineage_trace(json_t *checkpoints, struct error *err)
{
	int rc = lineage_sort(checkpoints, NULL, err);
	json_t *checkpoint, *newest = NULL;
	size_t index;
	json_array_foreach(checkpoints, index, checkpoint)
		if (field_flag(checkpoint, "complete"))
			newest = json_object_get(checkpoint, "lineage");
	json_array_foreach(checkpoints, index, checkpoint) {
		bool abandoned = lineage_standing(newest, checkpoint_place(checkpoint)) != ON_LINE;
		if (rc == 0 &&
		    json_object_set_new(checkpoint, "abandoned", json_boolean(abandoned)) < 0)
			rc = error_memory(err);
	}
	return rc;
}

static bool share(const json_t *a, const json_t *b, const char *field)
{
	return *field_text(a, field) && strcmp(field_text(a, field), field_text(b, field)) == 0;
}

/* Whether the script of one origin lies in the working folder of the other. */
static bool holds_script(const json_t *holder, const json_t *other)
{
	const char *folder = field_text(holder, "folder"), *script = field_text(other, "script");
	const char *slash = strrchr(script, '/');
	return slash && strlen(folder) == (size_t)(slash - script) &&
	       strncmp(folder, script, strlen(folder)) == 0;
}

static const char *origin_name(const json_t *origin, bool by_folder)
{
	bool has_script = !by_folder && *field_text(origin, "digest");
	return field_text(origin, has_script ? "script" : "folder");
}

int origin_check(const json_t *newest, const json_t *writer, const char *run, struct error *err)
{
	if (json_object_size(newest) == 0 || json_object_size(writer) == 0)
		return 0;

	/* An edited script keeps its path, and a moved one its digest. Only scripts have a digest:
	 * a notebook or an installed program belongs to the project in whose folder it runs. */
	bool same_folder = share(newest, writer, "folder") || share(newest, writer, "folder_id");
	bool both_scripts = *field_text(newest, "digest") && *field_text(writer, "digest");
	bool same = share(newest, writer, "script") || share(newest, writer, "digest") ||
		    (!both_scripts &&
		     (same_folder || holds_script(newest, writer) || holds_script(writer, newest)));
	bool folder_differs =
		field_flag(newest, "by_folder") && field_flag(writer, "by_folder") && !same_folder;
	if (same && !folder_differs)
		return 0;
	return error_set(err, ERROR_CONFLICT,
			 "run \"%s\" belongs to %s, and this is %s, which looks like another "
			 "project. Give the run another name, or take it over with adopt=True",
			 run, origin_name(newest, folder_differs),
			 origin_name(writer, folder_differs));
}

int owner_check(const json_t *there, const char *owner, const json_t *lineage, struct error *err)
{
	const char *theirs = field_text(there, "owner");
	if (!*theirs || strcmp(theirs, owner) == 0 ||
	    strcmp(theirs, field_text(lineage, "adopted")) == 0)
		return 0;
	return error_set(
		err, ERROR_CONFLICT,
		"the remote's run \"%s\" belongs to user %s, and this one to user %s. Give "
		"each user a prefix or folder of their own, or take the run over with "
		"adopt=True",
		field_text(there, "run"), theirs, owner);
}
