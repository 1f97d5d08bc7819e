/* Threads that a library may start in any program. */
#pragma once

#include <pthread.h>

/* A thread with every signal blocked, so that the program's handlers run on the program's own
 * threads. Gives 0 or a negative errno. */
int thread_start(pthread_t *thread, void *(*run)(void *context), void *context);
