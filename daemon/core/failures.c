#include "daemon/core/failures.h"

#include <assert.h>

/* The last stands for every other error, such as those of a failing disk. */
static const struct {
	const char *name;
	int code;
} causes[] = {
	{ "full", ERROR_FULL },
	{ "busy", ERROR_BUSY },
	{ "conflict", ERROR_CONFLICT },
	{ "invalid", ERROR_INVALID },
	{ "damaged", ERROR_DAMAGED },
	{ "abandoned", -ECANCELED },
	{ "system", 0 },
};

#define CAUSES (sizeof(causes) / sizeof(*causes))
static_assert(CAUSES * sizeof(int64_t) == sizeof((struct owner_failures){ 0 }.counts), "");

static struct owner_failures *find(struct service *service, uid_t uid)
{
	struct owner_failures *list = BUFFER_ITEMS(&service->failures, struct owner_failures);
	for (size_t i = 0; i < BUFFER_COUNT(&service->failures, struct owner_failures); i++)
		if (list[i].uid == uid)
			return &list[i];
	return NULL;
}

void failures_add(struct service *service, uid_t uid, int code)
{
	service->saves_failed++;
	if (!find(service, uid))
		buffer_put(&service->failures, &(struct owner_failures){ .uid = uid },
			   sizeof(struct owner_failures));
	size_t cause = 0;
	while (cause < CAUSES - 1 && causes[cause].code != code)
		cause++;
	struct owner_failures *owner = find(service, uid);
	if (owner)
		owner->counts[cause]++;
}

json_t *failures_of(struct service *service, uid_t uid)
{
	const struct owner_failures *owner = find(service, uid);
	json_t *counts = json_object();
	for (size_t i = 0; i < CAUSES; i++)
		json_object_set_new(counts, causes[i].name,
				    json_integer(owner ? owner->counts[i] : 0));
	return counts;
}
