/* One client process of the concurrency test. Its threads share one ckpt_client: a trainer saves to
 * the actor's own run, and visitors do everything else to any run. They judge only the bits that
 * they read, and write all else in the journal. */
#pragma once

#include "client/include/ckpt.h"

#include <jansson.h>

struct role {
	ckpt_client *client;
	unsigned own_run, run_count;
	unsigned short random[3];
};

/* Each does one thing, chosen by chance. */
void trainer_act(struct role *role);
void visitor_act(struct role *role);

/* Lists every run, and reads all that it has. */
void visitor_audit(struct role *role);

unsigned role_below(struct role *role, unsigned bound);

struct run_name {
	char text[16];
};

struct run_name run_name(unsigned run);

/* Policies, by a number that wraps around. Gives how many rules it has. */
size_t policy_rules(unsigned number, const struct ckpt_pair **rules);
json_t *policy_json(unsigned number);
