/* ckpt: runs one command, reports its failure, and chooses the exit status. */
#include "client/cli/arguments.h"
#include "client/cli/complete.h"
#include "client/cli/help.h"
#include "client/cli/output.h"
#include "client/cli/typo.h"
#include "client/include/ckpt.h"

#include <fcntl.h>
#include <locale.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum exit_status {
	STATUS_DONE = 0,
	STATUS_FOUND = 1,
	STATUS_FAILED = 2,
	STATUS_NOT_FOUND = 3,
};

static void process_prepare(void)
{
	/* A closed stream's number must not go to a socket or a restored file. Writes to these
	 * fail, as they would have. */
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
			_exit(STATUS_FAILED);

	/* A reader that has seen enough ends ckpt quietly, even under a parent that ignores this.
	 */
	signal(SIGPIPE, SIG_DFL);

	/* Past a file size limit, a write fails and is cleaned up after. */
	signal(SIGXFSZ, SIG_IGN);

	/* Names are UTF-8 whatever the user's locale, and wcwidth has to know. */
	setlocale(LC_CTYPE, "C.UTF-8");
}

static int version_print(const struct invocation *call, struct error *err)
{
	if (call->json)
		return print_json(json_pack("{ss}", "version", ckpt_version()), err);
	print_line("ckpt %s", ckpt_version());
	return 0;
}

static int help_run(const struct invocation *call, struct error *err)
{
	const struct command *command = call->command;
	if (!command && call->operand_count > 0 && !(command = command_find(call->operands[0])))
		return command_unknown(call->operands[0], err);
	return help_print(command, err);
}

static int command_run(struct invocation *call, struct error *err)
{
	const struct command *command = call->command;
	if (call->operand_count < command->operands_min)
		return usage_error(call, err, "%s needs %s", command->name, command->operands);
	if (call->operand_count > command->operands_max)
		return usage_error(call, err, "\"%s\" is one argument too many for %s%s%s",
				   call->operands[command->operands_max], command->name,
				   *command->operands ? " " : "", command->operands);
	int rc = arguments_take_owner(call, err);
	if (rc == 0)
		rc = command->run(call, err);
	if (rc == ERROR_NOT_FOUND)
		typo_explain(call, err);
	return rc;
}

static bool has_word(char **words, size_t count, const char *word)
{
	for (size_t i = 0; i < count; i++)
		if (strcmp(words[i], word) == 0)
			return true;
	return false;
}

static int run(char **words, size_t count, struct invocation *call, struct error *err)
{
	if (count == 3 && strcmp(words[0], "--complete") == 0)
		return complete_line(call, words[1], words[2]);

	int rc = arguments_parse(words, count, call, err);
	if (rc < 0)
		return rc;
	if (option_given(call, "version"))
		return version_print(call, err);
	if (option_given(call, "help") || (!call->command && has_word(words, count, "help")))
		return help_run(call, err);
	if (call->command)
		return command_run(call, err);
	if (count == 0 && help_print(NULL, err) < 0)
		return error_code(err);
	return error_set(err, ERROR_INVALID, "name a command, as in: ckpt ls");
}

int main(int argc, char **argv)
{
	process_prepare();
	struct invocation call = { 0 };
	struct error err = { 0 };
	int rc = run(argv + 1, argc > 0 ? argc - 1 : 0, &call, &err);
	if (rc >= 0 && output_finish(&err) < 0)
		rc = error_code(&err);
	if (rc < 0)
		print_diagnostic("%s", err.message);
	ckpt_client_close(call.client);
	arena_free(&call.arena);

	if (rc >= 0)
		return rc == COMMAND_FOUND ? STATUS_FOUND : STATUS_DONE;
	return rc == ERROR_NOT_FOUND ? STATUS_NOT_FOUND : STATUS_FAILED;
}
