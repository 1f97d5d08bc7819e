#include "client/inspect/report/fold.h"

#include "client/inspect/datum.h"
#include "client/inspect/ranking.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define NUMBER_DIGITS_MAX 18
#define LABEL_RANGES_MAX 3

/* The fewest siblings that fold. fc1 and fc2 are not repeats, and a few scalars are worth
 * reading. */
#define NAMED_GROUP_MIN 3
#define SCALAR_GROUP_MIN 8

/* The last run of digits in a name. */
struct numbered {
	size_t from, to;
};

static bool find_number(const char *name, struct numbered *number)
{
	size_t to = strlen(name);
	while (to && !isdigit((unsigned char)name[to - 1]))
		to--;
	size_t from = to;
	while (from && isdigit((unsigned char)name[from - 1]))
		from--;
	*number = (struct numbered){ from, to };
	return from < to && to - from <= NUMBER_DIGITS_MAX;
}

/* Hashes each subtree's names, dtypes and shapes, by a sum since shards come in any order. */
static void sign(struct row *row)
{
	const struct node *node = row->node;
	uint64_t own = node ? node->kind + 1U : 0;
	if (node && node->kind == NODE_TENSOR)
		own = view_form(node->tensor) + (row->leaf->tie != NULL);
	row->signature = ranking_hash_text(node && node->type ? node->type : "", own).low64;
	row_foreach(child, row) {
		sign(child);
		row->signature += ranking_hash_text(child->name, child->signature).low64;
	}
}

static void mark_differences(struct row *row, const struct row *other)
{
	if (row->leaf && other->leaf)
		row->varies |= row->leaf->tensor ? row->leaf->tie != other->leaf->tie
						 : !datum_equal(row->node, other->node);
	row->varies |= other->varies;
	const struct row *beside = other->first;
	row_foreach(child, row) {
		if (!beside || strcmp(beside->name, child->name) != 0)
			beside = row_child(other, child->name);
		if (!beside)
			continue;
		mark_differences(child, beside);
		beside = beside->next;
	}
}

static int compare_numbers(const void *left, const void *right)
{
	uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
	return (a > b) - (a < b);
}

static void spell_numbers(const uint64_t *numbers, size_t count, struct buffer *out)
{
	for (size_t i = 0, ranges = 0; i < count; ranges++) {
		if (ranges == LABEL_RANGES_MAX && i + 1 < count) {
			buffer_printf(out, ",...,%" PRIu64, numbers[count - 1]);
			return;
		}
		size_t last = i;
		while (last + 1 < count && numbers[last + 1] <= numbers[last] + 1)
			last++;
		buffer_printf(out, "%s%" PRIu64, i ? "," : "", numbers[i]);
		if (last > i)
			buffer_printf(out, "..%" PRIu64, numbers[last]);
		i = last + 1;
	}
}

static int fold_group(struct rank_run run, struct arena *arena, struct error *err)
{
	struct row *first = (struct row *)run.ranks[0].item;
	struct numbered number;
	find_number(first->name, &number);
	bool named = number.from || first->name[number.to];
	if (run.count < (!first->tensor_count ? SCALAR_GROUP_MIN : named ? NAMED_GROUP_MIN : 2))
		return 0;

	uint64_t *numbers = arena_array(arena, run.count, sizeof *numbers);
	if (!numbers)
		return error_memory(err);
	for (size_t i = 0; i < run.count; i++) {
		struct row *member = (struct row *)run.ranks[i].item;
		numbers[i] = strtoull(member->name + number.from, NULL, 10);
		member->repeats = 0;
		mark_differences(first, member);
	}
	qsort(numbers, run.count, sizeof *numbers, compare_numbers);

	struct buffer label = { 0 };
	buffer_printf(&label, "%.*s{", (int)number.from, first->name);
	spell_numbers(numbers, run.count, &label);
	buffer_printf(&label, "}%s", first->name + number.to);
	first->name = label.failed ? NULL : arena_string(arena, buffer_text(&label));
	first->repeats = (uint32_t)run.count;
	buffer_free(&label);
	return first->name ? 0 : error_memory(err);
}

static int fold_children(struct row *parent, struct arena *arena, struct error *err)
{
	struct ranking groups = { 0 };
	row_foreach(child, parent) {
		struct numbered number;
		if (!find_number(child->name, &number))
			continue;
		uint64_t before = ranking_hash(child->name, number.from, child->signature).low64;
		ranking_add(&groups, ranking_hash_text(child->name + number.to, before), child);
	}
	int rc = ranking_sort(&groups, err);
	ranking_foreach(run, &groups)
		if (rc == 0)
			rc = fold_group(run, arena, err);
	ranking_free(&groups);

	row_foreach(child, parent)
		if (rc == 0 && child->repeats)
			rc = fold_children(child, arena, err);
	return rc;
}

int fold_outline(struct row *root, struct arena *arena, struct error *err)
{
	sign(root);
	return fold_children(root, arena, err);
}
