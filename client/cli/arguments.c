#include "client/cli/arguments.h"

#include "client/inspect/src.h"
#include "proto/quantity.h"
#include "proto/suggest.h"

#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct given_option {
	const struct option_spec *spec;
	const char **values;
	size_t count;
};

const struct option_spec global_options[] = {
	{ "json", NULL, "print JSON", false },
	{ "store", "DIR", "use this store, as CKPT_STORE does", false },
	{ "socket", "PATH", "use the daemon listening here, as CKPT_SOCKET does", false },
	{ "owner", "USER", "act on another user's run; for operators", false },
	{ "timeout", "TIME", "give up after this long: 30, 90s, 5m", false },
	{ "no-start", NULL, "fail rather than start a daemon", false },
	{ "help", NULL, "show a command's options and examples", false },
	{ "version", NULL, "show the release", false },
	{ 0 },
};

const struct option_spec policy_options[] = {
	{ "keep-last", "N", "the newest N", false },
	{ "keep-every", "STEPS", "each whose step is a multiple of STEPS", false },
	{ "keep-best", "METRIC[:min|:max][:N]", "the best N by METRIC; a loss is :min", true },
	{ "keep-within", "TIME", "all saved within TIME, such as 36h", false },
	{ "keep-daily", "N", "the newest of each of N days", false },
	{ "max-size", "SIZE", "drop the oldest until the run fits, such as 2TB", false },
	{ "thin", "GLOB:N", "drop these files or keys from all but the newest N", true },
	{ 0 },
};

const struct command *command_find(const char *name)
{
	for (size_t i = 0; commands[i]; i++)
		if (strcmp(commands[i]->name, name) == 0)
			return commands[i];
	return NULL;
}

int command_unknown(const char *name, struct error *err)
{
	/* What other tools call the same thing. */
	static const char *const synonyms[][2] = {
		{ "list", "ls" },  { "remove", "rm" },	 { "delete", "rm" },
		{ "save", "put" }, { "restore", "get" }, { "check", "verify" },
	};
	struct suggestion suggestion = { .typed = name };
	for (size_t i = 0; commands[i]; i++)
		suggestion_offer(&suggestion, commands[i]->name);
	for (size_t i = 0; i < sizeof(synonyms) / sizeof(*synonyms); i++)
		if (strcmp(name, synonyms[i][0]) == 0)
			suggestion.best = synonyms[i][1];
	if (suggestion.best)
		return error_set(err, ERROR_INVALID, "unknown command \"%s\"; did you mean \"%s\"?",
				 name, suggestion.best);
	return error_set(err, ERROR_INVALID, "unknown command \"%s\"; see ckpt --help", name);
}

const struct option_spec *command_option_at(const struct command *command, size_t index)
{
	const struct option_spec *lists[] = {
		command ? command->options : NULL,
		command && command->takes_policy ? policy_options : NULL,
		global_options,
	};
	for (size_t i = 0; i < sizeof(lists) / sizeof(*lists); i++)
		for (const struct option_spec *spec = lists[i]; spec && spec->name; spec++)
			if (index-- == 0)
				return spec;
	return NULL;
}

static bool is_option(const char *word)
{
	return word[0] == '-' && word[1];
}

/* `word` is "--name" or "--name=value". */
static const struct option_spec *option_find(const struct command *command, const char *word)
{
	if (strcmp(word, "-h") == 0)
		word = "--help";
	if (word[1] != '-')
		return NULL;
	size_t length = strcspn(word + 2, "=");
	const struct option_spec *spec;
	for (size_t i = 0; (spec = command_option_at(command, i)); i++)
		if (strlen(spec->name) == length && strncmp(spec->name, word + 2, length) == 0)
			return spec;
	return NULL;
}

static const struct option_spec *option_find_anywhere(const char *word)
{
	const struct option_spec *spec = NULL;
	for (size_t i = 0; commands[i] && !spec; i++)
		spec = option_find(commands[i], word);
	return spec;
}

/* The index of the command's word; `count` if there is none, or an unknown option comes first. */
static size_t command_position(char *const *words, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		if (strcmp(words[i], "--") == 0)
			return i + 1;
		if (!is_option(words[i]))
			return i;
		const struct option_spec *spec = option_find_anywhere(words[i]);
		if (!spec)
			break;
		i += spec->value && !strchr(words[i], '=');
	}
	return count;
}

static int option_unknown(const struct invocation *call, const char *word, struct error *err)
{
	char name[64];
	const char *start = word + strspn(word, "-");
	snprintf(name, sizeof(name), "%.*s", (int)strcspn(start, "="), start);
	struct suggestion suggestion = { .typed = name };
	const struct option_spec *spec;
	for (size_t i = 0; (spec = command_option_at(call->command, i)); i++)
		suggestion_offer(&suggestion, spec->name);
	if (suggestion.best)
		return error_set(err, ERROR_INVALID, "unknown option %s; did you mean --%s?", word,
				 suggestion.best);
	if (call->command && strcmp(name, "remote") == 0 &&
	    strstr(call->command->operands, "REMOTE"))
		return usage_error(call, err, "leave out --remote, as in: ckpt %s %s",
				   call->command->name, call->command->operands);
	char takers[256] = "";
	for (size_t i = 0; call->command && commands[i]; i++)
		if (option_find(commands[i], word))
			snprintf(strchr(takers, '\0'), sizeof(takers) - strlen(takers), "%s%s",
				 *takers ? ", " : "", commands[i]->name);
	if (*takers)
		return usage_error(call, err, "%s has no --%s; it is an option of %s",
				   call->command->name, name, takers);
	return usage_error(call, err,
			   "unknown option %s (a name that starts with a dash goes after --)",
			   word);
}

static struct given_option *given_find(const struct invocation *call, const char *name)
{
	for (size_t i = 0; i < call->option_count; i++)
		if (strcmp(call->options[i].spec->name, name) == 0)
			return &call->options[i];
	return NULL;
}

struct parser {
	char *const *words;
	size_t count, at;
	bool options_ended;
};

/* The word after an option, unless that is itself a long option. */
static const char *next_value(struct parser *parser)
{
	if (parser->at + 1 < parser->count && strcmp(parser->words[parser->at + 1], "--") == 0) {
		parser->options_ended = true;
		parser->at++;
	}
	if (parser->at + 1 >= parser->count)
		return NULL;
	const char *word = parser->words[++parser->at];
	return parser->options_ended || strncmp(word, "--", 2) != 0 ? word : NULL;
}

static int option_parse(struct parser *parser, struct invocation *call, struct error *err)
{
	const char *word = parser->words[parser->at], *equals = strchr(word, '=');
	const struct option_spec *spec = option_find(call->command, word);
	if (!spec)
		return option_unknown(call, word, err);
	if (!spec->value && equals)
		return usage_error(call, err, "--%s takes no value", spec->name);
	const char *value = !spec->value ? "" : equals ? equals + 1 : next_value(parser);
	if (!value)
		return usage_error(call, err, "--%s needs a value, as in --%s=%s", spec->name,
				   spec->name, spec->value);

	struct given_option *given = given_find(call, spec->name);
	if (given && spec->value && !spec->repeats)
		return usage_error(call, err, "--%s is given twice", spec->name);
	if (!given) {
		given = &call->options[call->option_count++];
		given->spec = spec;
		given->values = arena_array(&call->arena, parser->count, sizeof(*given->values));
		if (!given->values)
			return error_memory(err);
	}
	given->values[given->count++] = value;
	return 0;
}

const char *operand_kind(const struct command *command, size_t index)
{
	const char *kind = command->operands;
	if (index >= command->operands_max)
		return "";
	for (; index > 0 && strchr(kind, ' '); index--)
		kind = strchr(kind, ' ') + 1;
	return kind + (*kind == '[');
}

static bool is_same_user(const char *name, const char *name_or_uid)
{
	const struct passwd *user = getpwnam(name);
	struct error ignored;
	int64_t uid;
	return strcmp(name, name_or_uid) == 0 ||
	       (user && count_parse(name_or_uid, &uid, &ignored) == 0 && uid == user->pw_uid);
}

/* Takes the "@USER/" off a name, and makes it the command's --owner. Sets `bare` if it has none. */
static int owner_take(struct invocation *call, const char **name, bool *bare, struct error *err)
{
	const char *slash = strchr(*name, '/');
	if (**name != '@' || !slash) {
		*bare = true;
		return 0;
	}
	const char *owner = arena_copy(&call->arena, *name + 1, (size_t)(slash - *name - 1));
	const char *earlier = option_value(call, "owner");
	const char **values = arena_array(&call->arena, 1, sizeof(*values));
	if (!owner || !values)
		return error_memory(err);
	if (earlier && !is_same_user(earlier, owner))
		return usage_error(call, err,
				   "one command acts on one user's runs, and this names %s and %s",
				   earlier, owner);
	*values = owner;
	if (!earlier)
		call->options[call->option_count++] =
			(struct given_option){ option_find(NULL, "--owner"), values, 1 };
	*name = slash + 1;
	return 0;
}

int arguments_take_owner(struct invocation *call, struct error *err)
{
	bool had_owner = option_given(call, "owner"), bare = false;
	const struct given_option *run = given_find(call, "run");
	int rc = run ? owner_take(call, run->values, &bare, err) : 0;
	for (size_t i = 0; rc == 0 && i < call->operand_count; i++) {
		const char *kind = operand_kind(call->command, i), **name = &call->operands[i];
		bool is_stored_src = strncmp(kind, "SRC", 3) == 0 && !src_is_path(*name) &&
				     access(*name, F_OK) < 0;
		if (is_stored_src || strncmp(kind, "RUN", 3) == 0 || strncmp(kind, "REF", 3) == 0)
			rc = owner_take(call, name, &bare, err);
	}
	if (rc == 0 && bare && !had_owner && option_given(call, "owner"))
		return usage_error(call, err,
				   "one command acts on one user's runs; write @%s/ before every "
				   "run, or before none",
				   option_value(call, "owner"));
	return rc;
}

int arguments_parse(char *const *words, size_t count, struct invocation *call, struct error *err)
{
	call->operands = arena_array(&call->arena, count + 1, sizeof(*call->operands));
	call->options = arena_array(&call->arena, count + 1, sizeof(*call->options));
	if (!call->operands || !call->options)
		return error_memory(err);

	size_t command_at = command_position(words, count);
	if (command_at < count && strcmp(words[command_at], "help") != 0) {
		call->command = command_find(words[command_at]);
		if (!call->command)
			return command_unknown(words[command_at], err);
	}

	struct parser parser = { .words = words, .count = count };
	for (; parser.at < count; parser.at++) {
		const char *word = words[parser.at];
		int rc = 0;
		if (parser.at == command_at)
			continue;
		if (parser.options_ended || !is_option(word))
			call->operands[call->operand_count++] = word;
		else if (strcmp(word, "--") == 0)
			parser.options_ended = true;
		else
			rc = option_parse(&parser, call, err);
		if (rc < 0)
			return rc;
	}
	call->json = option_given(call, "json");
	return 0;
}

bool option_given(const struct invocation *call, const char *name)
{
	return given_find(call, name) != NULL;
}

const char *option_value(const struct invocation *call, const char *name)
{
	const struct given_option *given = given_find(call, name);
	return given ? given->values[given->count - 1] : NULL;
}

const char *const *option_values(const struct invocation *call, const char *name, size_t *count)
{
	const struct given_option *given = given_find(call, name);
	*count = given ? given->count : 0;
	return given ? given->values : NULL;
}

int option_count(const struct invocation *call, const char *name, int64_t *count, struct error *err)
{
	const char *value = option_value(call, name);
	if (value && count_parse(value, count, err) < 0)
		return error_prefix(err, "--%s", name);
	return 0;
}

int options_exclusive(const struct invocation *call, const char *one, const char *other,
		      struct error *err)
{
	if (option_given(call, one) && option_given(call, other))
		return usage_error(call, err, "--%s and --%s exclude each other", one, other);
	return 0;
}

void usage_hint(const struct invocation *call, struct error *err)
{
	size_t used = strlen(err->message);
	snprintf(err->message + used, sizeof(err->message) - used, "; see ckpt %s%s--help",
		 call->command ? call->command->name : "", call->command ? " " : "");
}
