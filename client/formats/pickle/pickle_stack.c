/* The stack, its marks and the memo each have a limit on their length. */
#include "client/formats/pickle/pickle_stack.h"

#define STACK_VALUES_MAX (1U << 24)
#define MARKS_MAX (1U << 16) /* a writer has one or two for each level of nesting */

void pickle_stack_free(struct pickle_stack *stack)
{
	buffer_free(&stack->values);
	buffer_free(&stack->memo);
	buffer_free(&stack->marks);
}

int pickle_stack_blame(struct pickle_stack *stack, const char *cause)
{
	return scan_fail(stack->scan, FAULT_DAMAGED, "the pickle opcode at byte %ju %s",
			 stack->place, cause);
}

static size_t count_of(const struct buffer *values)
{
	return BUFFER_COUNT(values, void *);
}

int pickle_stack_expect(struct scan *scan, uint64_t count)
{
	if (count > STACK_VALUES_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE,
				 "its pickle keeps more than %u values at once", STACK_VALUES_MAX);
	return 0;
}

static int grow(struct pickle_stack *stack, struct buffer *list, const void *item, size_t size)
{
	if (pickle_stack_expect(stack->scan, list->size / size + 1) < 0)
		return scan_failure(stack->scan);
	buffer_put(list, item, size);
	return list->failed ? error_memory(stack->scan->err) : 0;
}

int pickle_stack_push(struct pickle_stack *stack, struct value *value)
{
	return value ? grow(stack, &stack->values, (void *)&value, sizeof(void *))
		     : scan_failure(stack->scan);
}

int pickle_stack_mark_at(struct pickle_stack *stack, size_t height)
{
	if (BUFFER_COUNT(&stack->marks, size_t) >= MARKS_MAX)
		return scan_fail(stack->scan, FAULT_TOO_LARGE, "its values nest more than %d deep",
				 NESTING_MAX);
	return grow(stack, &stack->marks, &height, sizeof(height));
}

int pickle_stack_mark(struct pickle_stack *stack)
{
	return pickle_stack_mark_at(stack, count_of(&stack->values));
}

/* Values below the newest mark are out of reach. */
static size_t reach(const struct pickle_stack *stack, size_t height)
{
	size_t marks = BUFFER_COUNT(&stack->marks, size_t);

	return height - (marks ? BUFFER_ITEMS(&stack->marks, size_t)[marks - 1] : 0);
}

struct value *pickle_stack_top(struct pickle_stack *stack)
{
	if (reach(stack, count_of(&stack->values)) > 0)
		return BUFFER_ITEMS(&stack->values, struct value *)[count_of(&stack->values) - 1];
	(void)pickle_stack_blame(stack, "finds the stack empty");
	return NULL;
}

int pickle_stack_take(struct pickle_stack *stack, size_t height, uint8_t pops, size_t *count)
{
	*count = pops == TO_MARK ? reach(stack, height) : pops;
	if (pops == TO_MARK ? stack->marks.size == 0 : reach(stack, height) < pops)
		return pickle_stack_blame(stack, "finds too little on the stack");
	if (pops == TO_MARK)
		stack->marks.size -= sizeof(size_t);
	return 0;
}

int pickle_stack_pop(struct pickle_stack *stack, uint8_t pops, struct value ***items, size_t *count)
{
	int rc = pickle_stack_take(stack, count_of(&stack->values), pops, count);

	if (rc < 0)
		return rc;
	stack->values.size -= *count * sizeof(void *);
	if (*count > 0)
		*items = BUFFER_ITEMS(&stack->values, struct value *) + count_of(&stack->values);
	return 0;
}

int pickle_stack_remember(struct pickle_stack *stack, uint64_t index)
{
	struct value *value = pickle_stack_top(stack), *gap = NULL;

	if (!value)
		return scan_failure(stack->scan);
	if (index == MEMO_NEXT)
		index = count_of(&stack->memo);
	while (count_of(&stack->memo) <= index) {
		int rc = grow(stack, &stack->memo, (void *)&gap, sizeof(void *));
		if (rc < 0)
			return rc;
	}
	BUFFER_ITEMS(&stack->memo, struct value *)[index] = value;
	return 0;
}

int pickle_stack_recall(struct pickle_stack *stack, uint64_t index)
{
	struct value **memo = BUFFER_ITEMS(&stack->memo, struct value *);

	if (index >= count_of(&stack->memo) || !memo[index])
		return pickle_stack_blame(stack, "recalls a value that was never stored");
	return pickle_stack_push(stack, memo[index]);
}
