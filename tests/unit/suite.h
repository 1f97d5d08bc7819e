/* What every unit test program shares. A program defines test_suite(); suite.c has main(). */
#pragma once

#include "tests/unit/random.h"

#include <check.h>

/* main() seeds test_random from CKPT_TEST_SEED, or else the clock, and prints the seed. */
Suite *test_suite(void);
