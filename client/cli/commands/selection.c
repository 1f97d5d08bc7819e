#include "client/cli/commands/selection.h"

#include "client/cli/field.h"
#include "client/remote/lookup.h"
#include "client/remote/tags.h"
#include "proto/buffer.h"
#include "proto/frame.h"
#include "proto/quantity.h"
#include "proto/suggest.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum value_type {
	VALUE_NUMBER,
	VALUE_SIZE,
	VALUE_AGE,
	VALUE_TEXT,
};

/* Something to filter or sort by. */
struct property {
	const char *name;
	const char *field;
	enum value_type type;
	unsigned kinds;	   /* enum listing_kind */
	const char *group; /* the object that holds the field, or NULL for the item itself */
};

#define LISTING_BOTH (LISTING_RUNS | LISTING_CHECKPOINTS)

static const struct property properties[] = {
	{ "run", "run", VALUE_TEXT, LISTING_RUNS, NULL },
	{ "owner", "owner", VALUE_TEXT, LISTING_RUNS, NULL },
	{ "checkpoints", "checkpoints", VALUE_NUMBER, LISTING_RUNS, NULL },
	{ "step", "newest_step", VALUE_NUMBER, LISTING_RUNS, NULL },
	{ "id", "id", VALUE_NUMBER, LISTING_CHECKPOINTS, NULL },
	{ "step", "step", VALUE_NUMBER, LISTING_CHECKPOINTS, NULL },
	{ "age", "time", VALUE_AGE, LISTING_BOTH, NULL },
	{ "size", "logical_bytes", VALUE_SIZE, LISTING_BOTH, NULL },
	{ "stored", "stored_bytes", VALUE_SIZE, LISTING_RUNS, NULL },
	{ "frees", "freed_bytes", VALUE_SIZE, LISTING_CHECKPOINTS, NULL },
	{ "host", "host", VALUE_TEXT, LISTING_CHECKPOINTS, NULL },
	{ 0 },
};

struct selection {
	struct invocation *call;
	enum listing_kind kind;
	const json_t *items;
};

struct condition {
	struct property property;
	bool if_less, if_equal, if_greater;
	const char *pattern;
	double number;
};

static int property_unknown(const struct selection *selection, const char *name, struct error *err)
{
	struct suggestion suggestion = { .typed = name };
	struct buffer names = { 0 };
	for (const struct property *property = properties; property->name; property++) {
		if (property->kinds & selection->kind) {
			suggestion_offer(&suggestion, property->name);
			buffer_printf(&names, "%s%s", names.size ? ", " : "", property->name);
		}
	}
	size_t index;
	const char *metric;
	json_t *item, *value;
	json_array_foreach(selection->items, index, item)
		json_object_foreach(json_object_get(item, "metrics"), metric, value)
			suggestion_offer(&suggestion, metric);

	if (suggestion.best)
		error_format(err, ERROR_INVALID, "there is no field \"%s\"; did you mean \"%s\"?",
			     name, suggestion.best);
	else
		error_format(err, ERROR_INVALID, "there is no field \"%s\"; choose from %s%s", name,
			     buffer_text(&names),
			     selection->kind == LISTING_RUNS ? "" : ", a metric or meta.NAME");
	buffer_free(&names);
	return error_code(err);
}

static int property_find(const struct selection *selection, const char *name,
			 struct property *found, struct error *err)
{
	for (const struct property *property = properties; property->name; property++) {
		if ((property->kinds & selection->kind) && strcmp(property->name, name) == 0) {
			*found = *property;
			return 0;
		}
	}
	if (selection->kind == LISTING_CHECKPOINTS && strncmp(name, "meta.", 5) == 0) {
		*found =
			(struct property){ .field = name + 5, .type = VALUE_TEXT, .group = "meta" };
		return 0;
	}
	const char *metric = strncmp(name, "metrics.", 8) == 0 ? name + 8 : name;
	bool known =
		selection->kind == LISTING_CHECKPOINTS && json_array_size(selection->items) == 0;
	for (size_t i = 0; i < json_array_size(selection->items) && !known; i++)
		known = field_present(
			json_object_get(json_array_get(selection->items, i), "metrics"), metric);
	*found = (struct property){ .field = metric, .type = VALUE_NUMBER, .group = "metrics" };
	return known ? 0 : property_unknown(selection, name, err);
}

static const json_t *property_holder(const struct property *property, const json_t *item)
{
	return property->group ? json_object_get(item, property->group) : item;
}

/* NaN if the item lacks it. */
static double property_number(const struct property *property, const json_t *item)
{
	const json_t *holder = property_holder(property, item);
	if (!field_present(holder, property->field))
		return NAN;
	if (property->type == VALUE_AGE)
		return field_age_s(item);
	return json_metric_value(json_object_get(holder, property->field));
}

static int operand_parse(struct condition *condition, const char *text, struct error *err)
{
	uint64_t whole = 0;
	char *end;
	int rc = 0;
	condition->pattern = text;
	if (condition->property.type == VALUE_TEXT) {
		if (condition->if_less != condition->if_greater)
			return error_set(err, ERROR_INVALID, "text compares only with = or !=");
	} else if (condition->property.type == VALUE_NUMBER) {
		condition->number = strtod(text, &end);
		if (end == text || *end || isnan(condition->number))
			return error_set(err, ERROR_INVALID, "\"%s\" is no number", text);
	} else {
		rc = (condition->property.type == VALUE_SIZE ? size_parse
							     : duration_parse)(text, &whole, err);
		condition->number = (double)whole;
	}
	return rc;
}

static int condition_parse(const struct selection *selection, const char *text,
			   struct condition *condition, struct error *err)
{
	size_t name_size = strcspn(text, "<>=!");
	const char *sign = text + name_size;
	bool or_equal = *sign && sign[1] == '=';
	if (!*sign || (*sign == '!' && !or_equal))
		return error_set(err, ERROR_INVALID,
				 "write a comparison in quotes, as in 'step>=1000'");
	condition->if_less = *sign == '<' || *sign == '!';
	condition->if_greater = *sign == '>' || *sign == '!';
	condition->if_equal = *sign == '=' || (or_equal && *sign != '!');

	while (name_size > 0 && text[name_size - 1] == ' ')
		name_size--;
	const char *name = arena_copy(&selection->call->arena, text, name_size);
	if (!name)
		return error_memory(err);
	int rc = property_find(selection, name, &condition->property, err);
	const char *operand = sign + 1 + or_equal;
	return rc < 0 ? rc : operand_parse(condition, operand + strspn(operand, " "), err);
}

static bool condition_holds(const struct condition *condition, const json_t *item)
{
	const struct property *property = &condition->property;
	if (property->type == VALUE_TEXT) {
		const char *text = field_text(property_holder(property, item), property->field);
		bool equal =
			!strcmp(condition->pattern, text) || !fnmatch(condition->pattern, text, 0);
		return equal == condition->if_equal;
	}
	double number = property_number(property, item);
	return (condition->if_less && number < condition->number) ||
	       (condition->if_equal && number == condition->number) ||
	       (condition->if_greater && number > condition->number);
}

static bool marks_match(const struct invocation *call, const json_t *item)
{
	const char *wanted = option_value(call, "tag");
	return (!wanted || tags_find(item, wanted) >= 0) &&
	       (field_flag(item, "healthy") || !option_given(call, "healthy"));
}

struct row {
	json_t *item;
	size_t position;
	const char *text;
	double number;
};

static int rows_filter(const struct selection *selection, struct row *rows, size_t *count,
		       struct error *err)
{
	size_t condition_count, index;
	const char *const *texts = option_values(selection->call, "where", &condition_count);
	struct condition *conditions =
		arena_array(&selection->call->arena, condition_count + 1, sizeof(*conditions));
	if (!conditions)
		return error_memory(err);
	for (size_t i = 0; i < condition_count; i++)
		if (condition_parse(selection, texts[i], &conditions[i], err) < 0)
			return error_prefix(err, "--where %s", texts[i]);

	json_t *item;
	json_array_foreach(selection->items, index, item) {
		bool selected = marks_match(selection->call, item);
		for (size_t i = 0; i < condition_count && selected; i++)
			selected = condition_holds(&conditions[i], item);
		if (selected)
			rows[(*count)++] =
				(struct row){ .item = item, .position = index, .text = "" };
	}
	return 0;
}

/* NaN comes last in both directions, so that the first row is never a diverged checkpoint. */
static int row_compare(const void *left, const void *right, void *direction)
{
	const struct row *a = left, *b = right;
	if (!isnan(a->number) != !isnan(b->number))
		return isnan(a->number) ? 1 : -1;
	int order = strcmp(a->text, b->text);
	if (order == 0)
		order = (a->number > b->number) - (a->number < b->number);
	if (order == 0)
		order = (a->position > b->position) - (a->position < b->position);
	return order * *(int *)direction;
}

static int rows_sort(const struct selection *selection, struct row *rows, size_t count,
		     struct error *err)
{
	const char *name = option_value(selection->call, "sort");
	struct property property;

	/* Checkpoints come in the run's order, and keep it unless another is asked for. */
	if (!name && selection->kind == LISTING_RUNS)
		name = "run";
	if (name && property_find(selection, name, &property, err) < 0)
		return error_prefix(err, "--sort");
	for (size_t i = 0; name && i < count; i++) {
		const json_t *holder = property_holder(&property, rows[i].item);
		if (property.type == VALUE_TEXT)
			rows[i].text = field_text(holder, property.field);
		else if (property.type == VALUE_AGE && field_present(holder, property.field))
			rows[i].number = -field_number(holder, property.field);
		else
			rows[i].number = property_number(&property, rows[i].item);
	}
	int direction = option_given(selection->call, "reverse") ? -1 : 1;
	qsort_r(rows, count, sizeof(*rows), row_compare, &direction);
	return 0;
}

int selection_apply(struct invocation *call, enum listing_kind kind, json_t **items,
		    struct error *err)
{
	struct selection selection = { .call = call, .kind = kind, .items = *items };
	struct row *rows = arena_array(&call->arena, json_array_size(*items) + 1, sizeof(*rows));
	if (!rows)
		return error_memory(err);
	size_t count = 0;
	int64_t limit = INT64_MAX;
	if (option_count(call, "limit", &limit, err) < 0 ||
	    rows_filter(&selection, rows, &count, err) < 0 ||
	    rows_sort(&selection, rows, count, err) < 0)
		return error_code(err);

	json_t *selected = json_array();
	bool failed = !selected;
	for (size_t i = 0; i < count && i < (uint64_t)limit; i++)
		failed |= json_array_append(selected, rows[i].item) < 0;
	if (failed) {
		json_decref(selected);
		return error_memory(err);
	}
	json_decref(*items);
	*items = selected;
	return 0;
}
