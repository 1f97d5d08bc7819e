/* Decides what a policy keeps. Order is by id alone; only keep_within and keep_daily see a clock.
 */
#include "proto/retention.h"

#include "proto/field.h"
#include "proto/frame.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* An item under a sort key. Among equal keys the newest comes first. */
struct ranked {
	long double key;
	size_t index;
};

static int compare_ranked(const void *left, const void *right)
{
	const struct ranked *a = left, *b = right;
	if (a->key != b->key)
		return a->key < b->key ? -1 : 1;
	return (a->index < b->index) - (a->index > b->index);
}

static void mark_superseded(struct retention_item *items, size_t count, struct ranked *order)
{
	size_t used = 0;
	for (size_t i = 0; i < count; i++)
		if (items[i].complete)
			order[used++] = (struct ranked){ (long double)items[i].step, i };
	qsort(order, used, sizeof(*order), compare_ranked);
	for (size_t i = 1; i < used; i++)
		items[order[i].index].superseded = order[i].key == order[i - 1].key;
}

/* Lower is better; NaN if the item cannot be best. */
static double score(const struct retention_item *item, const char *metric, bool highest)
{
	double value = json_metric_value(json_object_get(item->metrics, metric));
	if (!item->complete || !item->healthy || !isfinite(value))
		return NAN;
	return highest ? -value : value;
}

static void keep_best(const json_t *rule, struct retention_item *items, size_t count,
		      struct ranked *order)
{
	bool highest = strcmp(field_text(rule, "mode"), "max") == 0;
	size_t used = 0;
	for (size_t i = 0; i < count; i++) {
		double value = score(&items[i], field_text(rule, "metric"), highest);
		if (!isnan(value))
			order[used++] = (struct ranked){ value, i };
	}
	qsort(order, used, sizeof(*order), compare_ranked);

	/* A step that was saved again counts once, by its best save. */
	size_t chosen = 0;
	for (size_t i = 0; i < used && (int64_t)chosen < field_integer(rule, "count"); i++) {
		struct retention_item *item = &items[order[i].index];
		size_t same = 0;
		while (same < chosen && items[order[same].index].step != item->step)
			same++;
		if (same < chosen)
			continue;
		item->keep |= KEEP_BEST;
		order[chosen++] = order[i];
	}
}

static void keep_protected(struct retention_item *items, size_t count)
{
	bool seen_complete = false, seen_healthy = false;
	for (size_t i = count; i-- > 0;) {
		struct retention_item *item = &items[i];
		item->keep |= (item->tagged ? KEEP_TAGGED : 0) | (item->in_use ? KEEP_IN_USE : 0);
		if (!seen_complete)
			item->keep |= item->complete ? KEEP_NEWEST : KEEP_UNFINISHED;
		if (!seen_healthy && item->complete && item->healthy)
			item->keep |= KEEP_HEALTHY;
		seen_complete |= item->complete;
		seen_healthy |= item->complete && item->healthy;
	}
}

static int local_day(double time_s)
{
	time_t when = time_s > 0 && time_s < 1e12 ? (time_t)time_s : 0;
	struct tm parts;
	return localtime_r(&when, &parts) ? parts.tm_year * 400 + parts.tm_yday : 0;
}

static void keep_daily(int64_t days, struct retention_item *items, size_t count,
		       struct ranked *order)
{
	size_t used = 0;
	for (size_t i = 0; days > 0 && i < count; i++)
		if (items[i].complete && !items[i].superseded)
			order[used++] = (struct ranked){ -local_day(items[i].time_s), i };
	qsort(order, used, sizeof(*order), compare_ranked);
	for (size_t i = 0; i < used && days > 0; i++) {
		if (i == 0 || order[i].key != order[i - 1].key) {
			items[order[i].index].keep |= KEEP_DAILY;
			days--;
		}
	}
}

static bool has_keep_rule(const json_t *policy)
{
	const char *name;
	json_t *value;
	json_object_foreach((json_t *)policy, name, value)
		if (strncmp(name, "keep_", 5) == 0)
			return true;
	return false;
}

/* `newer` counts the distinct complete steps after this item. */
static void apply_rules(const json_t *policy, double now_s, int64_t newer,
			struct retention_item *item)
{
	int64_t every = field_integer(policy, "keep_every"),
		within_s = field_integer(policy, "keep_within");
	if (!has_keep_rule(policy))
		item->keep |= KEEP_ALL;
	if (item->complete && !item->superseded) {
		if (newer < field_integer(policy, "keep_last"))
			item->keep |= KEEP_LAST;
		if (every > 0 && item->step % every == 0)
			item->keep |= KEEP_EVERY;
		if (within_s > 0 && now_s - item->time_s <= (double)within_s)
			item->keep |= KEEP_WITHIN;
	}

	const json_t *thin = json_object_get(policy, "thin");
	if (!item->complete || !item->keep || item->keep & KEEP_PROTECTED)
		return;
	for (size_t i = 0; i < json_array_size(thin); i++)
		if (newer >= field_integer(json_array_get(thin, i), "keep"))
			item->thin_rules |= 1U << i;
}

int retention_decide(const json_t *policy, double now_s, struct retention_item *items, size_t count,
		     struct error *err)
{
	struct ranked *order = calloc(count + 1, sizeof(*order));
	if (!order)
		return error_memory(err);
	for (size_t i = 0; i < count; i++) {
		items[i].superseded = false;
		items[i].keep = items[i].thin_rules = 0;
	}
	mark_superseded(items, count, order);
	keep_protected(items, count);
	keep_daily(field_integer(policy, "keep_daily"), items, count, order);
	const json_t *best = json_object_get(policy, "keep_best");
	for (size_t i = 0; i < json_array_size(best); i++)
		keep_best(json_array_get(best, i), items, count, order);
	free(order);

	int64_t newer = 0;
	for (size_t i = count; i-- > 0;) {
		apply_rules(policy, now_s, newer, &items[i]);
		newer += items[i].complete && !items[i].superseded;
	}
	return 0;
}

const char *retention_metric(const json_t *policy, const json_t *metrics)
{
	const json_t *rule = json_array_get(json_object_get(policy, "keep_best"), 0);
	if (rule)
		return field_text(rule, "metric");

	const char *name, *choice = NULL;
	int choice_merit = -1;
	json_t *value;
	json_object_foreach((json_t *)metrics, name, value) {
		int merit = strcasestr(name, "loss") ? 1 + !!strcasestr(name, "val") : 0;
		if (merit > choice_merit) {
			choice = name;
			choice_merit = merit;
		}
	}
	return choice;
}

ptrdiff_t retention_best(const json_t *policy, const struct retention_item *items, size_t count)
{
	const json_t *rule = json_array_get(json_object_get(policy, "keep_best"), 0);
	const char *metric = retention_metric(policy, NULL);
	for (size_t i = count; !metric && i-- > 0;) {
		metric = retention_metric(NULL, items[i].metrics);
		if (metric && !strcasestr(metric, "loss"))
			metric = NULL;
	}

	bool highest = strcmp(field_text(rule, "mode"), "max") == 0;
	ptrdiff_t best = -1;
	double best_score = INFINITY;
	for (size_t i = 0; metric && i < count; i++) {
		double value = score(&items[i], metric, highest);
		if (value <= best_score) {
			best = (ptrdiff_t)i;
			best_score = value;
		}
	}
	return best;
}

json_t *retention_reasons(const struct retention_item *item)
{
	static const char *const names[] = {
		"newest",      "newest healthy", "best",	 "tagged",
		"in use",      "unfinished",	 "keep-last",	 "keep-every",
		"keep-within", "keep-daily",	 "no keep rule",
	};
	if (!item->keep && !item->complete)
		return json_pack("[s]", "incomplete");
	if (!item->keep)
		return json_pack("[s]", item->superseded ? "superseded" : "no rule keeps it");

	unsigned keep =
		item->keep & KEEP_NEWEST ? item->keep & ~(unsigned)KEEP_HEALTHY : item->keep;
	json_t *reasons = json_array();
	for (size_t bit = 0; bit < sizeof(names) / sizeof(*names); bit++)
		if (keep & 1U << bit)
			json_array_append_new(reasons, json_string(names[bit]));
	return reasons;
}
