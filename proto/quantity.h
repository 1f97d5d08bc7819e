/* Sizes, durations and counts as people type and read them. */
#pragma once

#include "proto/error.h"

#include <stdint.h>

/* "2TB", "2 GiB", "1.5g", "4096". kB, MB, ... are powers of 1000; KiB, MiB, ... and the bare
 * letters are powers of 1024. */
int size_parse(const char *text, uint64_t *size_bytes, struct error *err);

/* "90s", "15 min", "36h", "1d12h", "2 weeks". A number other than 0 needs a unit. */
int duration_parse(const char *text, uint64_t *seconds, struct error *err);

/* A whole number from 0 to INT64_MAX. */
int count_parse(const char *text, int64_t *count, struct error *err);

/* For sizes that come from files and servers: the sum stops at what JSON can hold. */
static inline int64_t bytes_add(uint64_t a, uint64_t b)
{
	return a > INT64_MAX || b > INT64_MAX - a ? INT64_MAX : (int64_t)(a + b);
}

/* Returned by value, so that `size_text(n).text` can stand in a printf. */
struct quantity_text {
	char text[24];
};

struct quantity_text size_text(uint64_t size_bytes); /* "512 B", "27.6 MB" */
struct quantity_text duration_text(double seconds);  /* "42s", "5m", "36h", "12d" */
