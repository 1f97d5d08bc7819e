/* Obeys test_mirror_everywhere.py, which describes the commands, through libckpt. */
#include <ckpt.h>

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RUN "run"
#define WORDS_MAX 8

static ckpt_client *client;
static struct ckpt_pair policy[WORDS_MAX / 2];
static size_t policy_count;

static int open_job(char **words)
{
	setenv("CKPT_STORE", words[0], 1);
	setenv("CKPT_MIRROR", words[1], 1);
	policy_count = 0;
	for (char **rule = words + 2; *rule; rule += 2)
		policy[policy_count++] = (struct ckpt_pair){ strdup(rule[0]), strdup(rule[1]) };
	return ckpt_client_open(NULL, &client);
}

static int close_job(void)
{
	int rc = ckpt_client_wait(client, CKPT_FOREVER);
	ckpt_client_close(client);
	client = NULL;
	return rc;
}

static int resume(int64_t *step)
{
	ckpt_checkpoint *checkpoint;
	int rc = ckpt_open(client, RUN, "latest", NULL, &checkpoint);
	if (rc < 0)
		return rc == CKPT_NOT_FOUND ? 0 : rc;
	rc = ckpt_read_int(checkpoint, "step", step);
	ckpt_close(checkpoint);
	return rc;
}

static int save(const char *text)
{
	int64_t step = strtoll(text, NULL, 10);
	struct ckpt_metric loss = { "loss", (double)step };
	struct ckpt_save_options options = { .size = sizeof(options),
					     .metrics = &loss,
					     .metric_count = 1,
					     .policy = policy,
					     .policy_count = policy_count };
	ckpt_state *state = ckpt_state_new();
	ckpt_add_int(state, NULL, "step", step);
	int rc = ckpt_save_start(client, RUN, step, state, &options, NULL);
	ckpt_state_free(state);
	return rc;
}

static int obey(const char *command, char **words, int64_t *result)
{
	if (strcmp(command, "open") == 0)
		return open_job(words);
	if (strcmp(command, "resume") == 0)
		return resume(result);
	if (strcmp(command, "save") == 0)
		return save(words[0]);
	if (strcmp(command, "save_and_die") == 0)
		return save(words[0]) < 0 ? -1 : raise(SIGKILL);
	if (strcmp(command, "tag") == 0)
		return ckpt_tag(client, RUN, words[0], words[1]);
	if (strcmp(command, "untag") == 0)
		return ckpt_untag(client, RUN, words[0], words[1]);
	if (strcmp(command, "remove") == 0)
		return ckpt_remove(client, RUN, words[0], false);
	if (strcmp(command, "wait") == 0)
		return ckpt_client_wait(client, CKPT_FOREVER);
	if (strcmp(command, "close") == 0)
		return close_job();
	abort();
}

int main(void)
{
	for (char line[8192]; fgets(line, sizeof(line), stdin); fflush(stdout)) {
		char *command = strtok(line, "\t\n"), *words[WORDS_MAX + 1] = { 0 };
		for (int i = 0; i < WORDS_MAX; i++)
			words[i] = strtok(NULL, "\t\n");
		int64_t result = 0;
		if (obey(command, words, &result) < 0)
			printf("error %s\n", ckpt_last_error());
		else
			printf("ok %lld\n", (long long)result);
	}
	if (!client || close_job() == 0)
		return EXIT_SUCCESS;
	fprintf(stderr, "%s\n", ckpt_last_error());
	return EXIT_FAILURE;
}
