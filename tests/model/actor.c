/* actor JOURNAL SEED NUMBER RUN_COUNT [OWN_RUN]. Acts until its standard input ends; without a run
 * of its own, it audits. */
#include "tests/model/actor.h"

#include "proto/limits.h"
#include "tests/model/journal.h"

#include <err.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define THREADS 3
#define POLICY_RULES_MAX 2

static const struct ckpt_pair policies[][POLICY_RULES_MAX] = {
	{ { "keep-last", "3" }, { "keep-best", "loss" } },
	{ { "keep-last", "8" }, { "thin", "optimizer:3" } },
	{ { 0 } },
	{ { "max-size", "400000" }, { "keep-best", "loss" } },
	{ { "keep-last", "1" } },
	{ { "keep-last", "12" } },
};

size_t policy_rules(unsigned number, const struct ckpt_pair **rules)
{
	*rules = policies[number % (sizeof(policies) / sizeof(*policies))];
	size_t count = 0;
	while (count < POLICY_RULES_MAX && (*rules)[count].name)
		count++;
	return count;
}

json_t *policy_json(unsigned number)
{
	const struct ckpt_pair *rules;
	json_t *object = json_object();
	for (size_t i = 0, count = policy_rules(number, &rules); i < count; i++)
		json_object_set_new(object, rules[i].name, json_string(rules[i].value));
	return object;
}

unsigned role_below(struct role *role, unsigned bound)
{
	return (unsigned)(nrand48(role->random) >> 8) % bound;
}

struct run_name run_name(unsigned run)
{
	struct run_name name;
	snprintf(name.text, sizeof(name.text), "run%u", run);
	return name;
}

struct thread {
	pthread_t id;
	struct role role;
	void (*act)(struct role *role);
};

static void *perform(void *context)
{
	struct thread *thread = context;
	while (poll(&(struct pollfd){ .fd = STDIN_FILENO, .events = POLLIN }, 1, 0) == 0)
		thread->act(&thread->role);
	return NULL;
}

static void perform_all(struct role role)
{
	struct thread threads[THREADS];
	for (size_t i = 0; i < THREADS; i++) {
		threads[i] = (struct thread){ .role = role, .act = i ? visitor_act : trainer_act };
		for (size_t word = 0; word < 3; word++)
			threads[i].role.random[word] = (unsigned short)role_below(&role, 1 << 16);
		if (pthread_create(&threads[i].id, NULL, perform, &threads[i]) != 0)
			errx(EXIT_FAILURE, "cannot start a thread");
	}
	for (size_t i = 0; i < THREADS; i++)
		pthread_join(threads[i].id, NULL);
}

static unsigned number_of(const char *text)
{
	return (unsigned)strtoul(text, NULL, 10);
}

int main(int argc, char **argv)
{
	if (argc != 5 && argc != 6)
		errx(EXIT_FAILURE, "usage: actor JOURNAL SEED NUMBER RUN_COUNT [OWN_RUN]");
	unsigned seed = number_of(argv[2]), number = number_of(argv[3]);
	struct role role = { .run_count = number_of(argv[4]),
			     .own_run = argc == 6 ? number_of(argv[5]) : 0,
			     .random = { number, seed & 0xffff, seed >> 16 } };
	journal_open(argv[1], number);

	struct ckpt_client_options options = {
		.size = sizeof(options),
		.daemon_program = getenv("CKPT_TEST_DAEMON"),
		.staging_bytes = role_below(&role, 2) ? WINDOW_BYTES_MIN : 0,
		.inline_frames = role_below(&role, 4) == 0,
	};
	if (ckpt_client_open(&options, &role.client) < 0)
		errx(EXIT_FAILURE, "%s", ckpt_last_error());
	if (argc == 6)
		perform_all(role);
	else
		visitor_audit(&role);
	ckpt_client_close(role.client);
	return EXIT_SUCCESS;
}
