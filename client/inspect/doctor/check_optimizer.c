/* Finds optimizer entries that lack a field. Optimizers differ too much for a schema, so a field
 * counts as missing only if a sibling entry has it, or if it is a `step` that another field
 * needs. */
#include "client/inspect/doctor/check.h"
#include "proto/field.h"

#include <inttypes.h>
#include <string.h>

static const struct field {
	const char *name;
	bool needs_step;
} fields[] = {
	{ "step", false },   { "exp_avg", false },  { "exp_avg_sq", true }, { "square_avg", true },
	{ "exp_inf", true }, { "acc_delta", true }, { "sum", true },
};

#define FIELD_COUNT (sizeof fields / sizeof *fields)
#define STEP_BIT 1U

struct optimizer {
	struct checkup *checkup;
	const struct row *state;
	const struct row *fullest; /* the entry with the most known fields */
	bool groups_count_steps;   /* as Apex's and DeepSpeed's fused optimizers do */
};

/* A bit for each known field of an entry. */
static unsigned fields_of(const struct row *row)
{
	unsigned present = 0;
	row_foreach(child, row)
		for (size_t i = 0; child->leaf && i < FIELD_COUNT; i++)
			if (strcmp(child->name, fields[i].name) == 0)
				present |= 1U << i;
	return present;
}

static void find_fullest(struct optimizer *optimizer, const struct row *row)
{
	int most = optimizer->fullest ? __builtin_popcount(fields_of(optimizer->fullest)) : 0;
	if (__builtin_popcount(fields_of(row)) > most)
		optimizer->fullest = row;
	row_foreach(child, row)
		find_fullest(optimizer, child);
}

static unsigned missing_fields(const struct optimizer *optimizer, const struct row *entry)
{
	unsigned present = fields_of(entry), full = fields_of(optimizer->fullest), missing = 0;
	unsigned lacking = full & ~present;
	if (present && !(present & ~full) &&
	    entry->child_count + (unsigned)__builtin_popcount(lacking) ==
		    optimizer->fullest->child_count)
		missing = lacking;
	for (size_t i = 0; !optimizer->groups_count_steps && i < FIELD_COUNT; i++)
		if (present & (1U << i) && fields[i].needs_step)
			missing |= STEP_BIT & ~present;
	return missing;
}

static void spell_step_advice(const struct optimizer *optimizer, const struct row *entry,
			      struct buffer *out)
{
	const struct catalog *catalog = optimizer->checkup->catalog;
	const char *tree = catalog_tree_name(catalog, entry->document);
	/* Entries that have a step keep theirs. */
	bool none_has_it = !(fields_of(optimizer->fullest) & STEP_BIT);
	buffer_printf(out,
		      "Resuming fails with a KeyError. Mend it with `ckpt edit SRC --into RUN "
		      "--set '%s%s",
		      tree, tree[0] ? "." : "");
	row_key(none_has_it ? optimizer->state : entry, out);
	buffer_printf(out, "%s.step=", none_has_it ? ".*" : "");

	/* The checkpoint's own step is the best guess at the optimizer's. */
	const struct node *root = optimizer->state->document->root;
	const struct node *step = node_child(root, "step");
	json_t *info = catalog->source->info;
	if (!step)
		step = node_child(root, "global_step");
	if (step && step->kind == NODE_INT)
		buffer_printf(out, "%" PRId64, step->integer);
	else if (info)
		buffer_printf(out, "%lld", field_integer(info, "step"));
	else
		buffer_printf(out, "STEP");
	buffer_printf(out, "'`.");
}

static void report_missing(const struct optimizer *optimizer, const struct row *entry, size_t field)
{
	struct buffer key = { 0 }, advice = { 0 };
	row_key(entry, &key);
	buffer_printf(&key, ".%s", fields[field].name);
	if (1U << field == STEP_BIT)
		spell_step_advice(optimizer, entry, &advice);
	else
		buffer_printf(&advice,
			      "Resume from another checkpoint, or let these parameters start "
			      "afresh: `ckpt edit --drop` their entries.");
	checkup_add(optimizer->checkup,
		    (struct finding){
			    "missing-field", buffer_text(&key),
			    catalog_file_name(optimizer->checkup->catalog->source, entry->document),
			    buffer_text(&advice) },
		    "this optimizer entry has no \"%s\"", fields[field].name);
	buffer_free(&key);
	buffer_free(&advice);
}

static void check_entries(const struct optimizer *optimizer, const struct row *row)
{
	row_foreach(entry, row) {
		unsigned missing = missing_fields(optimizer, entry);
		for (size_t i = 0; i < FIELD_COUNT; i++)
			if (missing & (1U << i))
				report_missing(optimizer, entry, i);
		check_entries(optimizer, entry);
	}
}

static void find_optimizers(struct checkup *checkup, const struct row *row)
{
	const struct row *groups = row_child(row, "param_groups");
	struct optimizer optimizer = { .checkup = checkup, .state = row_child(row, "state") };
	if (optimizer.state) {
		optimizer.groups_count_steps =
			groups && groups->first && row_child(groups->first, "step");
		row_foreach(entry, optimizer.state)
			find_fullest(&optimizer, entry);
	}
	/* "state" alone is too common a name to go by. */
	bool is_optimizer = optimizer.fullest && (groups || strcasestr(row->name, "opt"));
	if (is_optimizer)
		check_entries(&optimizer, optimizer.state);
	row_foreach(child, row)
		if (!is_optimizer || child != optimizer.state)
			find_optimizers(checkup, child);
}

int check_optimizer(struct checkup *checkup, struct error *err)
{
	(void)err;
	find_optimizers(checkup, checkup->root);
	return 0;
}
