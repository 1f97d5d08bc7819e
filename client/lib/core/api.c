/* The per-thread error and the size-prefixed structs of the exported functions. */
#include "client/lib/core/api.h"

#include <string.h>

/* A `size` above this was never set. */
#define OPTIONS_BYTES_MAX 4096

static _Thread_local struct error last_error;

struct error *api_error(void)
{
	return &last_error;
}

const char *ckpt_last_error(void)
{
	return last_error.message;
}

const char *ckpt_version(void)
{
	return PACKAGE_VERSION;
}

int api_options(const void *given, void *own, size_t own_size, struct error *err)
{
	size_t size = sizeof(size);
	if (given)
		memcpy(&size, given, sizeof(size));
	if (size < sizeof(size) || size > OPTIONS_BYTES_MAX)
		return error_set(err, ERROR_INVALID,
				 "a struct's `size` is %zu; set it to the struct's sizeof", size);

	for (size_t at = own_size; given && at < size; at++)
		if (((const uint8_t *)given)[at])
			return error_set(err, ERROR_UNSUPPORTED,
					 "a struct sets a field that libckpt " PACKAGE_VERSION
					 " lacks; upgrade libckpt");

	memset(own, 0, own_size);
	if (given)
		memcpy(own, given, size < own_size ? size : own_size);
	memcpy(own, &own_size, sizeof(own_size));
	return 0;
}

bool ckpt_set_interrupt(bool (*check)(void))
{
	return deadline_set_interrupt(check);
}
