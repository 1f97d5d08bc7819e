/* Tells whether a store at some path would outlast a reboot and the scheduler's job. It only reads:
 * the mounts, the environment, and the configuration of systemd-tmpfiles and Slurm. */
#pragma once

#include <stdbool.h>

struct place {
	enum {
		PLACE_LASTS,
		PLACE_DOUBTFUL, /* nothing says that it is wiped, but such places often are */
		PLACE_WIPED,
		PLACE_SHARED, /* the daemon would refuse it */
	} kind;
	const char *why; /* unless it lasts: words that follow the path in a message */
	bool is_disk;	 /* and so neither memory, nor the network, nor a container's root */
};

/* `path` is absolute, and need not exist. */
struct place place_judge(const char *path);
