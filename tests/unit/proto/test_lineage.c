/* Cuts, order and origins, with no daemon. */
#include "proto/field.h"
#include "proto/limits.h"
#include "proto/rules/lineage.h"
#include "tests/unit/suite.h"

#include <string.h>

#define SAVES 40

static struct error err;

static json_t *parse(const char *text)
{
	json_t *value = json_loads(text, 0, NULL);
	ck_assert_ptr_nonnull(value);
	return value;
}

/* The step of each is its id. Id 0 is no checkpoint, and so the parent of a restart. */
static struct place place_of(int64_t id)
{
	return (struct place){ id, id, id };
}

START_TEST(cuts_abandon_exactly_what_is_no_ancestor)
{
	size_t wrong = 0, abandoned = 0;
	for (int round = 0; round < 200; round++) {
		json_t *lineages[SAVES + 1] = { NULL };
		int64_t parents[SAVES + 1] = { 0 };
		for (int64_t id = 1; id <= SAVES; id++) {
			int64_t parent =
				test_random_below(3) ? id - 1 : (int64_t)test_random_below(id);
			parents[id] = parent;
			lineages[id] = lineage_after(place_of(parent), lineages[parent], id,
						     parent != id - 1);
			for (int64_t other = id, ancestor = id; other > 0; other--) {
				bool on_line =
					lineage_standing(lineages[id], place_of(other)) == ON_LINE;
				wrong += on_line != (other == ancestor);
				abandoned += !on_line;
				ancestor = other == ancestor ? parents[other] : ancestor;
			}
		}
		for (int id = 1; id <= SAVES; id++)
			json_decref(lineages[id]);
	}
	ck_assert_uint_eq(wrong, 0);
	ck_assert_uint_gt(abandoned, 0);
}
END_TEST

START_TEST(too_many_rollbacks_forget_the_oldest_but_not_the_restart)
{
	json_t *lineage = lineage_after(place_of(0), NULL, 2, true);
	int64_t id = 2;
	for (int i = 0; i < CUTS_MAX; i++, id += 2) {
		json_t *next = lineage_after(place_of(id), lineage, id + 2, true);
		json_decref(lineage);
		lineage = next;
	}
	ck_assert_int_eq(lineage_check(lineage, &err), 0);
	ck_assert_int_eq(lineage_standing(lineage, place_of(1)), ABANDONED_BY_RESTART);
	ck_assert_int_eq(lineage_standing(lineage, place_of(3)), ON_LINE);
	ck_assert_int_eq(lineage_standing(lineage, place_of(5)), ABANDONED);
	ck_assert_int_eq(lineage_standing(lineage, place_of(id)), ON_LINE);
	json_decref(lineage);
}
END_TEST

START_TEST(a_trace_orders_history_and_heeds_only_a_complete_checkpoint)
{
	json_t *checkpoints =
		parse("[{\"id\":5,\"step\":0,\"complete\":false,\"lineage\":{\"cuts\":[[0,0,5]]}},"
		      " {\"id\":4,\"step\":5,\"complete\":true,\"lineage\":{\"position\":1}},"
		      " {\"id\":3,\"step\":15,\"complete\":true,\"lineage\":{\"cuts\":[[1,10,3]]}},"
		      " {\"id\":2,\"step\":20,\"complete\":true}, "
		      "{\"id\":1,\"step\":10,\"complete\":true}]");
	const int64_t ids[] = { 4, 1, 2, 3, 5 };
	ck_assert_int_eq(lineage_trace(checkpoints, &err), 0);
	for (size_t i = 0; i < 5; i++) {
		const json_t *checkpoint = json_array_get(checkpoints, i);
		ck_assert_int_eq(field_integer(checkpoint, "id"), ids[i]);
		ck_assert_int_eq(field_flag(checkpoint, "abandoned"), ids[i] == 2);
	}
	json_decref(checkpoints);
}
END_TEST

START_TEST(a_malformed_lineage_is_refused)
{
	json_t *lineages = parse("[[], {\"cuts\":[1]}, {\"cuts\":[[1,2]]}, {\"cuts\":[[1,2,3,4]]},"
				 " {\"cuts\":[[1,2,\"3\"]]}]");
	for (size_t i = 0; i < json_array_size(lineages); i++)
		ck_assert_int_eq(lineage_check(json_array_get(lineages, i), &err), ERROR_INVALID);
	json_decref(lineages);
}
END_TEST

static json_t *origin(const char *script, const char *digest, const char *folder)
{
	return json_pack("{s:s*,s:s*,s:s*}", "script", script, "digest", digest, "folder", folder);
}

START_TEST(only_another_project_is_refused)
{
	static const struct {
		const char *script, *digest, *folder;
		int rc;
	} writers[] = {
		{ "/a/train.py", "2", "/x", 0 }, /* edited */
		{ "/b/train.py", "1", "/b", 0 }, /* moved */
		{ NULL, NULL, "/a", 0 },	 /* a notebook beside the script */
		{ NULL, NULL, "/work", 0 },	 /* a notebook where the script ran */
		{ NULL, NULL, NULL, 0 },	 /* a writer that says nothing */
		{ "/b/train.py", "2", "/work", ERROR_CONFLICT },
		{ NULL, NULL, "/b", ERROR_CONFLICT },
	};
	json_t *owner = origin("/a/train.py", "1", "/work");
	for (size_t i = 0; i < sizeof(writers) / sizeof(*writers); i++) {
		json_t *writer = origin(writers[i].script, writers[i].digest, writers[i].folder);
		ck_assert_msg(origin_check(owner, writer, "run", &err) == writers[i].rc, "case %zu",
			      i);
		ck_assert_int_eq(origin_check(NULL, writer, "run", &err), 0);
		json_decref(writer);
	}

	json_t *elsewhere = origin("/a/train.py", "1", "/x");
	json_object_set(owner, "by_folder", json_true());
	json_object_set(elsewhere, "by_folder", json_true());
	ck_assert_int_eq(origin_check(owner, elsewhere, "run", &err), ERROR_CONFLICT);
	ck_assert_ptr_nonnull(strstr(err.message, "belongs to /work, and this is /x"));
	json_decref(elsewhere);
	json_decref(owner);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("lineage");
	TCase *all = tcase_create("all");
	tcase_add_test(all, cuts_abandon_exactly_what_is_no_ancestor);
	tcase_add_test(all, too_many_rollbacks_forget_the_oldest_but_not_the_restart);
	tcase_add_test(all, a_trace_orders_history_and_heeds_only_a_complete_checkpoint);
	tcase_add_test(all, a_malformed_lineage_is_refused);
	tcase_add_test(all, only_another_project_is_refused);
	suite_add_tcase(suite, all);
	return suite;
}
