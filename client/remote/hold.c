/* A hold's object is called ID.EXPIRY.NONCE.hold, with the expiry in seconds since 1970. */
#include "client/remote/hold.h"

#include "proto/thread.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HOLD_MAGIC "CKPTHOLD"
#define RENEWALS_PER_LEASE 5
#define REQUEST_PATIENCE_MS 30000

struct hold {
	struct remote_run run;
	int64_t lease_s;
	pthread_t thread;
	pthread_cond_t closing;

	pthread_mutex_t mutex; /* guards the rest, and the use of the remote */
	bool is_closing;
	int64_t id;
	struct object_key key; /* of the object that is there, or "" */
};

/* Writes the object for `id`, and then deletes the one before. */
static int hold_renew(struct hold *hold, struct error *err)
{
	struct remote *remote = hold->run.remote;
	remote->deadline = deadline_in(REQUEST_PATIENCE_MS);
	struct object_key name, key = { "" };
	json_t *body = json_object();

	/* A prune may take the upload for a leftover, and abandon it. */
	int rc = hold->id ? -ESTALE : 0;
	for (int tries = 0; rc == -ESTALE && tries < FETCH_TRIES; tries++) {
		uint64_t nonce;
		if ((rc = remote_nonce(&nonce, err)) < 0)
			break;
		snprintf(name.text, sizeof(name.text),
			 "%010" PRId64 ".%" PRId64 ".%016" PRIx64 ".hold", hold->id,
			 (int64_t)clock_wall_s() + hold->lease_s, nonce);
		key = object_key(&hold->run, SECTION_OF_PARTS, name.text);
		rc = document_write(remote, key.text, HOLD_MAGIC, body, 0, err);
	}
	json_decref(body);
	if (rc < 0)
		return rc;

	/* An object that cannot be deleted expires. */
	if (*hold->key.text)
		remote->ops->remove(remote, hold->key.text, &(struct error){ 0 });
	hold->key = key;
	return 0;
}

static void *hold_keep(void *context)
{
	struct hold *hold = context;
	pthread_mutex_lock(&hold->mutex);
	while (!hold->is_closing)
		if (!deadline_wait(deadline_in(hold->lease_s * 1000 / RENEWALS_PER_LEASE),
				   &hold->closing, &hold->mutex))
			hold_renew(hold, &(struct error){ 0 });
	hold->id = 0;
	hold_renew(hold, &(struct error){ 0 });
	pthread_mutex_unlock(&hold->mutex);
	return NULL;
}

int hold_open(const char *address, const char *run, int64_t lease_s, struct hold **hold,
	      struct error *err)
{
	struct hold *made = malloc(sizeof(*made));
	if (!made)
		return error_memory(err);
	*made = (struct hold){ .lease_s = lease_s,
			       .closing = PTHREAD_COND_INITIALIZER,
			       .mutex = PTHREAD_MUTEX_INITIALIZER };
	struct remote *remote = NULL;
	int rc;
	if ((rc = remote_open(address, DEADLINE_NEVER, &remote, err)) == 0 &&
	    (rc = remote_run_init(&made->run, remote, run, err)) == 0 &&
	    (rc = thread_start(&made->thread, hold_keep, made)) < 0)
		rc = error_errno(err, rc, "start a thread");
	if (rc < 0) {
		remote_close(remote);
		free(made);
		return rc;
	}
	*hold = made;
	return 0;
}

int hold_move(struct hold *hold, int64_t id, struct error *err)
{
	pthread_mutex_lock(&hold->mutex);
	hold->id = id;
	int rc = hold_renew(hold, err);
	pthread_mutex_unlock(&hold->mutex);
	return rc;
}

void hold_close(struct hold *hold)
{
	if (!hold)
		return;
	pthread_mutex_lock(&hold->mutex);
	hold->is_closing = true;
	pthread_cond_signal(&hold->closing);
	pthread_mutex_unlock(&hold->mutex);
	pthread_join(hold->thread, NULL);
	remote_close(hold->run.remote);
	free(hold);
}

/* An expiry far ahead comes from a clock that is wrong, and would hold for good. */
static bool is_in_force(const char *name)
{
	double left_s = (double)object_name_id(strchr(name, '.') + 1, NULL) - clock_wall_s();
	return left_s > 0 && left_s < 6 * HOLD_LEASE_S;
}

json_t *holds_find(json_t *objects)
{
	json_t *held = json_object(), *size;
	const char *name;
	json_object_foreach(objects, name, size)
		if (object_name_id(name, ".hold") && is_in_force(name))
			json_object_set_new(held, id_name(object_name_id(name, NULL)).text,
					    json_true());
	return held;
}

int holds_sweep(const struct remote_run *run, json_t *objects, struct error *err)
{
	int rc = 0;
	const char *name;
	json_t *size;
	json_object_foreach(objects, name, size)
		if (rc == 0 && object_name_id(name, ".hold") && !is_in_force(name))
			rc = run->remote->ops->remove(
				run->remote, object_key(run, SECTION_OF_PARTS, name).text, err);
	return rc;
}
