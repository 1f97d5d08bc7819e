/* Keeps the library's resources out of forked children, such as a data loader's workers. A child
 * that kept a socket would hold a dead trainer's claim on its run, and a child that kept a memfd
 * would hold gigabytes. Any thread may call these. */
#pragma once

#include <stdint.h>

/* Counts the forks that led to this process. An object that was made under another count came
 * from a parent: it has lost its descriptors, mappings and threads, and its locks may be held for
 * ever. */
uint64_t process_generation(void);

/* No fork happens between these two, so a child never sees a resource half set up. */
void process_lock(void);
void process_unlock(void);

/* Call with the lock held. Makes children close `fd`, and moves it off the standard streams. Gives
 * the descriptor, or closes it and gives a negative errno. An `fd` of -1 gives -errno. */
int process_keep(int fd);

/* Closes a descriptor that process_keep gave in this generation. Takes the lock. */
void process_close(int fd);

struct uuid {
	char text[37];
};

/* Makes a version 4 UUID. Gives 0 or a negative errno. */
int uuid_random(struct uuid *uuid);

/* Gives the random name by which the daemon knows this process as a run's writer. */
int process_token(struct uuid *token);
