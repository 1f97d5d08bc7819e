/* What every unit test program shares. A program defines test_suite(); suite.c has main(). */
#pragma once

#include <check.h>
#include <stddef.h>
#include <stdint.h>

Suite *test_suite(void);

/* Seeded from CKPT_TEST_SEED, or else the clock. main() prints the seed. */
uint64_t test_random(void);
uint64_t test_random_below(uint64_t bound);
void test_random_fill(void *bytes, size_t size);
