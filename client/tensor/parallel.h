/* Runs the pieces of a copy on several threads, the caller's among them. Safe across fork. */
#pragma once

#include "proto/thread.h"

#include <stddef.h>
#include <stdint.h>

/* Calls work(context, i) once for each i below `count`, and returns when all have returned. */
void parallel_for(uint32_t threads, size_t count, void (*work)(void *context, size_t index),
		  void *context);

/* The cores that this process may use, up to the number that saturates memory. */
uint32_t parallel_default_threads(void);
