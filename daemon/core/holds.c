/* A claim or a pin stops counting as soon as its connection closes, even while that connection's
 * last request is still running. */
#include "daemon/core/holds.h"

#include <stdlib.h>
#include <string.h>

int claim_check(struct service *service, uid_t uid, const char *run, const char *writer,
		struct error *err)
{
	const struct claim *claim;
	LIST_FOREACH(claim, &service->claims, link)
		if (!claim->caller->gone && claim->caller->uid == uid &&
		    strcmp(claim->run, run) == 0 && !(writer && strcmp(claim->writer, writer) == 0))
			return error_set(
				err, ERROR_BUSY,
				"run \"%s\" is being written by process %d of user %s; stop "
				"that job, or use another name",
				run, claim->caller->pid, user_name(uid).text);
	return 0;
}

static void claim_free(struct claim *claim)
{
	free(claim->run);
	free(claim->writer);
	free(claim);
}

int claim_take(struct service *service, const struct caller *caller, const char *run,
	       const char *writer, struct first_save first, struct error *err)
{
	struct claim *claim;
	LIST_FOREACH(claim, &service->claims, link)
		if (claim->caller == caller && strcmp(claim->run, run) == 0)
			return 0;

	claim = malloc(sizeof(*claim));
	if (!claim)
		return error_memory(err);
	*claim = (struct claim){
		.caller = caller, .run = strdup(run), .writer = strdup(writer), .first = first
	};
	if (!claim->run || !claim->writer) {
		claim_free(claim);
		return error_memory(err);
	}
	LIST_INSERT_HEAD(&service->claims, claim, link);
	return 0;
}

void claims_release(struct service *service, const struct caller *caller)
{
	for (struct claim *claim = LIST_FIRST(&service->claims), *next; claim; claim = next) {
		next = LIST_NEXT(claim, link);
		if (claim->caller == caller) {
			LIST_REMOVE(claim, link);
			claim_free(claim);
		}
	}
}

bool claims_include_owner(struct service *service, uid_t uid)
{
	const struct claim *claim;
	LIST_FOREACH(claim, &service->claims, link)
		if (!claim->caller->gone && claim->caller->uid == uid)
			return true;
	return false;
}

struct first_save claim_first_save(struct service *service, uid_t uid, const char *run)
{
	/* A writer may have several connections, and the oldest claim is the last on the list. */
	struct first_save first = { 0 };
	const struct claim *claim;
	LIST_FOREACH(claim, &service->claims, link)
		if (!claim->caller->gone && claim->caller->uid == uid &&
		    strcmp(claim->run, run) == 0)
			first = claim->first;
	return first;
}

void pin_take(struct service *service, struct pin *pin, const struct caller *caller, uint64_t run,
	      int64_t id)
{
	pin_release(pin);
	*pin = (struct pin){ .caller = caller, .run = run, .id = id };
	LIST_INSERT_HEAD(&service->pins, pin, link);
}

void pin_release(struct pin *pin)
{
	if (pin->caller)
		LIST_REMOVE(pin, link);
	pin->caller = NULL;
}

const struct caller *pin_holder(struct service *service, uint64_t run, int64_t id)
{
	const struct caller *holder = NULL;
	const struct pin *pin;
	LIST_FOREACH(pin, &service->pins, link)
		if (pin->run == run && pin->id == id && !pin->caller->gone &&
		    (!holder || agents_include(&service->agents, holder)))
			holder = pin->caller;
	return holder;
}
