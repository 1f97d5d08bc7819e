/* Saves as a trainer does, with steps that go back, NaN, and up to two saves in flight. The run
 * stays one line; test_histories.py has branches. A checkpoint's ticket is the number of the
 * operation that saved it. */
#include "tests/model/actor.h"
#include "tests/model/content.h"
#include "tests/model/journal.h"

#include <err.h>
#include <stdlib.h>
#include <string.h>

#define BURST_MAX 3

struct flight {
	int64_t ticket;
	ckpt_save *save;
};

/* Mostly the next version. The step is the version, so steps come again and roll back. */
static int64_t choose_version(struct role *role)
{
	static int64_t last = -1;
	last = last >= 0 && role_below(role, 8) ? last + 1 : role_below(role, CONTENT_VERSIONS);
	return last %= CONTENT_VERSIONS;
}

/* The trainer continues the newest checkpoint. It has a lineage of its own, because the client's
 * would take what the visitors read for rollbacks. */
static ckpt_lineage *resumed_lineage(struct role *role)
{
	static ckpt_lineage *lineage;
	if (lineage)
		return lineage;

	struct run_name run = run_name(role->own_run);
	ckpt_list *listed = NULL;
	int rc;
	do
		rc = ckpt_list_open(role->client, run.text, &listed);
	while (rc == -ECONNRESET || rc == -EIO);
	size_t count = ckpt_list_count(listed);
	if ((rc < 0 && rc != CKPT_NOT_FOUND) || ckpt_lineage_new(run.text, NULL, &lineage) < 0 ||
	    (count > 0 &&
	     ckpt_lineage_note(lineage, CKPT_RESUMED, ckpt_list_get(listed, count - 1)->json) < 0))
		errx(EXIT_FAILURE, "%s", ckpt_last_error());
	ckpt_list_close(listed);
	return lineage;
}

static int stage(struct role *role, struct flight *flight, int64_t first_ticket)
{
	struct run_name run = run_name(role->own_run);
	ckpt_lineage *lineage = resumed_lineage(role);
	int64_t version = choose_version(role);
	double loss = role_below(role, 1000);
	const char *tag = role_below(role, 16) ? NULL : "born";
	flight->ticket = journal_begin(
		"save", json_pack("{s:s,s:I,s:f,s:b,s:s?,s:o,s:I}", "run", run.text, "step",
				  (json_int_t)version, "loss", loss, "nan",
				  content_has_nan(version), "tag", tag, "policy",
				  policy_json(role->own_run), "follows", (json_int_t)first_ticket));

	struct ckpt_metric metrics[] = { { "loss", loss }, { "ticket", (double)flight->ticket } };
	struct ckpt_save_options options = { .size = sizeof(options),
					     .metrics = metrics,
					     .metric_count = 2,
					     .tags = &tag,
					     .tag_count = tag != NULL,
					     .lineage = lineage };
	options.policy_count = policy_rules(role->own_run, &options.policy);
	struct content *content = content_new(version);
	ckpt_state *state = content_state(content, flight->ticket);
	int rc = ckpt_save_start(role->client, run.text, version, state, &options, &flight->save);
	if (rc == 0)
		journal_note(flight->ticket, "staged", NULL);
	else
		journal_end(flight->ticket, rc, NULL);

	explicit_bzero(content->master, sizeof(content->master));
	ckpt_state_free(state);
	content_free(content);
	return rc;
}

void trainer_act(struct role *role)
{
	struct flight flights[BURST_MAX];
	size_t count = 0;
	for (size_t left = 1 + role_below(role, BURST_MAX); left > 0; left--)
		count += stage(role, &flights[count], count ? flights[0].ticket : 0) == 0;
	for (size_t i = 0; i < count; i++) {
		int rc = ckpt_save_wait(flights[i].save, CKPT_FOREVER);
		journal_end(
			flights[i].ticket, rc,
			rc ? NULL
			   : json_pack("{s:I}", "id", (json_int_t)ckpt_save_id(flights[i].save)));
		ckpt_save_free(flights[i].save);
	}

	/* Or saves would crowd out everything else. */
	visitor_act(role);
}
