/* Decides what a policy keeps. Only keep_within and keep_daily see a clock. */
#include "proto/rules/retention.h"

#include "proto/field.h"
#include "proto/frame.h"
#include "proto/suggest.h"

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

/* Of the saves of one step, the last one on the line stands, or else the last one. */
static void mark_superseded(struct retention_item *items, size_t count, struct ranked *order)
{
	size_t used = 0;
	for (size_t i = 0; i < count; i++)
		if (items[i].complete)
			order[used++] = (struct ranked){
				2.0L * items[i].step + (items[i].standing != ON_LINE), i
			};
	qsort(order, used, sizeof(*order), compare_ranked);
	for (size_t i = 1; i < used; i++)
		items[order[i].index].superseded =
			items[order[i].index].step == items[order[i - 1].index].step;
}

/* The first item since the run's last restart. */
static size_t line_start(const struct retention_item *items, size_t count)
{
	while (count > 0 && items[count - 1].standing != ABANDONED_BY_RESTART)
		count--;
	return count;
}

static ptrdiff_t framework_best(const struct retention_item *items, size_t count)
{
	const struct retention_item *namer = NULL;
	for (size_t i = 0; i < count; i++)
		if (items[i].complete && items[i].standing == ON_LINE && items[i].names_best)
			namer = &items[i];
	ptrdiff_t best = -1;
	for (size_t i = 0; namer && i < count; i++)
		if (items[i].step == namer->best_step && items[i].complete && items[i].healthy &&
		    (best < 0 || items[i].standing == ON_LINE || items[best].standing != ON_LINE))
			best = (ptrdiff_t)i;
	return best;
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
		if (!item->doubtful)
			order[chosen++] = order[i];
	}
}

static void keep_protected(struct retention_item *items, size_t count)
{
	struct retention_item *newest = NULL, *sound = NULL, *furthest = NULL,
			      *furthest_sound = NULL;
	for (size_t i = count; i-- > 0;) {
		struct retention_item *item = &items[i];
		item->keep |= (item->tagged ? KEEP_TAGGED : 0) | (item->in_use ? KEEP_IN_USE : 0);
		if (!newest)
			item->keep |= item->complete ? KEEP_NEWEST : KEEP_UNFINISHED;
		if (!item->complete)
			continue;
		newest = newest ? newest : item;

		/* An abandoned one is the way back only while the line has none that is healthy. */
		if (item->healthy &&
		    (!sound || (sound->standing != ON_LINE && item->standing == ON_LINE)))
			sound = item;
		if (item->step > (furthest ? furthest : newest)->step && !item->superseded)
			furthest = item;
		if (item->healthy && (!furthest_sound || item->step > furthest_sound->step))
			furthest_sound = item;
	}
	if (sound)
		sound->keep |= KEEP_HEALTHY;
	if (furthest)
		furthest->keep |= KEEP_FURTHEST;

	/* A line that has diverged on its way past that step has not replaced it. */
	if (sound && furthest_sound->step > sound->step)
		furthest_sound->keep |= KEEP_FURTHEST;
	ptrdiff_t best = framework_best(items, count);
	if (best >= 0)
		items[best].keep |= KEEP_BEST;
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

/* `newer` counts the distinct complete steps on the line after this item. */
static void apply_rules(const json_t *policy, double now_s, int64_t newer,
			struct retention_item *item)
{
	int64_t every = field_integer(policy, "keep_every"),
		within_s = field_integer(policy, "keep_within");
	if (!has_keep_rule(policy))
		item->keep |= KEEP_ALL;
	if (item->complete && !item->superseded) {
		if (item->standing == ON_LINE && newer < field_integer(policy, "keep_last"))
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

int64_t retention_best_step(const json_t *meta)
{
	const char *text = field_text(meta, "best_step");
	size_t digits = strspn(text, "0123456789");
	return digits > 0 && digits < 19 && !text[digits] ? strtoll(text, NULL, 10) : -1;
}

struct retention_item retention_item_of(const json_t *checkpoint, const json_t *newest)
{
	struct place place = checkpoint_place(checkpoint);
	int64_t best_step = retention_best_step(json_object_get(checkpoint, "meta"));
	return (struct retention_item){
		.id = place.id,
		.step = place.step,
		.time_s = field_number(checkpoint, "time"),
		.complete = field_flag(checkpoint, "complete"),
		.healthy = field_flag(checkpoint, "healthy"),
		.tagged = json_array_size(json_object_get(checkpoint, "tags")) > 0,
		.metrics = json_object_get(checkpoint, "metrics"),
		.position = place.position,
		.standing = lineage_standing(json_object_get(newest, "lineage"), place),
		.names_best = best_step >= 0,
		.best_step = best_step,
	};
}

static bool any_has_metric(const struct retention_item *items, size_t count, const char *metric)
{
	for (size_t i = count; i-- > 0;)
		if (json_object_get(items[i].metrics, metric))
			return true;
	return false;
}

int retention_check(const json_t *policy, const struct retention_item *items, size_t count,
		    struct error *err)
{
	const char *absent = NULL, *name;
	json_t *rule, *value;
	size_t index;
	json_array_foreach(json_object_get(policy, "keep_best"), index, rule)
		if (count > 0 && !any_has_metric(items, count, field_text(rule, "metric")))
			absent = field_text(rule, "metric");
	if (!absent)
		return 0;

	struct suggestion suggestion = { .typed = absent };
	const char *other = NULL;
	for (size_t i = 0; i < count; i++) {
		json_object_foreach((json_t *)items[i].metrics, name, value) {
			suggestion_offer(&suggestion, name);
			other = name;
		}
	}
	other = suggestion.best ? suggestion.best : other;
	return error_set(err, ERROR_INVALID,
			 "no checkpoint has the metric \"%s\" that keep-best ranks by, so none is "
			 "deleted%s%s%s",
			 absent, other ? "; did you mean \"" : "", other ? other : "",
			 other ? "\"?" : "");
}

bool retention_is_held_up(const struct retention_item *items, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (items[i].keep == KEEP_UNRANKED)
			return true;
	return false;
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

	/* A line that was begun again has a best of its own, beside the best of all. */
	const json_t *best = json_object_get(policy, "keep_best");
	size_t start = line_start(items, count);
	for (size_t i = 0; i < json_array_size(best); i++) {
		keep_best(json_array_get(best, i), items, count, order);
		if (start > 0)
			keep_best(json_array_get(best, i), items + start, count - start, order);
	}
	free(order);

	struct error unranked;
	bool is_unranked = retention_check(policy, items, count, &unranked) < 0;
	int64_t newer = 0;
	for (size_t i = count; i-- > 0;) {
		items[i].keep |= is_unranked && items[i].complete ? KEEP_UNRANKED : 0;
		apply_rules(policy, now_s, newer, &items[i]);
		newer += items[i].complete && !items[i].superseded && items[i].standing == ON_LINE;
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

static ptrdiff_t best_by_metric(const json_t *policy, const struct retention_item *items,
				size_t first, size_t count)
{
	const json_t *rule = json_array_get(json_object_get(policy, "keep_best"), 0);
	const char *metric = retention_metric(policy, NULL);
	for (size_t i = count; !metric && i-- > first;) {
		metric = retention_metric(NULL, items[i].metrics);
		if (metric && !strcasestr(metric, "loss"))
			metric = NULL;
	}

	bool highest = strcmp(field_text(rule, "mode"), "max") == 0;
	ptrdiff_t best = -1;
	double best_score = INFINITY;
	for (size_t i = first; metric && i < count; i++) {
		double value = score(&items[i], metric, highest);
		if (value <= best_score && !items[i].doubtful) {
			best = (ptrdiff_t)i;
			best_score = value;
		}
	}
	return best;
}

ptrdiff_t retention_best(const json_t *policy, const struct retention_item *items, size_t count)
{
	ptrdiff_t best = framework_best(items, count);
	if (best < 0 || items[best].doubtful)
		best = best_by_metric(policy, items, line_start(items, count), count);
	return best < 0 ? best_by_metric(policy, items, 0, count) : best;
}

json_t *retention_reasons(const struct retention_item *item)
{
	static const char *const names[] = {
		"newest",
		"newest healthy",
		"best",
		"tagged",
		"in use",
		"unfinished",
		"keep-last",
		"keep-every",
		"keep-within",
		"keep-daily",
		"no keep rule",
		"furthest",
		"keep-best lacks its metric",
	};
	if (!item->keep && !item->complete)
		return json_pack("[s]", "incomplete");
	if (!item->keep && item->superseded)
		return json_pack("[s]", "superseded");
	if (!item->keep)
		return json_pack("[s]",
				 item->standing != ON_LINE ? "abandoned" : "no rule keeps it");

	unsigned keep =
		item->keep & KEEP_NEWEST ? item->keep & ~(unsigned)KEEP_HEALTHY : item->keep;
	json_t *reasons = json_array();
	for (size_t bit = 0; bit < sizeof(names) / sizeof(*names); bit++)
		if (keep & 1U << bit)
			json_array_append_new(reasons, json_string(names[bit]));
	return reasons;
}
