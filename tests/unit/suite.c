/* Runs a unit test program's suite under a printed seed. */
#include "tests/unit/suite.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static uint64_t state;

/* SplitMix64. */
uint64_t test_random(void)
{
	uint64_t z = state += 0x9e3779b97f4a7c15;
	z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
	z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
	return z ^ (z >> 31);
}

uint64_t test_random_below(uint64_t bound)
{
	return test_random() % bound;
}

void test_random_fill(void *bytes, size_t size)
{
	for (size_t at = 0; at < size; at += 8) {
		uint64_t word = test_random();
		memcpy((char *)bytes + at, &word, size - at < 8 ? size - at : 8);
	}
}

int main(void)
{
	const char *seed = getenv("CKPT_TEST_SEED");
	state = seed ? strtoull(seed, NULL, 10) : (uint64_t)time(NULL);
	printf("CKPT_TEST_SEED=%" PRIu64 "\n", state);
	fflush(stdout);

	/* Check's own limit of four seconds would make each test a timed one. */
	setenv("CK_DEFAULT_TIMEOUT", "300", 0);
	SRunner *runner = srunner_create(test_suite());
	srunner_run_all(runner, CK_ENV);
	int failed = srunner_ntests_failed(runner);
	srunner_free(runner);
	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
