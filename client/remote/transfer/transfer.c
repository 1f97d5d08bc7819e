/* What pushes and pulls share. */
#include "client/remote/transfer/transfer.h"

#include "client/remote/remote.h"
#include "proto/field.h"

#include <inttypes.h>
#include <string.h>

int transfer_check(const struct transfer_order *order, const json_t *checkpoint, struct error *err)
{
	const struct ckpt_remote_options *options = &order->options;
	if (options->uuid && strcmp(options->uuid, field_text(checkpoint, "uuid")) != 0)
		return error_set(err, ERROR_CONFLICT, "%s@id:%lld has the UUID %s, and not %s",
				 order->ref.run, field_integer(checkpoint, "id"),
				 field_text(checkpoint, "uuid"), options->uuid);
	if (options->one_rank && options->rank >= field_integer(checkpoint, "ranks"))
		return error_set(err, ERROR_INVALID, "%s@%lld has %lld ranks, so no rank %" PRIu32,
				 order->ref.run, field_integer(checkpoint, "step"),
				 field_integer(checkpoint, "ranks"), options->rank);
	return 0;
}

int transfer_result(json_t *checkpoint, uint64_t transferred_bytes, json_t **result,
		    struct error *err)
{
	json_t *made = json_copy(checkpoint);
	if (json_object_set_new(made, "transferred_bytes",
				json_integer((json_int_t)transferred_bytes)) < 0) {
		json_decref(made);
		return error_memory(err);
	}
	*result = made;
	return 0;
}
