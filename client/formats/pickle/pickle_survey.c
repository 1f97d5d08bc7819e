/* Follows only the height of the stack. It underestimates the memory that the pickle needs, so it
 * refuses nothing that could be read. */
#include "client/formats/pickle/pickle_survey.h"
#include "client/formats/pickle/pickle_machine.h"
#include "client/formats/pickle/pickle_opcodes.h"
#include "client/formats/pickle/pickle_stack.h"

#include <string.h>
#include <sys/param.h>

#define OPCODES_MAX (1U << 27)

struct survey {
	struct stream *in;
	struct pickle_stack stack; /* only its marks are kept */
	uint64_t height, peak_height, memo_count;
	uint64_t entry_count; /* of lists, sets and dicts: each will be a node */
	uint64_t value_bytes, short_bytes, long_bytes;
};

/* 1 at the name of joblib's class, since raw arrays follow it, which would pass for opcodes. A
 * pickle that is being decoded is part of an npz or a PyTorch file, and has no such arrays. */
static int skip_text(struct survey *survey, const struct opcode_form *form, uint64_t size)
{
	bool may_be_joblib = !survey->in->decoder;
	char line[PICKLE_LINE_BYTES_MAX];
	int rc = 0;

	for (unsigned i = 0; rc == 0 && i < form->lines; i++)
		rc = stream_until(survey->in, '\n', line, sizeof(line));
	if (!form->counts_bytes)
		return rc == 0 && form->lines > 0 && may_be_joblib ? strcmp(line, JOBLIB_CLASS) == 0
								   : rc;
	if (size > TEXT_BYTES_ALWAYS)
		survey->long_bytes += size;
	else
		survey->short_bytes += size;
	if (size != strlen(JOBLIB_CLASS) || !may_be_joblib)
		return stream_skip(survey->in, size, NULL);

	const uint8_t *text = stream_take(survey->in, size);
	return text ? memcmp(text, JOBLIB_CLASS, size) == 0 : scan_failure(survey->in->scan);
}

static int follow(struct survey *survey, const struct opcode_form *form, uint64_t number)
{
	size_t popped;

	int rc = pickle_stack_take(&survey->stack, survey->height, form->pops, &popped);
	if (rc < 0)
		return rc;
	survey->height -= popped;
	switch (form->effect) {
	case EFFECT_MAKES:
		survey->value_bytes += sizeof(struct value);
		survey->height++;
		break;
	case EFFECT_RECALLS:
		survey->height++;
		break;
	case EFFECT_ADDS:
	case EFFECT_ADDS_PAIRS:
		survey->value_bytes += popped * sizeof(void *);
		survey->entry_count += form->effect == EFFECT_ADDS ? popped : popped / 2;
		break;
	case EFFECT_MARKS:
		return pickle_stack_mark_at(&survey->stack, survey->height);
	case EFFECT_REMEMBERS:
		survey->memo_count = form->number_bytes ? MAX(survey->memo_count, number + 1)
							: survey->memo_count + 1;
		break;
	default:
		break;
	}
	survey->peak_height = MAX(survey->peak_height, survey->height);
	return 0;
}

static int check_limits(const struct survey *survey)
{
	struct scan *scan = survey->in->scan;
	uint64_t bytes = survey->value_bytes + survey->short_bytes +
			 survey->entry_count * sizeof(struct node) +
			 (survey->peak_height + survey->memo_count) * sizeof(void *);

	/* One that has to be decoded is held in memory too. */
	if (survey->in->decoder)
		bytes += survey->in->position - survey->long_bytes;

	int rc = pickle_stack_expect(scan, MAX(survey->peak_height, survey->memo_count));
	if (rc == 0)
		rc = scan_expect(scan, survey->entry_count);
	if (rc == 0)
		rc = value_pool_expect(scan, survey->value_bytes);
	return rc < 0 ? rc : scan_afford(scan, bytes);
}

/* 1 at the end. */
static int step(struct survey *survey)
{
	uint8_t opcode;
	uint64_t number;

	survey->stack.place = stream_place(survey->in);

	const struct opcode_form *form = opcode_read(survey->in, &opcode, &number);
	int rc = form ? skip_text(survey, form, number) : scan_failure(survey->in->scan);
	if (!form || rc != 0)
		return rc;
	rc = follow(survey, form, number);
	return rc < 0 ? rc : form->effect == EFFECT_ENDS;
}

int pickle_survey(struct stream *in, uint64_t *long_bytes)
{
	struct survey survey = { in, .stack = { .scan = in->scan } };
	int rc = 0;

	for (uint32_t count = 1; rc == 0; count++) {
		rc = count > OPCODES_MAX
			     ? scan_fail(in->scan, FAULT_TOO_LARGE,
					 "its pickle has more than %u opcodes", OPCODES_MAX)
			     : step(&survey);
		if ((rc > 0 || (rc == 0 && count % 1024 == 0)) && check_limits(&survey) < 0)
			rc = scan_failure(in->scan);
	}
	pickle_stack_free(&survey.stack);
	*long_bytes = survey.long_bytes;
	return MIN(rc, 0);
}
