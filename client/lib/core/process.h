/* What belongs to this process and not to its forks. A child that kept a socket would keep a dead
 * trainer's claim on its run, and one that kept a memfd would keep gigabytes. */
#pragma once

#include <stdint.h>

/* Differs in a child from what it was in any ancestor. An object that was made in another
 * generation has lost its descriptors, mappings and threads, and its locks may be held for ever. */
uint64_t process_generation(void);

/* No fork happens between these two, so a child never sees a resource half set up. */
void process_lock(void);
void process_unlock(void);

/* With the lock held: has children close `fd`, and moves it off the standard streams. Gives the
 * descriptor, or closes it and gives a negative errno. An `fd` of -1 gives -errno. */
int process_keep(int fd);

/* Closes a descriptor that process_keep gave in this generation. Takes the lock. */
void process_close(int fd);

struct uuid {
	char text[37];
};

/* Version 4. Gives 0 or a negative errno. */
int uuid_random(struct uuid *uuid);

/* Names this process as a writer. */
int process_token(struct uuid *token);
