/* The random numbers of tests, which a seed repeats. */
#pragma once

#include <stddef.h>
#include <stdint.h>

void test_random_seed(uint64_t seed);
uint64_t test_random(void);
uint64_t test_random_below(uint64_t bound);
void test_random_fill(void *bytes, size_t size);
