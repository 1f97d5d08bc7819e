/* Each of the three lists is held to the same length. */
#include "client/formats/pickle_stack.h"

#define STACK_VALUES_MAX (1U << 24)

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

static size_t height(const struct buffer *values)
{
	return BUFFER_COUNT(values, void *);
}

static int grow(struct pickle_stack *stack, struct buffer *list, const void *item, size_t size)
{
	if (list->size / size >= STACK_VALUES_MAX)
		return scan_fail(stack->scan, FAULT_TOO_LARGE,
				 "its pickle keeps more than %u values at once", STACK_VALUES_MAX);
	buffer_put(list, item, size);
	return list->failed ? error_memory(stack->scan->err) : 0;
}

int pickle_stack_push(struct pickle_stack *stack, struct value *value)
{
	return value ? grow(stack, &stack->values, (void *)&value, sizeof(void *))
		     : scan_failure(stack->scan);
}

int pickle_stack_mark(struct pickle_stack *stack)
{
	size_t mark = height(&stack->values);

	return grow(stack, &stack->marks, &mark, sizeof(mark));
}

/* Values below the newest mark are out of reach. */
static size_t reach(const struct pickle_stack *stack)
{
	size_t marks = BUFFER_COUNT(&stack->marks, size_t);

	return height(&stack->values) -
	       (marks ? BUFFER_ITEMS(&stack->marks, size_t)[marks - 1] : 0);
}

struct value *pickle_stack_top(struct pickle_stack *stack)
{
	if (reach(stack) > 0)
		return BUFFER_ITEMS(&stack->values, struct value *)[height(&stack->values) - 1];
	(void)pickle_stack_blame(stack, "finds the stack empty");
	return NULL;
}

int pickle_stack_pop(struct pickle_stack *stack, uint8_t pops, struct value ***items, size_t *count)
{
	*count = pops == TO_MARK ? reach(stack) : pops;
	if (pops == TO_MARK ? stack->marks.size == 0 : reach(stack) < pops)
		return pickle_stack_blame(stack, "finds too little on the stack");
	if (pops == TO_MARK)
		stack->marks.size -= sizeof(size_t);
	stack->values.size -= *count * sizeof(void *);
	if (*count > 0)
		*items = BUFFER_ITEMS(&stack->values, struct value *) + height(&stack->values);
	return 0;
}

int pickle_stack_remember(struct pickle_stack *stack, uint64_t index)
{
	struct value *value = pickle_stack_top(stack), *gap = NULL;

	if (!value)
		return scan_failure(stack->scan);
	if (index == MEMO_NEXT)
		index = height(&stack->memo);
	while (height(&stack->memo) <= index) {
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

	if (index >= height(&stack->memo) || !memo[index])
		return pickle_stack_blame(stack, "recalls a value that was never stored");
	return pickle_stack_push(stack, memo[index]);
}
