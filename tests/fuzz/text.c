/* What people type: the daemon's configuration, policies, quantities, names, keys and slices. The
 * first byte of an input chooses among them. */
#include "client/files/step_name.h"
#include "client/inspect/report/slice.h"
#include "daemon/config.h"
#include "proto/frame.h"
#include "proto/key.h"
#include "proto/key_pattern.h"
#include "proto/name.h"
#include "proto/quantity.h"
#include "proto/rules/policy.h"
#include "proto/rules/retention.h"
#include "tests/fuzz/scratch.h"
#include "tests/fuzz/target.h"
#include "tests/unit/formats/sample.h"

#include <string.h>

#define ITEMS 4

/* A sound policy prints, and keeps the newest checkpoint. */
static void check_policy(const json_t *policy)
{
	struct retention_item items[ITEMS];
	json_t *metrics = json_pack("{s:f}", "loss", 0.5);
	struct buffer text = { 0 };
	struct error err;

	REQUIRE_THAT(policy_check(policy, &err) == 0, "%s", err.message);
	policy_format(policy, &text);
	for (int i = 0; i < ITEMS; i++)
		items[i] = (struct retention_item){ i + 1, i * 50L, i * 4e4,
						    true,  true,    .metrics = metrics };
	REQUIRE(retention_decide(policy, ITEMS * 4e4, items, ITEMS, &err) == 0);
	REQUIRE(items[ITEMS - 1].keep && !items[ITEMS - 1].thin_rules);
	REQUIRE(retention_best(policy, items, ITEMS) < ITEMS);
	buffer_free(&text);
	json_decref(metrics);
}

static void run_config(const uint8_t *bytes, size_t size)
{
	struct config config = { 0 };
	struct error err;

	scratch_write("ckptd.conf", bytes, size);
	if (described(config_read(&config, scratch_path("ckptd.conf"), &err), &err) == 0 &&
	    config.default_policy)
		check_policy(config.default_policy);
	config_free(&config);
}

static void run_rules(char *text)
{
	json_t *policy = json_object();
	struct error err;

	int rc = 0;
	for (const char *rule; rc == 0 && (rule = strsep(&text, " ")) && text;)
		rc = described(policy_add(policy, rule, strsep(&text, "\n"), &err), &err);
	if (rc == 0)
		check_policy(policy);
	json_decref(policy);
}

static void run_policy(const char *text)
{
	json_t *policy = json_loads(text, JSON_DECODE_ANY, NULL);
	struct error err;

	if (policy && described(policy_check(policy, &err), &err) == 0)
		check_policy(policy);
	json_decref(policy);
}

static void run_quantity(const char *text)
{
	uint64_t number;
	int64_t count;
	struct error err;

	if (described(size_parse(text, &number, &err), &err) == 0)
		REQUIRE(*size_text(number).text);
	if (described(duration_parse(text, &number, &err), &err) == 0)
		REQUIRE(*duration_text((double)number).text);
	if (described(count_parse(text, &count, &err), &err) == 0)
		REQUIRE(count >= 0);
}

/* Any text can be put in JSON, and a name that passes is put there as it is. */
static void run_name(const char *text)
{
	json_t *json = json_text(text);
	struct which which;
	struct error err;

	REQUIRE(json && step_from_name(text) >= -1);
	if (described(run_name_check(text, &err), &err) == 0 ||
	    described(label_check(text, "metric", &err), &err) == 0)
		REQUIRE(strcmp(json_string_value(json), text) == 0);

	int rc = described(which_parse(text, &which, &err), &err);
	if (described(tag_check(text, &err), &err) == 0)
		REQUIRE(rc == 0 && which.kind == WHICH_TAG);
	json_decref(json);
}

static void run_key(char *text)
{
	static struct sample *sample;
	struct node *found;
	struct error err;

	if (!sample)
		sample = sample_load("tiny/pickle/keys.pickle");

	const char *key = strsep(&text, "\n");
	described(key_find(sample_node(sample, ""), key, &found, &err), &err);
	if (text)
		REQUIRE(key_matches(key, text, '.') || strcmp(key, "*") != 0);
}

/* Whatever is taken of a tensor is all there, and lies inside its blob. */
static void run_slice(const char *text)
{
	struct arena arena = { 0 };
	struct tensor *whole =
		node_new_tensor(&arena, "uint8", 1, 3, (uint64_t[]){ 3, 4, 5 }, 1)->tensor;
	const struct tensor *part;
	uint64_t from, to;
	struct error err;

	tensor_lay_out(whole, 0, 0);
	if (described(slice_apply(whole, text, &arena, &part, &err), &err) == 0) {
		REQUIRE(part->piece_count == (tensor_elements(part) > 0));
		for (uint32_t d = 0; part->piece_count > 0 && d < part->dims; d++)
			REQUIRE(part->pieces->shape[d] == part->shape[d]);
		REQUIRE(part->piece_count == 0 ||
			(piece_span(part, part->pieces, &from, &to) && to <= tensor_bytes(whole)));
	}
	arena_free(&arena);
}

static void run(const uint8_t *bytes, size_t size)
{
	if (size == 0)
		return;

	char *text = strndup((const char *)bytes + 1, size - 1);
	if (*bytes == 'c')
		run_config(bytes + 1, size - 1);
	else if (*bytes == 'r')
		run_rules(text);
	else if (*bytes == 'p')
		run_policy(text);
	else if (*bytes == 'q')
		run_quantity(text);
	else if (*bytes == 'n')
		run_name(text);
	else if (*bytes == 'k')
		run_key(text);
	else if (*bytes == 's')
		run_slice(text);
	free(text);
}

static void seed(void)
{
	seed_literal("c\xef\xbb\xbf# a comment\r\nstore = '/a b' # more\nmax_size = 2 TB\n"
		     "staging=1.5g\nworkers = 4\nbackground-priority = idle\ncompaction = no\n"
		     "operators = 0\nidle_exit = never\nexpire_idle_runs = 2 weeks\n");
	seed_literal("cdefault_policy = --keep-last 5 --keep-within=36h --thin 'opt.*:2'\n");
	seed_literal("rkeep-best accuracy:max:3\nthin optimizer.*:2\nkeep_every 100\n"
		     "keep-daily 7\nmax-size 1GiB\nkeep-within 1d12h\n");
	seed_literal("p{\"keep_last\":3,\"keep_every\":50,\"keep_within\":60,\"keep_daily\":7,"
		     "\"max_size\":9,\"keep_best\":[{\"metric\":\"loss\",\"mode\":\"min\","
		     "\"count\":1}],\"thin\":[{\"glob\":\"o*\",\"keep\":2}]}");
	seed_literal("q1.5 GiB");
	seed_literal("q1d 12h 15 min");
	seed_literal("q9223372036854775807");
	seed_literal("nid:12");
	seed_literal("ncheckpoint-20240131.iter_5");
	seed_literal("s[-1, ..., 9:-9223372036854775807:-2]");
	seed_literal("ngpt/\xc3\xa9\xe2\x82\xac\xf0\x9f\x98\x80");
	seed_literal("ka.b.0");
	seed_literal("k[\"a.b\", 0]");
	seed_literal("kopt*.[0-9]?\noptimizer.state.12.step");
}

const struct target text_target = { "text", seed, run };
