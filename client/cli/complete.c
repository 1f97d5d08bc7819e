#include "client/cli/complete.h"

#include "client/cli/arguments.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/cli/text.h"

#include <ctype.h>
#include <string.h>

#define PATIENCE "--timeout=2"

struct completion {
	struct invocation *call;
	const char *word;  /* as typed */
	const char *start; /* of the candidates, without quoting */
	char quote;	   /* that is open at the cursor, or 0 */
};

/* Splits as a shell does, but expands nothing. The last word, perhaps empty, is at the cursor. */
static size_t line_split(const char *line, char *text, char **words, char *quote)
{
	size_t count = 0;
	words[count++] = text;
	for (const char *at = line; *at; at++) {
		if (*at == '\\' && *quote != '\'' && (!*quote || strchr("$`\"\\", at[1]))) {
			if (at[1])
				*text++ = *++at;
		} else if (*quote ? *at == *quote : (*at == '\'' || *at == '"')) {
			*quote = *quote ? 0 : *at;
		} else if (*quote || !isblank((unsigned char)*at)) {
			*text++ = *at;
		} else if (!isblank((unsigned char)at[1])) {
			*text++ = 0;
			words[count++] = text;
		}
	}
	return count;
}

static void quote_append(struct buffer *out, char c, char quote)
{
	bool plain = isalnum((unsigned char)c) || (c & 0x80) || strchr("-_./@:=+,%", c);
	if (quote && (c == quote || (quote == '"' && strchr("$`\\!", c))))
		buffer_printf(out, "%c\\%c%c", quote, c, quote);
	else
		buffer_printf(out, quote || plain ? "%c" : "\\%c", c);
}

__attribute__((format(printf, 2, 3))) static void offer(const struct completion *completion,
							const char *format, ...)
{
	char candidate[2048];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(candidate, sizeof(candidate), format, arguments);
	va_end(arguments);
	size_t typed = strlen(completion->start);
	if (strncmp(candidate, completion->start, typed) != 0)
		return;

	struct buffer out = { 0 };
	text_escape(&out, candidate, strlen(candidate));
	if (strcmp(buffer_text(&out), candidate) == 0) {
		out.size = 0;
		for (const char *at = candidate + typed; *at; at++)
			quote_append(&out, *at, completion->quote);
		print_line("%s%s", completion->word, buffer_text(&out));
	}
	buffer_free(&out);
}

static void offer_checkpoints(const struct completion *completion, const char *run)
{
	struct error err;
	json_t *items, *item, *tag;
	size_t index, tag_index;
	if (request_collect(completion->call, json_pack("{ssss}", "op", "list", "run", run), &items,
			    &err) < 0)
		return;
	offer(completion, "%s@latest", run);
	offer(completion, "%s@healthy", run);
	offer(completion, "%s@best", run);
	json_array_foreach(items, index, item) {
		offer(completion, "%s@%lld", run, field_integer(item, "step"));
		json_array_foreach(json_object_get(item, "tags"), tag_index, tag)
			offer(completion, "%s@%s", run, json_string_value(tag));
	}
	json_decref(items);
}

/* `kind` starts with what the help calls the word: "RUN", "SRC", "RUN@WHICH..." */
static void offer_names(const struct completion *completion, const char *kind)
{
	bool is_ref =
		!strncmp(kind, "REF", 3) || !strncmp(kind, "SRC", 3) || !strncmp(kind, "RUN@", 4);
	struct error err;
	ckpt_client *client;
	if ((!is_ref && strncmp(kind, "RUN", 3) != 0) ||
	    request_client(completion->call, &client, &err) < 0)
		return;
	client_forbid_start(client);

	const char *at = strchr(completion->start, '@');
	json_t *runs, *run;
	size_t index;
	if (at && is_ref) {
		offer_checkpoints(completion,
				  arena_copy(&completion->call->arena, completion->start,
					     at - completion->start));
	} else if (request_runs(completion->call, &runs, &err) == 0) {
		json_array_foreach(runs, index, run)
			offer(completion, "%s", field_text(run, "run"));
		json_decref(runs);
	}
}

static void offer_words(struct completion *completion, const char *previous, bool options_ended)
{
	const struct command *command = completion->call->command;
	const struct option_spec *spec;
	bool at_option = completion->start[0] == '-' && !options_ended;
	for (size_t i = 0; !options_ended && (spec = command_option_at(command, i)); i++) {
		if (spec->value && !strncmp(previous, "--", 2) &&
		    !strcmp(previous + 2, spec->name)) {
			offer_names(completion, spec->value);
			return;
		}
	}
	for (size_t i = 0; at_option && (spec = command_option_at(command, i)); i++)
		offer(completion, "--%s", spec->name);
	for (size_t i = 0; !at_option && !command && commands[i]; i++)
		offer(completion, "%s", commands[i]->name);
	if (!at_option && command)
		offer_names(completion, operand_kind(command, completion->call->operand_count));
}

int complete_line(struct invocation *call, const char *line, const char *word)
{
	struct completion completion = { .call = call, .word = word };
	line += strspn(line, " \t");
	char *text = arena_array(&call->arena, strlen(line) + 1, 1);
	char **words = arena_array(&call->arena, strlen(line) + 1, sizeof(*words));
	size_t count = text && words ? line_split(line, text, words, &completion.quote) : 0;
	if (count < 2)
		return 0;
	completion.start = words[--count];
	const char *previous = words[count - 1];

	bool options_ended = false;
	for (size_t i = 1; i < count; i++)
		options_ended |= strcmp(words[i], "--") == 0;

	/* A timeout takes the place of the program's name. The line is still being typed, so a
	 * parse error is ignored, and the words before it are used. */
	words[0] = PATIENCE;
	struct error err;
	if (arguments_parse(words, count, call, &err) != -ENOMEM)
		offer_words(&completion, previous, options_ended);
	return 0;
}
