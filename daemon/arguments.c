/* Any setting is an option too, so there is no table of them here. */
#include "daemon/arguments.h"

#include "proto/address.h"
#include "proto/buffer.h"
#include "proto/quantity.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ON_DEMAND_IDLE_EXIT_S 60

const char arguments_help[] =
	"Usage: ckptd --store DIR [--socket PATH] [--max-size SIZE] [--config FILE]\n"
	"\n"
	"Serves a checkpoint store, in the foreground. ckpt and the client libraries start one\n"
	"on demand, so run it by hand only to share a store or to set limits.\n"
	"\n"
	"  --store DIR       the store; made if it is not there\n"
	"  --socket PATH     listen here for every user, as well as on DIR/socket\n"
	"  --max-size SIZE   refuse saves that would take the store past SIZE, such as 2TB\n"
	"  --config FILE     read settings from FILE, and not from DIR/" STORE_CONFIG_NAME "\n"
	"  --KEY VALUE       any setting, such as --min-free 50GB or --staging 16GiB\n"
	"  --check           check the settings, and exit\n"
	"  --help, --version\n"
	"\n"
	"SIGTERM and `ckpt stop` finish the saves in flight, then exit. See ckptd(8).\n";

struct option {
	const char *name, *value;
};

static bool take_flag(const char *word, struct arguments *arguments)
{
	if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0)
		arguments->action = ACTION_HELP;
	else if (strcmp(word, "--version") == 0)
		arguments->action = ACTION_VERSION;
	else if (strcmp(word, "--check") == 0)
		arguments->action = ACTION_CHECK;
	else if (strcmp(word, "--on-demand") == 0)
		arguments->on_demand = true;
	else
		return false;
	return true;
}

/* A name keeps any "=value" after it. */
static int split(int count, char **words, struct arguments *arguments, struct buffer *options,
		 struct error *err)
{
	for (int i = 1; i < count; i++) {
		if (take_flag(words[i], arguments))
			continue;
		if (strncmp(words[i], "--", 2) != 0)
			return error_set(err, ERROR_INVALID,
					 "\"%s\" is not an option; see ckptd --help", words[i]);
		const char *equals = strchr(words[i], '=');
		struct option option = { words[i] + 2, equals ? equals + 1 : "" };
		if (!equals && config_keys_equal(option.name, "allow_network_store") &&
		    (i + 1 == count || words[i + 1][0] == '-'))
			option.value = "yes";
		else if (!equals && i + 1 < count)
			option.value = words[++i];
		buffer_put(options, &option, sizeof(option));
	}
	return options->failed ? error_memory(err) : 0;
}

static int apply(const struct buffer *options, struct arguments *arguments, struct config *config,
		 const char **file, struct error *err)
{
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(options, struct option); i++) {
		const struct option *option = &BUFFER_ITEMS(options, struct option)[i];
		char *name = strndup(option->name, strcspn(option->name, "="));
		int64_t fd;
		if (!name)
			rc = error_memory(err);
		else if (strcmp(name, "config") == 0)
			*file = option->value;
		else if (strcmp(name, "ready-fd") != 0)
			rc = config_set(config, name, option->value, err);
		else if ((rc = count_parse(option->value, &fd, err)) == 0)
			arguments->ready_fd = fd < INT_MAX ? (int)fd : -1;
		free(name);
	}
	return rc;
}

static int read_file(struct config *config, const char *file, struct error *err)
{
	if (file || !config->store)
		return file ? config_read(config, file, err) : 0;
	struct buffer path = { 0 };
	buffer_printf(&path, "%s/" STORE_CONFIG_NAME, config->store);
	int rc = access(buffer_text(&path), F_OK) == 0
			 ? config_read(config, buffer_text(&path), err)
			 : 0;
	buffer_free(&path);
	return rc;
}

int arguments_parse(int count, char **words, struct arguments *arguments, struct config *config,
		    struct error *err)
{
	*arguments = (struct arguments){ .ready_fd = -1 };
	struct buffer options = { 0 };
	const char *file = NULL;
	int rc = split(count, words, arguments, &options, err);
	if (rc < 0 || arguments->action >= ACTION_HELP)
		goto out;
	if (arguments->on_demand) {
		config->idle_exit_s = ON_DEMAND_IDLE_EXIT_S;
		config->min_free_bytes =
			0; /* One user's store may use what their other files may. */
	}

	/* Once to learn which file to read, and again to override it. */
	if ((rc = apply(&options, arguments, config, &file, err)) == 0 &&
	    (rc = read_file(config, file, err)) == 0)
		rc = apply(&options, arguments, config, &file, err);
	if (rc == 0 && !config->store && arguments->action == ACTION_SERVE)
		rc = error_set(err, ERROR_INVALID,
			       "say which store with --store DIR; see ckptd --help");
out:
	buffer_free(&options);
	return rc;
}
