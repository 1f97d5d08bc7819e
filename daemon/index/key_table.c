/* A table from chunks' keys to their rows, with open addressing. A key is part of a digest, and so
 * needs no hashing. */
#include "daemon/index/key_table.h"

#include <stdlib.h>

#define SLOTS_MIN 1024
#define SLOTS_MAX ((size_t)1 << 22)

/* Only keys that were chosen to collide come near this. */
#define PROBES_MAX 1024

static struct key_slot *slot_at(const struct key_table *table, uint32_t key, size_t probes)
{
	return &table->slots[((key * table->slot_count >> 31) + probes) & (table->slot_count - 1)];
}

static bool place(struct key_table *table, struct key_slot slot)
{
	for (size_t probes = 0; probes < PROBES_MAX; probes++) {
		struct key_slot *at = slot_at(table, slot.key, probes);
		if (!at->row) {
			*at = slot;
			table->key_count++;
			return true;
		}
	}
	return false;
}

static bool grow(struct key_table *table)
{
	struct key_table grown = { .slot_count = table->slots ? 2 * table->slot_count : SLOTS_MIN };
	if (grown.slot_count <= SLOTS_MAX)
		grown.slots = calloc(grown.slot_count, sizeof(*grown.slots));
	bool fits = grown.slots;
	for (size_t i = 0; fits && table->slots && i < table->slot_count; i++)
		fits = !table->slots[i].row || place(&grown, table->slots[i]);
	key_table_free(fits ? table : &grown);
	if (fits)
		*table = grown;
	return fits;
}

bool key_table_add(struct key_table *table, struct key_slot slot)
{
	bool has_room = table->slots && table->key_count < table->slot_count / 4 * 3;
	return (has_room || grow(table)) && place(table, slot);
}

uint32_t key_table_next(const struct key_table *table, uint32_t key, size_t *probes)
{
	while (table->slots && *probes < PROBES_MAX) {
		const struct key_slot *at = slot_at(table, key, (*probes)++);
		if (!at->row || at->key == key)
			return at->row;
	}
	return 0;
}

void key_table_free(struct key_table *table)
{
	free(table->slots);
	*table = (struct key_table){ 0 };
}
