/* Rounds of the mirror's plan in which something happens between two steps, with no daemon. */
#include "client/mirror/plan.h"
#include "proto/field.h"
#include "tests/unit/suite.h"

#include <stdlib.h>
#include <string.h>

/* The texts here are JSON with single quotes. A checkpoint's step is its id. */
#define CHECKPOINT(id, ranks)                                                                      \
	"{'id':" #id ",'step':" #id ",'uuid':'u" #id "','ranks':" #ranks                           \
	",'parts':[0],'complete':true,'healthy':true}"
#define STORE(checkpoints, record) "{'checkpoints':[" checkpoints "],'mirror':{" record "}}"
#define REMOTE(checkpoints, uploaded)                                                              \
	"{'checkpoints':[" checkpoints "],'marks':{'generation':1},'uploaded':{" uploaded "}}"

static json_t *parse(const char *text)
{
	char *copy = strdup(text);
	ck_assert_ptr_nonnull(copy);
	for (char *quote = copy; (quote = strchr(quote, '\''));)
		*quote = '"';
	json_t *value = json_loads(copy, 0, NULL);
	free(copy);
	ck_assert_ptr_nonnull(value);
	return value;
}

static enum action_kind step(struct round *round, const char *store_text, const char *remote_text)
{
	json_t *store = parse(store_text), *remote = parse(remote_text);
	struct plan plan;
	struct error err;
	round_narrow(round, store);
	ck_assert_int_eq(plan_make(store, remote, *round, &plan, &err), 0);
	round_advance(round, &plan);
	plan_free(&plan);
	json_decref(store);
	json_decref(remote);
	return plan.kind;
}

static struct round waited_round(void)
{
	return (struct round){ .tried = json_object(), .is_waited_for = true, .is_urgent = true };
}

START_TEST(a_node_commits_when_the_last_part_arrives_after_its_own_push)
{
	struct round round = waited_round();
	const char *store = STORE(CHECKPOINT(1, 2), "");
	ck_assert_int_eq(step(&round, store, REMOTE("", "")), ACTION_PUSH_NEWEST);
	ck_assert_int_eq(step(&round, store, REMOTE("", "'u1':[0,1]")), ACTION_PUSH_NEWEST);
	ck_assert_int_eq(step(&round, store, REMOTE("", "'u1':[0,1]")), ACTION_NOTHING);
	json_decref(round.tried);
}
END_TEST

START_TEST(a_wait_leaves_a_later_save_and_the_removal_that_follows_it_for_the_next_round)
{
	struct round round = waited_round();
	const char *remote = REMOTE(CHECKPOINT(1, 1), "'u1':[0]");
	ck_assert_int_eq(step(&round, STORE(CHECKPOINT(1, 1), ""), remote), ACTION_PRUNE);
	const char *later =
		STORE(CHECKPOINT(2, 1), "'serial':1,'changes':[{'serial':1,'id':1,'uuid':'u1'}]");
	ck_assert_int_eq(step(&round, later, remote), ACTION_NOTHING);
	json_decref(round.tried);

	round = waited_round();
	ck_assert_int_eq(step(&round, later, remote), ACTION_PUSH_NEWEST);
	json_decref(round.tried);
}
END_TEST

START_TEST(fast_saves_do_not_starve_an_older_checkpoint_that_is_to_last)
{
	json_t *store =
		parse(STORE(CHECKPOINT(5, 1) "," CHECKPOINT(6, 1) "," CHECKPOINT(7, 1), ""));
	json_t *remote = parse(REMOTE(CHECKPOINT(6, 1), "'u6':[0]"));
	json_object_set_new(store, "default_policy", parse("{'keep_last':2,'keep_every':5}"));
	struct round round = { .gives_way = true, .is_pruned = true };
	struct plan plan;
	struct error err;
	ck_assert_int_eq(plan_make(store, remote, round, &plan, &err), 0);
	ck_assert_int_eq(plan.kind, ACTION_PUSH);
	ck_assert_int_eq(field_integer(plan.subject, "id"), 5);
	plan_free(&plan);
	json_decref(store);
	json_decref(remote);
}
END_TEST

#define NAMING(id, best)                                                                           \
	"{'id':" #id ",'step':" #id ",'uuid':'u" #id "','ranks':1,'parts':[0],'complete':true,"    \
	"'healthy':true,'meta':{'best_step':'" #best "'}}"

START_TEST(the_mirror_always_has_the_best_that_its_newest_names)
{
	json_t *store = parse(STORE(NAMING(3, 3) "," NAMING(4, 3),
				    "'changes':[{'serial':1,'id':1,'uuid':'u1'}]"));
	json_t *remote = parse(REMOTE(NAMING(1, 1) "," NAMING(2, 1), ""));
	struct round round = { .gives_way = _i, .is_pruned = true };
	struct plan plan;
	struct error err;
	ck_assert_int_eq(plan_make(store, remote, round, &plan, &err), 0);
	ck_assert_int_eq(plan.kind, ACTION_PUSH_NEWEST);
	ck_assert_int_eq(field_integer(plan.subject, "id"), 3);
	plan_free(&plan);
	json_decref(store);
	json_decref(remote);
}
END_TEST

/* A round that ends with something owed, and is not held, has failed. */
START_TEST(a_node_that_has_sent_its_newest_part_is_held_until_the_commit)
{
	json_t *store = parse(STORE(CHECKPOINT(1, 2) "," CHECKPOINT(2, 2), ""));
	json_t *remote = parse(REMOTE("", "'u2':[0]"));
	json_object_set_new(store, "default_policy", parse("{'keep_last':2}"));
	struct plan plan;
	struct error err;
	ck_assert_int_eq(plan_make(store, remote, (struct round){ 0 }, &plan, &err), 0);
	ck_assert_int_eq(plan.kind, ACTION_NOTHING);
	ck_assert(plan.is_held);
	plan_free(&plan);
	json_decref(store);
	json_decref(remote);
}
END_TEST

START_TEST(a_prune_spares_the_parts_of_what_other_nodes_may_know_to_be_complete)
{
	json_t *store = parse(STORE(CHECKPOINT(1, 2) "," CHECKPOINT(2, 2), ""));
	json_t *remote = parse(REMOTE(CHECKPOINT(2, 2), "'u1':[1],'u2':[0,1]"));
	json_object_set_new(store, "default_policy", parse("{'keep_last':2}"));
	json_object_del(json_array_get(json_object_get(store, "checkpoints"), 0), "complete");
	struct plan plan;
	struct error err;
	ck_assert_int_eq(plan_make(store, remote, (struct round){ 0 }, &plan, &err), 0);
	ck_assert_int_eq(plan.kind, ACTION_PRUNE);
	ck_assert_int_eq(json_integer_value(json_array_get(plan.wanted, 0)), 1);
	plan_free(&plan);
	json_decref(store);
	json_decref(remote);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("plan");
	TCase *all = tcase_create("all");
	tcase_add_test(all, a_node_commits_when_the_last_part_arrives_after_its_own_push);
	tcase_add_test(
		all, a_wait_leaves_a_later_save_and_the_removal_that_follows_it_for_the_next_round);
	tcase_add_test(all, fast_saves_do_not_starve_an_older_checkpoint_that_is_to_last);
	tcase_add_test(all, a_node_that_has_sent_its_newest_part_is_held_until_the_commit);
	tcase_add_test(all, a_prune_spares_the_parts_of_what_other_nodes_may_know_to_be_complete);
	tcase_add_loop_test(all, the_mirror_always_has_the_best_that_its_newest_names, 0, 2);
	suite_add_tcase(suite, all);
	return suite;
}
