/* The store's small files: one JSON object, stamped and checksummed. It is written twice over,
 * since it takes a whole block anyway, and one flipped bit then costs nothing. */
#pragma once

#include "daemon/store/store.h"

#include <jansson.h>

/* Replaces the file at once, and durably. Takes `object`; NULL is taken for a failed json_pack. */
int json_file_write(struct store *store, struct store_key key, json_t *object, struct error *err);

/* -ENOENT, ERROR_DAMAGED or ERROR_UNSUPPORTED, among others. */
int json_file_read(struct store *store, struct store_key key, json_t **object, struct error *err);
