#include "client/lib/core/default_store.h"

#include "client/lib/core/place.h"
#include "proto/address.h"

#include <glob.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Where nodes commonly have room for their users, with the larger disks first. */
static const char *const local_folders[] = {
	"/local", "/raid", "/scratch", "/localscratch", "/var/tmp", "/tmp",
};

/* False if the path is too long. */
#define PATH_FORMAT(path, ...) (snprintf(path, PATH_MAX, __VA_ARGS__) < PATH_MAX)

struct user {
	struct passwd entry; /* zeroed for a user that the system does not list */
	char strings[4096];
};

static void user_find(struct user *user)
{
	struct passwd *found = NULL;
	getpwuid_r(geteuid(), &user->entry, user->strings, sizeof(user->strings), &found);
	if (!found)
		user->entry = (struct passwd){ 0 };
}

static bool find_home_store(char store[PATH_MAX])
{
	/* The XDG specification says to ignore a relative path. */
	const char *data = getenv("XDG_DATA_HOME"), *home = getenv("HOME");
	if (data && *data == '/')
		return PATH_FORMAT(store, "%s/ckptd", data);
	struct user user;
	if (!home || !*home) {
		user_find(&user);
		home = user.entry.pw_dir;
	}
	return home && PATH_FORMAT(store, "%s/.local/share/ckptd", home);
}

static bool holds(const char *folder, const char *name)
{
	char path[PATH_MAX];
	return PATH_FORMAT(path, "%s/%s", folder, name) && access(path, F_OK) == 0;
}

/* Whether it is this user's folder, and no link, and nobody else can have put anything there. */
static bool is_own(const char *folder)
{
	struct stat status;
	return lstat(folder, &status) == 0 && S_ISDIR(status.st_mode) &&
	       status.st_uid == geteuid() && !(status.st_mode & (S_IWGRP | S_IWOTH));
}

/* Whether no other user can rename or replace what this user has in `folder`. */
static bool is_guarded(const char *folder)
{
	struct stat status;
	return stat(folder, &status) == 0 && (status.st_uid == 0 || status.st_uid == geteuid()) &&
	       (status.st_mode & S_ISVTX || !(status.st_mode & (S_IWGRP | S_IWOTH)));
}

/* Gives the store that this user has in `folder`. */
static bool find_in(const char *folder, char store[PATH_MAX])
{
	glob_t names = { 0 };
	bool found = false;
	if (PATH_FORMAT(store, "%s/ckptd-%u{,.*}", folder, geteuid()))
		glob(store, GLOB_BRACE, NULL, &names);
	for (size_t i = 0; !found && i < names.gl_pathc; i++)
		found = is_own(names.gl_pathv[i]) && holds(names.gl_pathv[i], STORE_FORMAT_NAME) &&
			PATH_FORMAT(store, "%s", names.gl_pathv[i]);
	globfree(&names);
	return found;
}

/* Gives the first name that no other user has taken, so ranks that start together agree. */
static bool name_in(const char *folder, char store[PATH_MAX])
{
	struct stat status;
	bool fits = access(folder, W_OK | X_OK) == 0 &&
		    PATH_FORMAT(store, "%s/ckptd-%u", folder, geteuid());
	for (unsigned number = 1; fits && lstat(store, &status) == 0 && !is_own(store); number++)
		fits = PATH_FORMAT(store, "%s/ckptd-%u.%u", folder, geteuid(), number);
	return fits;
}

struct candidate {
	enum {
		CANDIDATE_NONE,
		CANDIDATE_ON_DISK,
		CANDIDATE_LASTS,
		CANDIDATE_EXISTS, /* the best, since the choice must not change from job to job */
	} merit;
	struct place place;
	char store[PATH_MAX];
};

static void consider(const char *folder, struct candidate *best)
{
	struct candidate next;
	bool exists = find_in(folder, next.store);
	if (!exists && !name_in(folder, next.store))
		return;
	next.place = place_judge(next.store);
	next.merit = exists			      ? CANDIDATE_EXISTS
		     : next.place.kind == PLACE_LASTS ? CANDIDATE_LASTS
						      : CANDIDATE_ON_DISK;
	if (next.place.is_disk && next.merit > best->merit)
		*best = next;
}

static void find_local_store(struct candidate *best)
{
	struct user user;
	user_find(&user);
	*best = (struct candidate){ CANDIDATE_NONE };
	for (size_t i = 0; i < sizeof(local_folders) / sizeof(*local_folders); i++) {
		char own[PATH_MAX];
		if (!is_guarded(local_folders[i]))
			continue;
		if (user.entry.pw_name &&
		    PATH_FORMAT(own, "%s/%s", local_folders[i], user.entry.pw_name) && is_own(own))
			consider(own, best);
		consider(local_folders[i], best);
	}
}

/* A configuration there is the user's word that the place will do, wherever it is. */
static bool stays_home(const char *store, struct place *place)
{
	*place = holds(store, STORE_CONFIG_NAME) ? (struct place){ PLACE_LASTS }
						 : place_judge(store);
	return place->kind <= PLACE_DOUBTFUL || holds(store, STORE_FORMAT_NAME);
}

int default_store_choose(char store[PATH_MAX], struct error *doubt, struct error *err)
{
	struct place place;
	if (!find_home_store(store))
		return error_set(err, ERROR_INVALID,
				 "there is no home folder to keep a store in; set CKPT_STORE");

	struct candidate local = { CANDIDATE_NONE };
	if (!stays_home(store, &place)) {
		find_local_store(&local);
		if (local.merit == CANDIDATE_NONE && place.kind == PLACE_SHARED)
			return error_set(
				err, ERROR_INVALID,
				"there is no default store, since %s %s and no local disk is open "
				"to you in the usual places. Name a folder on one: export "
				"CKPT_STORE=/FOLDER/ckptd",
				store, place.why);
	}

	/* A home is meant to last, so there only a sign of the contrary counts. */
	bool may_be_wiped = place.kind == PLACE_WIPED;
	if (local.merit != CANDIDATE_NONE) {
		memcpy(store, local.store, PATH_MAX);
		place = local.place;
		may_be_wiped = place.kind != PLACE_LASTS;
	}
	if (may_be_wiped)
		error_format(doubt, ERROR_INVALID,
			     "no place for a store is known to last here: the best, %s, %s. Set "
			     "CKPT_MIRROR to a shared folder or a bucket, which then keeps the "
			     "checkpoints. Or, if this or another local folder will do: export "
			     "CKPT_STORE=%s",
			     store, place.why, store);
	return 0;
}

/* Whether the store has a name that name_in gives. */
static bool has_own_name(const char *store)
{
	char name[32];
	int length = snprintf(name, sizeof(name), "ckptd-%u", geteuid());
	return store && strncmp(basename(store), name, length) == 0 &&
	       strchr(".", basename(store)[length]);
}

int default_store_claim(const char *store, struct error *err)
{
	if (has_own_name(store) && mkdir(store, 0700) < 0 && errno == EEXIST && !is_own(store))
		return error_set(err, ERROR_DENIED,
				 "%s is another user's or a link, or others may write to it; set "
				 "CKPT_STORE to a folder of your own",
				 store);
	return 0;
}

bool default_store_find(char store[PATH_MAX])
{
	struct place home;
	if (!find_home_store(store))
		return false;
	if (stays_home(store, &home))
		return holds(store, STORE_FORMAT_NAME);
	struct candidate local;
	find_local_store(&local);
	memcpy(store, local.store, PATH_MAX);
	return local.merit == CANDIDATE_EXISTS;
}

bool default_store_is_away(const char *store, char folder[PATH_MAX])
{
	/* The name rules out nearly every other store, without a look at any disk. */
	char home[PATH_MAX];
	struct place place;
	if (!has_own_name(store) || !find_home_store(home) || stays_home(home, &place))
		return false;
	struct candidate local;
	find_local_store(&local);
	return strcmp(local.store, store) == 0 && PATH_FORMAT(folder, "%s-runs", home);
}
