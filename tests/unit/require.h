/* Assertions that abort, for code that runs outside Check or too often for it. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#define REQUIRE_THAT(condition, format, ...)                                                       \
	((condition)                                                                               \
		 ? (void)0                                                                         \
		 : ((void)fprintf(stderr, "%s:%d: " format "\n", __FILE__, __LINE__, __VA_ARGS__), \
		    abort()))
#define REQUIRE(condition) REQUIRE_THAT(condition, "%s", #condition)
