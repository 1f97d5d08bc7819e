/* The "open" request, for readers and for pushes. */
#include "client/lib/read/pin.h"

#include "client/lib/save/save.h"
#include "proto/field.h"
#include "proto/limits.h"
#include "proto/name.h"

int pin_open(struct channel *channel, const struct source_ref *ref, struct deadline deadline,
	     struct error *err)
{
	struct which which;
	int rc;
	if ((rc = run_name_check(ref->run ? ref->run : "", err)) < 0 ||
	    (ref->which && (rc = which_parse(ref->which, &which, err)) < 0) ||
	    (rc = save_settle(channel->client, ref->run, deadline, err)) < 0)
		return rc;

	json_t *request =
		json_pack("{s:s, s:s, s:s*, s:s*, s:b}", "op", "open", "run", ref->run, "which",
			  ref->which, "owner", ref->owner, "unthinned", ref->unthinned);
	json_t *reply;
	rc = channel_call(channel, request, deadline, &reply, NULL, err);
	if (rc < 0)
		return rc;
	json_t *opened = json_object_get(reply, "checkpoint");
	long long ranks = field_integer(opened, "ranks");
	if (ranks < 1 || ranks > RANKS_MAX)
		rc = error_set(err, -EPROTO, "the daemon opened no checkpoint");
	else
		channel->pinned = json_incref(opened);
	json_decref(reply);
	return rc;
}

bool checkpoint_has_part(const json_t *checkpoint, uint32_t rank)
{
	const json_t *parts = json_object_get(checkpoint, "parts");
	size_t low = 0, high = json_array_size(parts);
	while (low < high) {
		size_t middle = low + (high - low) / 2;
		json_int_t own = json_integer_value(json_array_get(parts, middle));
		if (own == rank)
			return true;
		if (own < rank)
			low = middle + 1;
		else
			high = middle;
	}
	return false;
}
