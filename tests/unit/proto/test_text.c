/* What users type: sizes, durations, names and policies. */
#include "proto/name.h"
#include "proto/quantity.h"
#include "proto/rules/policy.h"
#include "tests/unit/suite.h"

#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof(*(array))))

static struct error err;

struct spelling {
	const char *text;
	int64_t value; /* -1: refused */
};

static const struct spelling sizes[] = {
	{ "4096", 4096 },
	{ "2TB", 2000000000000 },
	{ " 2 GiB ", 2147483648 },
	{ "1.5g", 1610612736 },
	{ "0.1 mb", 100000 },
	{ "3\xc2\xa0kB", 3000 },
	{ "", -1 },
	{ "-1", -1 },
	{ "1,5GB", -1 },
	{ "1e9", -1 },
	{ "2 GB x", -1 },
	{ "9999999PB", -1 },
	{ "GB", -1 },
};

static const struct spelling durations[] = {
	{ "36h", 129600 },	{ "15 min", 900 }, { "1d12h", 129600 },
	{ "2 Weeks", 1209600 }, { "0", 0 },	   { "36", -1 },
	{ "3M", -1 },		{ "1y", -1 },	   { "", -1 },
};

static void check_spelling(int (*parse)(const char *, uint64_t *, struct error *),
			   struct spelling spelling)
{
	uint64_t value = UINT64_MAX;
	int rc = parse(spelling.text, &value, &err);
	ck_assert_int_eq((int64_t)value, spelling.value);
	ck_assert(rc == 0 || strstr(err.message, spelling.text));
}

START_TEST(a_size_is_read_or_refused_by_name)
{
	check_spelling(size_parse, sizes[_i]);
}
END_TEST

START_TEST(a_duration_is_read_or_refused_by_name)
{
	check_spelling(duration_parse, durations[_i]);
}
END_TEST

START_TEST(a_tag_cannot_look_like_another_reference)
{
	const char *refused[] = { "latest", "healthy", "best", "12",  "-1",   "id:3",
				  "id:x",   "",	       "a@b",  "a\n", "\xff", "\xc2\x9b" };
	for (int i = 0; i < COUNT(refused); i++)
		ck_assert_msg(tag_check(refused[i], &err) == ERROR_INVALID, "%s", refused[i]);
	ck_assert_int_eq(tag_check("v1.2 \xe2\x9c\x93", &err), 0);
}
END_TEST

START_TEST(a_policy_prints_as_it_would_be_typed)
{
	const char *rules[][2] = { { "thin", "optimizer.*:2" }, { "keep_last", "3" },
				   { "keep-best", "val_loss" }, { "keep-best", "top:5:max:2" },
				   { "keep-within", "1d 12h" }, { "max-size", "2 GiB" } };
	json_t *policy = json_object();
	for (int i = 0; i < COUNT(rules); i++)
		ck_assert_int_eq(policy_add(policy, rules[i][0], rules[i][1], &err), 0);
	struct buffer text = { 0 };
	policy_format(policy, &text);
	ck_assert_str_eq(buffer_text(&text),
			 "--keep-last 3 --keep-best val_loss:min:1 --keep-best top:5:max:2 "
			 "--keep-within 36h --max-size 2GiB --thin 'optimizer.*:2'");
	buffer_free(&text);
	json_decref(policy);
}
END_TEST

START_TEST(a_rule_that_could_be_misread_is_refused)
{
	const char *rules[][2] = { { "keep-last", "0" },	{ "keep-last", "-1" },
				   { "keep-best", "accuracy" }, { "keep-best", "loss:lowest" },
				   { "thin", "optimizer" },	{ "keep-lats", "3" } };
	for (int i = 0; i < COUNT(rules); i++) {
		json_t *policy = json_object();
		ck_assert_int_eq(policy_add(policy, rules[i][0], rules[i][1], &err), ERROR_INVALID);
		ck_assert_ptr_nonnull(strstr(err.message, rules[i][0]));
		json_decref(policy);
	}
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("text");
	TCase *all = tcase_create("all");
	tcase_add_loop_test(all, a_size_is_read_or_refused_by_name, 0, COUNT(sizes));
	tcase_add_loop_test(all, a_duration_is_read_or_refused_by_name, 0, COUNT(durations));
	tcase_add_test(all, a_tag_cannot_look_like_another_reference);
	tcase_add_test(all, a_policy_prints_as_it_would_be_typed);
	tcase_add_test(all, a_rule_that_could_be_misread_is_refused);
	suite_add_tcase(suite, all);
	return suite;
}
