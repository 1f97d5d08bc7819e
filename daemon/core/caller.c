/* Users' names. */
#include "daemon/core/caller.h"

#include "proto/deadline.h"
#include "proto/quantity.h"

#include <pwd.h>
#include <stdio.h>

#define ENTRY_BYTES 4096

int caller_check_present(const struct caller *caller, struct error *err)
{
	return caller->gone ? error_set(err, ERROR_DISCONNECTED, "the daemon is stopping") : 0;
}

struct user_name user_name(uid_t uid)
{
	/* A listing asks for the same user over and over, and the answer may come over a network.
	 */
	static _Thread_local struct {
		uid_t uid;
		struct deadline until;
		struct user_name name;
	} last;
	if (last.uid == uid && !deadline_passed(last.until))
		return last.name;

	char scratch[ENTRY_BYTES];
	struct passwd entry, *found = NULL;
	getpwuid_r(uid, &entry, scratch, sizeof(scratch), &found);
	if (found)
		snprintf(last.name.text, sizeof(last.name.text), "%s", found->pw_name);
	else
		snprintf(last.name.text, sizeof(last.name.text), "%u", uid);
	last.uid = uid;
	last.until = deadline_in(5000);
	return last.name;
}

int user_find(const char *name, uid_t *uid, struct error *err)
{
	char scratch[ENTRY_BYTES];
	struct passwd entry, *found = NULL;
	int64_t number = 0;
	getpwnam_r(name, &entry, scratch, sizeof(scratch), &found);
	if (!found && (count_parse(name, &number, err) < 0 || number >= UID_ANY))
		return error_set(err, ERROR_INVALID, "there is no user \"%s\"", name);
	*uid = found ? found->pw_uid : (uid_t)number;
	return 0;
}
