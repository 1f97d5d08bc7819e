/* Programs of different releases meet after an upgrade, and tell each other theirs in "hello". */
#pragma once

#include <stdbool.h>
#include <string.h>

#define RELEASE_BYTES_MAX 32

/* A peer that names no release, "", is not taken for older. */
static inline bool release_is_older(const char *release, const char *than)
{
	return *release && strverscmp(release, than) < 0;
}
