/* Remembers the SHA-256 of recent chunks, so that frozen weights are not hashed at every save.
 *
 * A chunk is recognised by its GMAC, which is several times faster. That is a universal hash under
 * a random key that never leaves this process, so two different chunks of any content have the same
 * one with a probability below 2^-109. Thread-safe. */
#pragma once

#include "daemon/codec/digest.h"

/* As digest_many, and sets `is_done` for those that it remembers. Owners share no entry, so that
 * timing tells one nothing of another's data. */
void memo_digest_many(uint32_t owner, struct digest_job *jobs, size_t count);
