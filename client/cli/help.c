#include "client/cli/help.h"

#include "client/cli/arguments.h"
#include "client/cli/table.h"

#include <ctype.h>
#include <string.h>

static const char names_text[] =
	"REF is RUN or RUN@WHICH, where WHICH is a step, latest, healthy, best, id:N or a\n"
	"tag. SRC is a REF, or a file or folder on disk.\n"
	"\n"
	"Exit status: 0 done; 1 something was found (diff, doctor, verify); 2 failure or\n"
	"wrong usage; 3 no such run, checkpoint or key.";

static const char overview_examples[] = "ckpt put gpt out/checkpoint-500 --metric val_loss=2.31\n"
					"ckpt ls gpt\n"
					"ckpt get gpt@best restored/\n"
					"ckpt prune --help";

static void lines_print(const char *text, const char *indent)
{
	while (*text) {
		int length = (int)strcspn(text, "\n");
		print_line("%s%.*s", length ? indent : "", length, text);
		text += length + (text[length] == '\n');
	}
}

static void heading_print(const char *heading)
{
	print_newline();
	print(STYLE_BOLD, "%s", heading);
	print_newline();
}

static void pairs_start(struct table *table, const char *heading)
{
	heading_print(heading);
	table_column(table, "", ALIGN_LEFT);
	table_column(table, "", ALIGN_LEFT);
}

static int options_print(const char *heading, const struct option_spec *options, struct error *err)
{
	if (!options || !options->name)
		return 0;
	struct table table = { 0 };
	pairs_start(&table, heading);
	for (const struct option_spec *spec = options; spec->name; spec++) {
		table_cell(&table, STYLE_CYAN, "  --%s%s%s%s", spec->name, spec->value ? " " : "",
			   spec->value ? spec->value : "", spec->repeats ? "..." : "");
		table_text(&table, spec->help);
	}
	return table_print(&table, err);
}

static int overview_print(struct error *err)
{
	print_line("Usage: ckpt COMMAND [OPTION]...");
	print_line("Store, inspect and restore training checkpoints.");
	struct table table = { 0 };
	pairs_start(&table, "Commands:");
	for (size_t i = 0; commands[i]; i++) {
		table_cell(&table, STYLE_CYAN, "  %s %s", commands[i]->name, commands[i]->operands);
		table_text(&table, commands[i]->summary);
	}
	int rc = table_print(&table, err);
	if (rc == 0)
		rc = options_print("Options of every command:", global_options, err);
	print_newline();
	lines_print(names_text, "");
	heading_print("Examples:");
	lines_print(overview_examples, "  ");
	return rc;
}

int help_print(const struct command *command, struct error *err)
{
	if (!command)
		return overview_print(err);
	print_line("Usage: ckpt %s %s%s[OPTION]...", command->name, command->operands,
		   *command->operands ? " " : "");
	print_line("%c%s.", toupper((unsigned char)command->summary[0]), command->summary + 1);
	if (command->description) {
		print_newline();
		lines_print(command->description, "");
	}
	int rc = options_print("Options:", command->options, err);
	if (rc == 0 && command->takes_policy)
		rc = options_print("Policy; a checkpoint stays if any --keep rule keeps it:",
				   policy_options, err);
	if (rc == 0)
		rc = options_print("Options of every command:", global_options, err);
	heading_print("Examples:");
	lines_print(command->examples, "  ");
	return rc;
}
