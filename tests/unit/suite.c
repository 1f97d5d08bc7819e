/* Runs a unit test program's suite under a printed seed. */
#include "tests/unit/suite.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int main(void)
{
	const char *seed = getenv("CKPT_TEST_SEED");
	uint64_t state = seed ? strtoull(seed, NULL, 10) : (uint64_t)time(NULL);
	test_random_seed(state);
	printf("CKPT_TEST_SEED=%" PRIu64 "\n", state);
	fflush(stdout);

	/* Check's own limit of four seconds would make each test a timed one. */
	setenv("CK_DEFAULT_TIMEOUT", "300", 0);

	/* A test without S3 credentials must not ask the machine for its own. */
	setenv("AWS_EC2_METADATA_DISABLED", "true", 1);
	SRunner *runner = srunner_create(test_suite());
	srunner_run_all(runner, CK_ENV);
	int failed = srunner_ntests_failed(runner);
	srunner_free(runner);
	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
