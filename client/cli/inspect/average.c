/* ckpt average: stores the weighted mean of several checkpoints. */
#include "client/inspect/edit/average.h"

#include "client/cli/field.h"
#include "client/cli/inspect/operand.h"
#include "client/cli/output.h"
#include "client/cli/progress_bar.h"
#include "client/cli/text.h"
#include "proto/name.h"
#include "proto/quantity.h"

#include <math.h>
#include <stdlib.h>

static int weights_parse(const struct invocation *call, size_t count, double *weights,
			 struct error *err)
{
	const char *text = option_value(call, "weights"), *at = text;
	size_t given = 0;
	double sum = 0;
	for (size_t i = 0; i < count; i++)
		weights[i] = 1;
	for (char *end; at; at = *end ? end + 1 : NULL) {
		double weight = strtod(at, &end);
		bool is_number = end > at;
		end += strspn(end, " ");
		if (!is_number || (*end && *end != ',') || !isfinite(weight) || weight < 0)
			return usage_error(
				call, err,
				"--weights takes numbers from 0 up, such as 1,2,0.5, and "
				"not \"%s\"",
				text);
		if (given < count)
			weights[given] = weight;
		given++;
		sum += weight;
	}
	if (text && given != count)
		return usage_error(call, err, "--weights has %zu number%s for %zu checkpoints",
				   given, plural(given), count);
	if (text && !(sum > 0 && isfinite(sum)))
		return usage_error(call, err, "--weights must have a finite sum above 0");
	return 0;
}

/* Replaces the one stored checkpoint that is open with the last `count` of its run. */
static int last_open(struct invocation *call, struct catalog **catalogs, size_t count,
		     struct error *err)
{
	json_t *checkpoints = NULL, *each;
	size_t index;
	int rc = average_list_last(call->client, catalogs[0]->source->info, count, &checkpoints,
				   err);
	catalog_close(catalogs[0]);
	json_array_foreach(checkpoints, index, each) {
		struct buffer ref = { 0 };
		struct source *source;
		buffer_printf(&ref, "%s@id:%lld", field_text(each, "run"),
			      field_integer(each, "id"));
		if (rc == 0 && (rc = ref_open(call, buffer_text(&ref), &source, err)) == 0 &&
		    (rc = catalog_read(source, catalogs[index], err)) == 0)
			rc = operand_check(source, NULL, err);
		buffer_free(&ref);
	}
	json_decref(checkpoints);
	return rc;
}

/* Puts the `count` with the highest steps first, in rising order. */
static int last_choose(struct invocation *call, struct catalog **catalogs, size_t count,
		       struct error *err)
{
	size_t named = call->operand_count;
	if (named < count)
		return usage_error(call, err,
				   "--last %zu needs one run, or at least that many checkpoints",
				   count);
	for (size_t i = 0; i < named; i++) {
		struct catalog *next = catalogs[i];
		if (average_step(next) < 0)
			return error_set(err, ERROR_INVALID,
					 "--last goes by steps, and the name of %s tells none",
					 next->source->name);
		size_t at = i;
		for (; at > 0 && average_step(catalogs[at - 1]) > average_step(next); at--)
			catalogs[at] = catalogs[at - 1];
		catalogs[at] = next;
	}
	for (size_t i = 0; i < count; i++)
		catalogs[i] = catalogs[named - count + i];
	return 0;
}

static int report_print(const struct invocation *call, json_t *report, struct error *err)
{
	if (call->json)
		return print_json(json_incref(report), err);
	const json_t *checkpoint = json_object_get(report, "checkpoint");
	json_int_t averaged = field_integer(report, "averaged");
	print_line("Stored %s@%lld with the mean of %lld tensor%s of %s, adding %s to the store.",
		   field_text(checkpoint, "run"), field_integer(checkpoint, "step"), averaged,
		   plural((uint64_t)averaged),
		   field_text(json_object_get(checkpoint, "meta"), "averaged_from"),
		   size_text((uint64_t)field_integer(report, "new_bytes")).text);
	operand_print_left_out(json_object_get(report, "left_out"));
	return 0;
}

static int average_run(struct invocation *call, struct error *err)
{
	const char *run = option_value(call, "into");
	int64_t last = 0;
	if (!run)
		return usage_error(call, err, "average needs --into RUN");
	if (run_name_check(run, err) < 0 || request_check_own(call, err) < 0 ||
	    option_count(call, "last", &last, err) < 0)
		return error_code(err);
	size_t count = option_given(call, "last") ? (size_t)last : call->operand_count;
	if (count == 0 || (count == 1 && !last))
		return usage_error(call, err,
				   "name several checkpoints to average, or a run and --last N");
	if (count > AVERAGE_SOURCES_MAX || call->operand_count > AVERAGE_SOURCES_MAX)
		return error_set(err, ERROR_INVALID, "an average takes at most %d checkpoints",
				 AVERAGE_SOURCES_MAX);

	struct catalog opened[AVERAGE_SOURCES_MAX] = { 0 }, *catalogs[AVERAGE_SOURCES_MAX];
	double weights[AVERAGE_SOURCES_MAX];
	for (size_t i = 0; i < AVERAGE_SOURCES_MAX; i++)
		catalogs[i] = &opened[i];
	call->needs_no_store = true;
	int rc = weights_parse(call, count, weights, err);
	for (size_t i = 0; rc == 0 && i < call->operand_count; i++)
		rc = operand_open(call, call->operands[i], true, catalogs[i], err);
	if (rc == 0 && last)
		rc = call->operand_count == 1 && opened->source->info
			     ? last_open(call, catalogs, count, err)
			     : last_choose(call, catalogs, count, err);

	struct ckpt_save_options options = { .size = sizeof options };
	options.tags = option_values(call, "tag", &options.tag_count);
	struct average_order order = { catalogs, weights, count, .run = run, .options = &options };
	order.only = option_values(call, "only", &order.only_count);
	ckpt_client *client;
	json_t *report = NULL;
	if (rc == 0 && (rc = request_client(call, &client, err)) == 0) {
		struct progress_bar bar;
		order.progress = progress_bar_start(&bar, "averaging");
		rc = average_save(client, &order, &report, err);
		progress_bar_clear(&bar);
	}
	if (rc == 0)
		rc = report_print(call, report, err);
	json_decref(report);
	for (size_t i = 0; i < AVERAGE_SOURCES_MAX; i++)
		catalog_close(&opened[i]);
	return rc;
}

const struct command average_command = {
	.name = "average",
	.operands = "SRC...",
	.operands_min = 1,
	.operands_max = SIZE_MAX,
	.summary = "store the mean of several checkpoints",
	.description =
		"Floats are summed in 64 bits and rounded once. Integers and all other values\n"
		"come from the newest. Of a framework's folders, the model alone is averaged.",
	.examples = "ckpt average gpt --last 5 --into gpt-mean --only model\n"
		    "ckpt average ./a.pt tuned@best --weights 1,3 --into soup",
	.options =
		(const struct option_spec[]){
			{ "into", "RUN", "the run that gets the mean", false },
			{ "last", "N", "take the last N healthy checkpoints of the run", false },
			{ "weights", "W,...", "one number for each, in order; by default equal",
			  false },
			{ "only", "GLOB", "keep only the keys that match", true },
			{ "tag", "TAG", "name the mean, and protect it from retention", true },
			{ 0 },
		},
	.run = average_run,
};
