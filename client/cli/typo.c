#include "client/cli/typo.h"

#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/remote/objects.h"
#include "proto/suggest.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* How a message about a missing run ends, for a store and for a remote. A guess takes its place. */
#define GENERAL_ADVICE "`ckpt ls` lists the runs"
#define REMOTE_ADVICE "; `ckpt ls --remote` lists the runs"

/* Only the message says which of the operands was not found. */
static bool is_missed(const struct error *err, const char *what, const char *name, size_t size)
{
	char phrase[sizeof(err->message)];
	snprintf(phrase, sizeof(phrase), "no %s \"%.*s\"", what, (int)size, name);
	return strstr(err->message, phrase) != NULL;
}

static bool runs_have(const json_t *runs, const char *text, size_t size)
{
	size_t index;
	json_t *run;
	json_array_foreach(runs, index, run) {
		const char *name = field_text(run, "run");
		if (strlen(name) == size && strncmp(name, text, size) == 0)
			return true;
	}
	return false;
}

/* "gpt:500" and "gpt/500", as other tools write it. */
static bool guess_separator(const json_t *runs, const char *typed, struct buffer *guess)
{
	for (const char *c = typed; (c = strpbrk(c, ":/")); c++) {
		if (c[1] && runs_have(runs, typed, c - typed)) {
			buffer_printf(guess, "did you mean \"%.*s@%s\"?", (int)(c - typed), typed,
				      c + 1);
			return true;
		}
	}
	return false;
}

static bool guess_spelling(const json_t *runs, const char *typed, struct buffer *guess)
{
	struct suggestion suggestion = { .typed = typed };
	size_t index;
	json_t *run;
	json_array_foreach(runs, index, run)
		suggestion_offer(&suggestion, field_text(run, "run"));
	if (!suggestion.best || strcmp(suggestion.best, typed) == 0)
		return false;
	buffer_printf(guess, "did you mean \"%s\"?", suggestion.best);
	return true;
}

/* Guesses that two operands were swapped, unless they are of one kind, as in diff and rm. */
static bool guess_order(const struct invocation *call, const json_t *runs, struct buffer *guess)
{
	const struct command *command = call->command;
	if (call->operand_count != 2 || command->operands_max != 2 ||
	    strcmp(command->operands, "SRC SRC") == 0)
		return false;
	const char *second = call->operands[1];
	struct stat status;
	bool is_src = strncmp(command->operands, "SRC", 3) == 0 && stat(second, &status) == 0;
	if (!is_src && !runs_have(runs, second, strcspn(second, "@")))
		return false;
	buffer_printf(guess, "the order is: ckpt %s %s", command->name, command->operands);
	return true;
}

static void guess_run(struct invocation *call, const char *typed, struct buffer *guess)
{
	struct error ignored;
	struct stat status;
	json_t *runs;
	client_forbid_start(call->client);
	if (request_runs(call, &runs, &ignored) < 0)
		return;
	bool guessed = guess_separator(runs, typed, guess) || guess_spelling(runs, typed, guess) ||
		       guess_order(call, runs, guess);
	if (!guessed && strncasecmp(typed, "s3://", 5) == 0)
		buffer_printf(
			guess,
			"a remote goes after --remote, as in: ckpt ls --remote s3://BUCKET/PREFIX");
	else if (!guessed && stat(typed, &status) == 0)
		buffer_printf(guess, "that is a path, which `ckpt show` lists, `ckpt doctor` "
				     "checks and `ckpt put` stores; a remote goes after --remote");
	json_decref(runs);
}

static void explain_run(struct invocation *call, const char *ref, struct error *err)
{
	size_t size = strcspn(ref, "@");
	char *advice = strstr(err->message, GENERAL_ADVICE);
	if (!advice || !is_missed(err, "run", ref, size))
		return;
	const char *typed = arena_copy(&call->arena, ref, size);
	struct buffer guess = { 0 };
	if (typed)
		guess_run(call, typed, &guess);
	const char *mirror = getenv("CKPT_MIRROR");
	if (!guess.size && mirror && *mirror)
		buffer_printf(&guess,
			      "to look in the mirror, run: ckpt ls --remote \"$CKPT_MIRROR\"");
	if (guess.size)
		snprintf(advice, sizeof(err->message) - (advice - err->message), "%s",
			 buffer_text(&guess));
	buffer_free(&guess);
}

/* Any word can be a tag, so a misspelt "latest" is looked for as one. */
static void explain_tag(const char *ref, struct error *err)
{
	const char *at = strchr(ref, '@');
	if (!at || !is_missed(err, "tag", at + 1, strlen(at + 1)))
		return;
	struct suggestion suggestion = { .typed = at + 1 };
	suggestion_offer(&suggestion, "latest");
	suggestion_offer(&suggestion, "healthy");
	suggestion_offer(&suggestion, "best");
	size_t used = strlen(err->message);
	if (suggestion.best)
		snprintf(err->message + used, sizeof(err->message) - used, "; did you mean @%s?",
			 suggestion.best);
}

/* Why a remote lacks the run `typed`, or with NULL any run, judging by the folders that it has. */
static void guess_remote(struct invocation *call, const char *address, const char *typed,
			 struct buffer *guess)
{
	struct error ignored;
	struct remote *remote = NULL;
	json_t *folders = NULL, *unused;
	if (remote_open(address, client_deadline(call->client, 0), &remote, &ignored) == 0)
		remote_list(remote, LIST_FOLDERS, "", "", &folders, &ignored);
	remote_close(remote);
	struct suggestion suggestion = { .typed = typed };
	const char *folder, *of_user = NULL;
	json_object_foreach(folders, folder, unused) {
		if (*folder == '~')
			of_user = folder;
		else if (typed && strcmp(folder, typed) != 0)
			suggestion_offer(&suggestion, folder);
	}
	if (json_object_get(folders, SECTION_OF_COMMITS) &&
	    json_object_get(folders, SECTION_OF_PARTS))
		buffer_printf(guess,
			      "that is the folder of one run; the remote is the folder above it");
	else if (suggestion.best)
		buffer_printf(guess, "did you mean \"%s\"?", suggestion.best);
	else if (of_user)
		buffer_printf(guess,
			      "each other user's runs are a remote of their own, such as %s%s%s",
			      address, strchr(address, '\0')[-1] == '/' ? "" : "/", of_user);
	json_decref(folders);
}

static void explain_remote(struct invocation *call, struct error *err)
{
	bool is_pull = strcmp(call->command->name, "pull") == 0;
	const char *address =
		is_pull ? call->operands[call->operand_count - 1] : option_value(call, "remote");
	const char *ref = option_given(call, "all") ? NULL : call->operands[0];
	size_t size = ref ? strcspn(ref, "@") : 0;
	if (!address ||
	    !(ref ? is_missed(err, "run", ref, size) : !!strstr(err->message, "has no runs")))
		return;
	struct buffer guess = { 0 };
	struct stat status;
	if (is_pull && ref && strncasecmp(address, "s3://", 5) != 0 && stat(address, &status) < 0 &&
	    (strncasecmp(ref, "s3://", 5) == 0 || stat(ref, &status) == 0))
		buffer_printf(&guess, "the order is: ckpt pull REF REMOTE");
	else
		guess_remote(call, address, ref ? arena_copy(&call->arena, ref, size) : NULL,
			     &guess);
	char *advice = strstr(err->message, REMOTE_ADVICE);
	size_t used = advice ? (size_t)(advice - err->message) : strlen(err->message);
	if (guess.size)
		snprintf(err->message + used, sizeof(err->message) - used, "; %s",
			 buffer_text(&guess));
	buffer_free(&guess);
}

void typo_note_remote(struct invocation *call)
{
	struct buffer guess = { 0 };
	guess_remote(call, option_value(call, "remote"), NULL, &guess);
	if (guess.size)
		print_diagnostic("note: %s", buffer_text(&guess));
	buffer_free(&guess);
}

void typo_explain(struct invocation *call, struct error *err)
{
	for (size_t i = 0; call->client && i < call->operand_count; i++) {
		explain_run(call, call->operands[i], err);
		explain_tag(call->operands[i], err);
	}
	if (call->client)
		explain_remote(call, err);
}
