/* The priority of the calling thread's disk requests. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Whether they yield to all others. A thread must stop being idle before it ends. */
void io_priority_set_idle(bool idle);

/* A busy disk can leave an idle request waiting for seconds, so a thread has normal priority from
 * before it takes a lock that a save needs until it has let go. These pairs nest. */
void io_priority_raise(void);
void io_priority_restore(void);

/* Takes a mutex that is held for too long to raise its every holder. Instead no thread is idle
 * while one of normal priority waits for it. */
void io_priority_lock(pthread_mutex_t *mutex);
