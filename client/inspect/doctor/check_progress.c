/* Finds a checkpoint whose weights are all those of the one before. Counters, random states and the
 * optimizer's moments go on changing beside a stale model, so they do not count. */
#include "client/inspect/diff/distance.h"
#include "client/inspect/diff/pairing.h"
#include "client/inspect/doctor/check.h"
#include "client/inspect/doctor/previous.h"
#include "client/inspect/element.h"

static bool is_tensor(const struct leaf *leaf)
{
	return leaf->tensor && !leaf->tie && tensor_bytes(leaf->tensor);
}

static bool is_float_array(const struct leaf *leaf)
{
	return is_tensor(leaf) && element_is_inexact(element_dtype(leaf->tensor)) &&
	       tensor_elements(leaf->tensor) > 1;
}

static bool is_weight(const struct leaf *leaf)
{
	return is_float_array(leaf) && !names_optimizer(leaf->key) && !names_optimizer(leaf->tree);
}

static bool selects_any(const struct catalog *catalog, bool (*selects)(const struct leaf *))
{
	catalog_foreach(leaf, catalog)
		if (selects(leaf))
			return true;
	return false;
}

static int compare_with(struct checkup *checkup, struct catalog *previous, struct error *err)
{
	struct catalog *catalog = checkup->catalog;
	bool (*selects)(const struct leaf *) = selects_any(catalog, is_weight) ? is_weight
					       : selects_any(catalog, is_float_array)
						       ? is_float_array
					       : catalog->source->info ? is_tensor
								       : is_weight;
	struct pairing pairing;
	if (pairing_by_key(previous, catalog, &pairing, err) < 0)
		return error_code(err);
	size_t count = 0;
	catalog_foreach(leaf, catalog) {
		if (!selects(leaf))
			continue;
		const struct leaf *earlier = pairing_partner(&pairing, AFTER, leaf);
		bool same = false;
		if (earlier && earlier->tensor &&
		    distance_is_zero((struct view){ previous->source, earlier->tensor },
				     (struct view){ catalog->source, leaf->tensor }, &same,
				     err) < 0)
			return error_code(err);
		if (!same)
			return 0;
		count++;
	}
	if (count)
		checkup_add(
			checkup,
			(struct finding){ "unchanged", "", NULL,
					  "Check that the state is taken anew for each save, and "
					  "that the optimizer steps." },
			"nothing changed in the weights since %s: all %zu are the same, bit for "
			"bit",
			previous->source->name, count);
	return 0;
}

/* What is wrong with the previous checkpoint is no fault of this one. */
int check_progress(struct checkup *checkup, struct error *err)
{
	struct source *source;
	struct catalog previous = { 0 };
	int rc = previous_open(checkup->client, checkup->catalog->source, &source, err);
	if (rc == 0 && source)
		rc = catalog_read(source, &previous, err);
	if (rc == 0 && source)
		rc = compare_with(checkup, &previous, err);
	catalog_close(&previous);
	return rc == -ENOMEM || rc == ERROR_TIMEOUT || rc == ERROR_DISCONNECTED ? rc : 0;
}
