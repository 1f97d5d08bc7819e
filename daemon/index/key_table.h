/* Chunks' keys in memory, on their way into the index. Zeroed is empty. A key has 31 bits, and may
 * have several rows. The slots hold the keys nearly in order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct key_slot {
	uint32_t key;
	uint32_t row; /* 0 in a free slot */
};

struct key_table {
	struct key_slot *slots;
	size_t slot_count, key_count;
};

/* False if the table can take no more. */
bool key_table_add(struct key_table *table, struct key_slot slot);

/* Gives each row of `key` in turn, and then 0. `*probes` starts at 0. */
uint32_t key_table_next(const struct key_table *table, uint32_t key, size_t *probes);

void key_table_free(struct key_table *table);
