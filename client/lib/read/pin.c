/* The "open" request, for readers and for pushes. */
#include "client/lib/read/pin.h"

#include "proto/field.h"
#include "proto/limits.h"

#include <stdio.h>

int pin_open(struct connection *connection, const struct source_ref *ref, struct deadline deadline,
	     json_t **checkpoint, struct error *err)
{
	json_t *request =
		json_pack("{s:s, s:s, s:s*, s:s*, s:b}", "op", "open", "run", ref->run, "which",
			  ref->which, "owner", ref->owner, "unthinned", ref->unthinned);
	json_t *reply;
	int rc = connection_call(connection, (struct request){ .json = request }, deadline, &reply,
				 NULL, err);
	if (rc < 0)
		return rc;
	json_t *opened = json_object_get(reply, "checkpoint");
	long long ranks = field_integer(opened, "ranks");
	if (ranks < 1 || ranks > RANKS_MAX)
		rc = error_set(err, -EPROTO, "the daemon opened no checkpoint");
	else
		*checkpoint = json_incref(opened);
	json_decref(reply);
	return rc;
}

static bool agree_on(const json_t *a, const json_t *b, const char *field)
{
	return json_equal(json_object_get(a, field), json_object_get(b, field));
}

/* Thinning keeps a checkpoint's UUID, but moves its blobs. Another rank's part may arrive. */
static bool is_unchanged(const json_t *old, const json_t *now)
{
	return agree_on(old, now, "uuid") && agree_on(old, now, "thinned_by") &&
	       (agree_on(old, now, "logical_bytes") || !agree_on(old, now, "parts"));
}

int pin_again(struct connection *connection, const json_t *checkpoint, struct deadline deadline,
	      struct error *err)
{
	char which[32], owner[32];
	snprintf(which, sizeof(which), "id:%lld", field_integer(checkpoint, "id"));
	snprintf(owner, sizeof(owner), "%lld", field_integer(checkpoint, "uid"));
	struct source_ref ref = { .run = field_text(checkpoint, "run"),
				  .which = which,
				  .owner = owner };

	json_t *now = NULL;
	int rc = pin_open(connection, &ref, deadline, &now, err);
	if (rc == ERROR_NOT_FOUND || (rc == 0 && !is_unchanged(checkpoint, now)))
		rc = error_set(
			err, ERROR_NOT_FOUND,
			"%s@%s was removed or thinned while the daemon restarted; open it again",
			ref.run, which);
	json_decref(now);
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
