/* Where a running pickle keeps its values: a stack with marks in it, and a memo. */
#pragma once

#include "client/formats/value.h"

#define TO_MARK UINT8_MAX
#define MEMO_NEXT UINT64_MAX

/* Zeroed, apart from `scan`, it is empty. */
struct pickle_stack {
	struct scan *scan;
	uintmax_t place;	    /* of the current opcode, for messages */
	struct buffer values, memo; /* of struct value * */
	struct buffer marks;	    /* of size_t: heights of the stack */
};

void pickle_stack_free(struct pickle_stack *stack);

/* Fails, with the current opcode as the subject of `cause`. */
int pickle_stack_blame(struct pickle_stack *stack, const char *cause);

/* Takes a NULL value as a failure. */
int pickle_stack_push(struct pickle_stack *stack, struct value *value);
int pickle_stack_mark(struct pickle_stack *stack);
struct value *pickle_stack_top(struct pickle_stack *stack);

/* `pops` is a count, or TO_MARK. The items are valid until the next push. */
int pickle_stack_pop(struct pickle_stack *stack, uint8_t pops, struct value ***items,
		     size_t *count);

/* These mark and pop for pickle_survey, which tracks only the stack's `height` and no values. */
int pickle_stack_mark_at(struct pickle_stack *stack, size_t height);
int pickle_stack_take(struct pickle_stack *stack, size_t height, uint8_t pops, size_t *count);

/* Fails if the stack or the memo cannot have that many values. */
int pickle_stack_expect(struct scan *scan, uint64_t count);

/* Copies the top to the memo, at an index or at MEMO_NEXT; and pushes it from there. */
int pickle_stack_remember(struct pickle_stack *stack, uint64_t index);
int pickle_stack_recall(struct pickle_stack *stack, uint64_t index);
