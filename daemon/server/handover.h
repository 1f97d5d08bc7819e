/* After an upgrade, the new daemon takes a store over from the older one that still serves it. */
#pragma once

#include <stdbool.h>

/* Stops the store's daemon if that is of an older release, and a client of this user started it on
 * demand. True once it has finished its saves and let go of the store. */
bool handover_request(const char *store);
