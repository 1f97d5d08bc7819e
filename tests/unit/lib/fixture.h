/* A temporary store for each test, served by the ./ckptd of the build folder, started on demand. */
#pragma once

#include "client/lib/core/client.h"
#include "proto/limits.h"
#include "tests/unit/suite.h"

#include <string.h>
#include <sys/types.h>

#define assert_ok(call) ck_assert_msg((call) == 0, "%s: %s", #call, ckpt_last_error())

/* The call fails with this code, and its message has these words. */
#define assert_fails(call, code, words)                                                            \
	ck_assert_msg((call) == (code) && strstr(ckpt_last_error(), words), "%s: %s", #call,       \
		      ckpt_last_error())

/* Longer than a socket address can be. It does not exist when a test begins. */
extern char store[];

/* A test case whose tests each get an empty store. */
TCase *store_case(Suite *suite, const char *name);

/* `options` need no size, store or daemon_program. */
ckpt_client *client_with(struct ckpt_client_options options);
ckpt_client *client_new(void);

/* Of the daemon that holds the store, or 0. */
pid_t daemon_pid(void);

/* Each returns once the signal has had its effect. */
void daemon_end(int signal_number);
void daemon_pause(void);
void daemon_resume(void);

/* Kills the daemon and leaves an empty store, with this configuration unless it is NULL. */
void store_reset(const char *configuration);

/* A state of one tensor of random bytes, under the key "data". */
struct sample {
	uint8_t *bytes;
	int64_t size;
	ckpt_state *state;
};

struct sample sample_new(int64_t size);
void sample_free(struct sample *sample);
void sample_save(ckpt_client *client, const char *run, int64_t step, const struct sample *sample);
void assert_stored(ckpt_client *client, const char *run, const char *which,
		   const struct sample *sample);

size_t checkpoint_count(ckpt_client *client, const char *run);

/* This process's descriptors whose link in /proc has these words. `inode` may be NULL. */
int descriptor_count(const char *words, ino_t *inode);

/* Waits for a child, which must exit with 0. */
void assert_child_succeeds(pid_t child);
