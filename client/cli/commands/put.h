/* What ckpt put shares with the other commands that add to a run. */
#pragma once

#include "client/cli/command.h"
#include "client/include/ckpt.h"

/* Fills in --metric and --meta. */
int put_parse_facts(struct invocation *call, struct ckpt_save_options *options, struct error *err);

/* With CKPT_MIRROR, waits until what the client has added is copied there. */
int put_await_mirror(ckpt_client *client, struct error *err);
