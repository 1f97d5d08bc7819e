/* The policy engine, against its promises and on random runs. */
#include "proto/frame.h"
#include "proto/rules/policy.h"
#include "proto/rules/retention.h"
#include "tests/unit/suite.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define ITEMS_MAX 24
#define NOW_S 1.8e9

static struct error err;

static void add_rule(json_t *policy, const char *rule, const char *prefix, uint64_t bound,
		     const char *suffix)
{
	char value[64];
	snprintf(value, sizeof(value), "%s%d%s", prefix, 1 + (int)test_random_below(bound), suffix);
	if (test_random_below(2))
		ck_assert_msg(policy_add(policy, rule, value, &err) == 0, "%s", err.message);
}

static json_t *random_policy(void)
{
	json_t *policy = json_object();
	add_rule(policy, "keep-last", "", 4, "");
	add_rule(policy, "keep-every", "", 6, "");
	add_rule(policy, "keep-best", test_random_below(2) ? "score:max:" : "score:min:", 3, "");
	add_rule(policy, "keep-within", "", 72, "h");
	add_rule(policy, "keep-daily", "", 3, "");
	add_rule(policy, "thin", "optimizer:", 3, "");
	return policy;
}

/* Steps repeat and roll back, clocks lie, and metrics are missing or not numbers. */
static size_t random_run(struct retention_item *items)
{
	size_t count = test_random_below(ITEMS_MAX + 1);
	for (size_t i = 0; i < count; i++) {
		double scores[] = { NAN, INFINITY, -INFINITY, 0, 1, 2, 3, (double)test_random() };
		items[i] = (struct retention_item){
			.id = (int64_t)i + 1,
			.step = (int64_t)test_random_below(12),
			.time_s = NOW_S + 86400.0 * (2.0 - (double)test_random_below(1000) / 100),
			.complete = test_random_below(5),
			.healthy = test_random_below(3),
			.tagged = !test_random_below(8),
			.in_use = !test_random_below(8),
		};
		if (test_random_below(5))
			items[i].metrics = json_pack("{s:o}", "score",
						     json_metric(scores[test_random_below(8)]));
	}
	return count;
}

static bool can_be_best(const struct retention_item *item, double *score)
{
	*score = json_metric_value(json_object_get(item->metrics, "score"));
	return item->complete && item->healthy && isfinite(*score);
}

static bool is_protected(const json_t *policy, const struct retention_item *items, size_t count,
			 size_t index)
{
	const struct retention_item *item = &items[index];
	const json_t *rule = json_array_get(json_object_get(policy, "keep_best"), 0);
	double sign = rule && json_string_value(json_object_get(rule, "mode"))[1] == 'a' ? -1 : 1;
	double own = 0, other;
	bool newest = item->complete, healthy = newest && item->healthy;
	bool best = rule && can_be_best(item, &own);
	for (size_t i = 0; i < count; i++) {
		newest &= i <= index || !items[i].complete;
		healthy &= i <= index || !items[i].complete || !items[i].healthy;
		if (best && can_be_best(&items[i], &other))
			best = sign * own < sign * other || (own == other && i <= index);
	}
	return newest || healthy || best || item->tagged || item->in_use;
}

START_TEST(no_protected_checkpoint_is_ever_chosen)
{
	size_t dropped = 0, thinned = 0, wronged = 0;
	for (int round = 0; round < 3000; round++) {
		struct retention_item items[ITEMS_MAX];
		size_t count = random_run(items);
		json_t *policy = random_policy();
		ck_assert_int_eq(retention_decide(policy, NOW_S, items, count, &err), 0);
		for (size_t i = 0; i < count; i++) {
			dropped += !items[i].keep;
			thinned += items[i].thin_rules != 0;
			wronged += is_protected(policy, items, count, i) &&
				   (!(items[i].keep & KEEP_PROTECTED) || items[i].thin_rules);
		}
		for (size_t i = 0; i < count; i++)
			json_decref((json_t *)items[i].metrics);
		json_decref(policy);
	}
	ck_assert_uint_eq(wronged, 0);
	ck_assert(dropped > 0 && thinned > 0);
}
END_TEST

START_TEST(keep_rules_add_up)
{
	size_t wrong = 0;
	for (int round = 0; round < 500; round++) {
		struct retention_item items[ITEMS_MAX];
		size_t count = random_run(items), rules = 0;
		json_t *policy = random_policy(), *value;
		bool kept_by_one[ITEMS_MAX] = { false };
		const char *name;
		json_object_del(policy, "thin");
		json_object_foreach(policy, name, value) {
			json_t *alone = json_pack("{s:O}", name, value);
			retention_decide(alone, NOW_S, items, count, &err);
			for (size_t i = 0; i < count; i++)
				kept_by_one[i] |= items[i].keep != 0;
			json_decref(alone);
			rules++;
		}
		ck_assert_int_eq(retention_decide(policy, NOW_S, items, count, &err), 0);
		for (size_t i = 0; i < count; i++) {
			wrong += (items[i].keep != 0) != (kept_by_one[i] || rules == 0);
			json_decref((json_t *)items[i].metrics);
		}
		json_decref(policy);
	}
	ck_assert_uint_eq(wrong, 0);
}
END_TEST

START_TEST(keep_last_goes_by_id_and_counts_a_step_once)
{
	const int64_t steps[] = { 600, 800, 1000, 1200, 1200, 1200, 100 };
	const bool kept[] = { false, false, true, false, false, true, true };
	struct retention_item items[7];
	for (int i = 0; i < 7; i++)
		items[i] = (struct retention_item){ .id = i + 1,
						    .step = steps[i],
						    .time_s = NOW_S - i * 1e6,
						    .complete = true,
						    .healthy = true };
	json_t *policy = json_pack("{s:i}", "keep_last", 3);
	ck_assert_int_eq(retention_decide(policy, NOW_S, items, 7, &err), 0);
	for (int i = 0; i < 7; i++)
		ck_assert_int_eq(items[i].keep != 0, kept[i]);
	json_decref(policy);
}
END_TEST

START_TEST(keep_daily_keeps_the_newest_of_each_day)
{
	struct retention_item items[6];
	for (int i = 0; i < 6; i++) {
		int day = i / 2;
		items[i] = (struct retention_item){
			.id = i + 1, .step = i, .time_s = NOW_S + day * 86400.0, .complete = true
		};
	}
	json_t *policy = json_pack("{s:i}", "keep_daily", 2);
	ck_assert_int_eq(retention_decide(policy, NOW_S, items, 6, &err), 0);
	for (int i = 0; i < 6; i++)
		ck_assert_int_eq(items[i].keep != 0, i == 3 || i == 5);
	json_decref(policy);
}
END_TEST

/* A letter for each step: 's' is sound and 'n' is not, and capitals are abandoned. */
static size_t run_of(const char *kinds, const int64_t *steps, struct retention_item *items)
{
	for (size_t i = 0; kinds[i]; i++)
		items[i] = (struct retention_item){
			.id = (int64_t)i + 1,
			.step = steps[i],
			.complete = true,
			.healthy = tolower(kinds[i]) == 's',
			.standing = isupper(kinds[i]) ? ABANDONED : ON_LINE,
		};
	return strlen(kinds);
}

START_TEST(the_furthest_step_stays_until_a_sound_line_reaches_it)
{
	static const struct {
		const char *kinds;
		int64_t steps[4];
		const char *kept;
	} cases[] = {
		{ "sSSs", { 1, 8, 9, 2 }, "--++" },  { "sSSs", { 1, 8, 9, 9 }, "---+" },
		{ "sSSs", { 1, 8, 9, 10 }, "---+" }, { "sSNs", { 1, 8, 9, 2 }, "-+++" },
		{ "sSSn", { 1, 8, 9, 9 }, "+-++" },  { "sSSn", { 1, 8, 9, 10 }, "+-++" },
	};
	json_t *policy = json_pack("{s:i}", "keep_last", 1);
	for (size_t c = 0; c < sizeof(cases) / sizeof(*cases); c++) {
		struct retention_item items[4];
		size_t count = run_of(cases[c].kinds, cases[c].steps, items);
		ck_assert_int_eq(retention_decide(policy, NOW_S, items, count, &err), 0);
		char kept[5] = "";
		for (size_t i = 0; i < count; i++)
			kept[i] = items[i].keep & KEEP_PROTECTED ? '+' : items[i].keep ? '?' : '-';
		ck_assert_msg(strcmp(kept, cases[c].kept) == 0, "case %zu keeps %s", c, kept);
	}
	json_decref(policy);
}
END_TEST

START_TEST(a_rule_that_cannot_rank_deletes_and_thins_nothing)
{
	struct retention_item items[3];
	size_t count = run_of("sss", (const int64_t[]){ 1, 2, 3 }, items);
	json_t *policy = json_object(), *other = json_pack("{s:f}", "val_loss", 1.0),
	       *wanted = json_pack("{s:f}", "val_los", 1.0);
	ck_assert(policy_add(policy, "keep-last", "1", &err) == 0 &&
		  policy_add(policy, "keep-best", "val_los:min", &err) == 0 &&
		  policy_add(policy, "thin", "optimizer:1", &err) == 0);

	items[1].metrics = other;
	ck_assert_int_eq(retention_decide(policy, NOW_S, items, count, &err), 0);
	for (size_t i = 0; i < count; i++)
		ck_assert(items[i].keep & KEEP_PROTECTED && !items[i].thin_rules);
	ck_assert(retention_is_held_up(items, count));
	ck_assert_int_eq(retention_check(policy, items, count, &err), ERROR_INVALID);
	ck_assert_ptr_nonnull(strstr(err.message, "did you mean \"val_loss\""));

	/* It is enough that one checkpoint has the metric. */
	items[1].metrics = wanted;
	ck_assert_int_eq(retention_check(policy, items, count, &err), 0);
	ck_assert_int_eq(retention_decide(policy, NOW_S, items, count, &err), 0);
	ck_assert(!items[0].keep && items[1].keep == KEEP_BEST);
	ck_assert(!retention_is_held_up(items, count));
	json_decref(wanted);
	json_decref(other);
	json_decref(policy);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("retention");
	TCase *all = tcase_create("all");
	tcase_add_test(all, no_protected_checkpoint_is_ever_chosen);
	tcase_add_test(all, keep_rules_add_up);
	tcase_add_test(all, keep_last_goes_by_id_and_counts_a_step_once);
	tcase_add_test(all, keep_daily_keeps_the_newest_of_each_day);
	tcase_add_test(all, the_furthest_step_stays_until_a_sound_line_reaches_it);
	tcase_add_test(all, a_rule_that_cannot_rank_deletes_and_thins_nothing);
	suite_add_tcase(suite, all);
	return suite;
}
