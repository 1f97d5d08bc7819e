#include "client/mount/links.h"

#include "proto/field.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define LOOK_MS 1000 /* from following a link to opening a file */

/* From one use of a file to the next. A loader may import a framework in between. */
#define PAUSE_MS 300000
#define PAUSED_MAX 8 /* the visits of one process that may pause for so long */

/* Retention may take a link's checkpoint before it is pinned, if the trainer is very quick. */
#define FOLLOW_TRIES 8

/* Each pinned checkpoint takes a connection, of which a user may have as few as 128, and `ls -l`
 * follows every link. Beyond so many visits that have opened nothing, a link gets a visit only if
 * its checkpoint is pinned anyway. */
#define VISITS_MAX 32

#define NO_FILE UINT32_MAX

struct visit {
	LIST_ENTRY(visit) entry;
	pid_t process;
	struct inode *link;   /* with a reference */
	struct inode *target; /* with a pin */
	uint32_t first_file;
	bool has_closed_first; /* safetensors opens a file twice over, in one load */
	int64_t until_ms;
};

pid_t process_of(pid_t thread)
{
	char line[128];
	snprintf(line, sizeof(line), "/proc/%d/status", thread);
	FILE *status = fopen(line, "re");
	pid_t process = thread;
	while (status && fgets(line, sizeof(line), status))
		if (strncmp(line, "Tgid:", 5) == 0)
			process = (pid_t)strtol(line + 5, NULL, 10);
	if (status)
		fclose(status);
	return process;
}

static bool has_uuid_of(const json_t *a, const json_t *b)
{
	return strcmp(field_text(a, "uuid"), field_text(b, "uuid")) == 0;
}

static int link_find(struct mount *mount, const struct inode *link, const char *which,
		     json_t **checkpoint, struct error *err)
{
	return checkpoint_find(mount, field_text(link->facts, "run"),
			       which ? which : field_text(link->facts, "which"), checkpoint, err);
}

/* Needs the lock. A visit whose time is up waits only to be freed. */
static struct visit *visit_find(struct mount *mount, const struct inode *link, pid_t process)
{
	int64_t now_ms = clock_monotonic_ms();
	struct visit *visit;
	LIST_FOREACH(visit, &mount->visits, entry)
		if (visit->link == link && visit->process == process && visit->until_ms > now_ms)
			break;
	return visit;
}

static int visit_begin(struct mount *mount, struct inode *link, pid_t process,
		       const json_t *checkpoint, struct error *err)
{
	struct inode *target;
	int rc = inode_get(mount, INODE_CHECKPOINT, checkpoint_name(checkpoint).text, checkpoint,
			   &target, err);
	if (rc < 0)
		return rc;
	rc = inode_pin(mount, target, err);
	inode_release(mount, target, 1);
	if (rc < 0)
		return rc;

	pthread_mutex_lock(&mount->lock);
	size_t count = 0;
	struct visit *visit, *earlier = visit_find(mount, link, process);
	LIST_FOREACH(visit, &mount->visits, entry)
		count += visit->first_file == NO_FILE;
	int64_t until_ms = clock_monotonic_ms() + LOOK_MS;
	if (earlier && earlier->target == target) {
		earlier->until_ms = earlier->until_ms > until_ms ? earlier->until_ms : until_ms;
	} else if ((count < VISITS_MAX || target->pins > 1) && (visit = malloc(sizeof(*visit)))) {
		*visit = (struct visit){ .process = process,
					 .link = link,
					 .target = target,
					 .first_file = NO_FILE,
					 .until_ms = until_ms };
		link->references++;
		LIST_INSERT_HEAD(&mount->visits, visit, entry);
	}
	pthread_mutex_unlock(&mount->lock);
	if (!visit)
		inode_unpin(mount, target);
	return 0;
}

int link_follow(struct mount *mount, struct inode *link, pid_t process, struct entry_name *target,
		struct error *err)
{
	pthread_mutex_lock(&mount->lock);
	const struct visit *visit = visit_find(mount, link, process);
	int64_t id = visit && visit->first_file != NO_FILE
			     ? field_integer(visit->target->facts, "id")
			     : 0;
	pthread_mutex_unlock(&mount->lock);

	/* The visited checkpoint is asked for too, since a new save may have taken over its step.
	 */
	json_t *checkpoint = NULL;
	int rc = id ? link_find(mount, link, id_name(id).text, &checkpoint, err) : ERROR_NOT_FOUND;
	rc = rc == ERROR_NOT_FOUND ? -ESTALE : rc;
	for (int tries = 0; rc == -ESTALE && tries < FOLLOW_TRIES; tries++) {
		json_decref(checkpoint);
		checkpoint = NULL;
		if ((rc = link_find(mount, link, NULL, &checkpoint, err)) == 0)
			rc = visit_begin(mount, link, process, checkpoint, err);
	}
	if (rc == 0)
		*target = checkpoint_name(checkpoint);
	json_decref(checkpoint);
	return rc;
}

static bool is_visit_of(const struct visit *visit, const struct inode *checkpoint, pid_t process,
			int64_t now_ms)
{
	return visit->process == process && visit->until_ms > now_ms &&
	       has_uuid_of(visit->target->facts, checkpoint->facts);
}

int visits_note_open(struct mount *mount, const struct inode *checkpoint, uint32_t file,
		     pid_t process, struct error *err)
{
	struct buffer again = { 0 }; /* the links of the visits that begin a new load */
	int64_t now_ms = clock_monotonic_ms();
	size_t others = 0;
	struct visit *visit;
	pthread_mutex_lock(&mount->lock);
	LIST_FOREACH(visit, &mount->visits, entry) { /* newest first */
		if (!is_visit_of(visit, checkpoint, process, now_ms)) {
			others += visit->process == process && visit->first_file != NO_FILE;
			if (visit->process == process && others >= PAUSED_MAX)
				visit->until_ms = MIN(visit->until_ms, now_ms + LOOK_MS);
			continue;
		}
		visit->until_ms = now_ms + PAUSE_MS;
		if (visit->first_file == NO_FILE)
			visit->first_file = file;
		if (visit->first_file != file || !visit->has_closed_first)
			continue;
		visit->has_closed_first = false;
		buffer_put(&again, (const void *)&visit->link, sizeof(struct inode *));
		visit->link->references += !again.failed;
	}
	pthread_mutex_unlock(&mount->lock);

	int rc = 0;
	for (size_t i = 0; i < BUFFER_COUNT(&again, struct inode *); i++) {
		struct inode *link = BUFFER_ITEMS(&again, struct inode *)[i];
		json_t *now = NULL;
		if (link_find(mount, link, NULL, &now, err) == 0 &&
		    !has_uuid_of(now, checkpoint->facts)) {
			pthread_mutex_lock(&mount->lock);
			LIST_FOREACH(visit, &mount->visits, entry)
				if (visit->link == link &&
				    is_visit_of(visit, checkpoint, process, now_ms))
					visit->until_ms = 0;
			pthread_mutex_unlock(&mount->lock);
			rc = -ESTALE;
		}
		json_decref(now);
		inode_release(mount, link, 1);
	}
	buffer_free(&again);
	return rc < 0 ? error_set(err, rc, "the link has moved") : 0;
}

void visits_note_use(struct mount *mount, const struct inode *checkpoint, uint32_t file,
		     pid_t process, bool closes)
{
	int64_t now_ms = clock_monotonic_ms();
	struct visit *visit;
	pthread_mutex_lock(&mount->lock);
	LIST_FOREACH(visit, &mount->visits, entry) {
		if (visit->first_file == NO_FILE ||
		    !is_visit_of(visit, checkpoint, process, now_ms))
			continue;
		visit->until_ms = now_ms + PAUSE_MS;
		visit->has_closed_first |= closes && visit->first_file == file;
	}
	pthread_mutex_unlock(&mount->lock);
}

void visits_expire(struct mount *mount, int64_t now_ms)
{
	for (;;) {
		struct visit *visit;
		pthread_mutex_lock(&mount->lock);
		LIST_FOREACH(visit, &mount->visits, entry)
			if (visit->until_ms <= now_ms ||
			    (kill(visit->process, 0) < 0 && errno == ESRCH))
				break;
		if (visit)
			LIST_REMOVE(visit, entry);
		pthread_mutex_unlock(&mount->lock);
		if (!visit)
			return;
		inode_unpin(mount, visit->target);
		inode_release(mount, visit->link, 1);
		free(visit);
	}
}
