/* No thread runs in the background: the first request that finds the keys due renews them, and the
 * other requests go on with the old keys meanwhile. Each renewal reads the settings anew, so it
 * sees files that a tool has rewritten.
 *
 * A *lease* is keys with two more fields: their "source", and "renew_s" if they expire. */
#include "client/remote/s3/credentials.h"

#include "proto/field.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* An EC2 instance has its next keys at least this long before the last ones expire. */
#define RENEW_AHEAD_S 300.0

/* Keys that this machine's clock calls expired may still work, and are renewed this often. */
#define RENEW_OVERDUE_S 60.0

struct credentials {
	struct http *http;
	char region[64];
	int attempts;

	pthread_mutex_t mutex;
	pthread_cond_t renewed;
	bool is_renewing; /* by one thread, without the mutex; only that thread changes the rest */
	bool skips_environment_keys;
	json_t *source; /* as it was when the remote was opened, until the first renewal */
	json_t *lease;	/* or NULL */
};

/* Every push and load opens its remote anew, so the process keeps its last lease. A thread takes
 * the lease out to look at it. That needs no lock, which a fork could leave held. */
static _Atomic(json_t *) last_lease;

static json_t *last_lease_find(const json_t *source)
{
	json_t *lease = atomic_exchange(&last_lease, NULL), *none = NULL;
	json_t *found =
		json_equal(json_object_get(lease, "source"), source) ? json_incref(lease) : NULL;
	if (!atomic_compare_exchange_strong(&last_lease, &none, lease))
		json_decref(lease);
	return found;
}

/* Half of the time that is left bounds the margin, so that short-lived keys are not always due, and
 * a source that is down is asked again ever sooner. NULL if memory has run out. */
static json_t *lease_new(json_t *keys, json_t *source)
{
	json_t *lease = json_copy(keys);
	double now_s = clock_wall_s(), left_s = field_number(keys, "expires_s") - now_s;
	double wait_s = left_s > 0 ? left_s - MIN(RENEW_AHEAD_S, left_s / 2) : RENEW_OVERDUE_S;
	json_object_set(lease, "source", source);
	if (field_present(keys, "expires_s"))
		json_object_set_new(lease, "renew_s", json_real(now_s + wait_s));
	json_decref(atomic_exchange(&last_lease, json_incref(lease)));
	return lease;
}

static bool lease_is_due(const json_t *lease)
{
	return !lease || (field_present(lease, "renew_s") &&
			  clock_wall_s() >= field_number(lease, "renew_s"));
}

static bool keys_equal(const json_t *a, const json_t *b)
{
	return strcmp(field_text(a, "id"), field_text(b, "id")) == 0 &&
	       strcmp(field_text(a, "secret"), field_text(b, "secret")) == 0 &&
	       strcmp(field_text(a, "token"), field_text(b, "token")) == 0;
}

static bool is_from_environment(const json_t *lease)
{
	return strcmp(field_text(lease, "origin"), "the environment") == 0;
}

/* A file that is being rewritten looks empty for a moment. The chain then ends at the machine's own
 * role, which must not take the place of the user's. */
static bool falls_to_machine(const json_t *lease, const json_t *source)
{
	const char *kind = field_text(source, "kind");
	return !is_from_environment(lease) &&
	       strcmp(kind, field_text(json_object_get(lease, "source"), "kind")) != 0 &&
	       (strcmp(kind, "container") == 0 || strcmp(kind, "instance") == 0);
}

static int lease_obtain(struct credentials *credentials, const json_t *rejected,
			struct deadline deadline, json_t **lease, struct error *err)
{
	json_t *old = credentials->lease, *source = NULL, *keys = NULL;
	int rc = 0;
	if (old)
		rc = credential_source_find(credentials->region,
					    credentials->skips_environment_keys, &source, err);
	else
		source = json_incref(credentials->source);
	if (rc == 0 && old && falls_to_machine(old, source))
		rc = error_set(err, ERROR_DENIED, "%s has none any more",
			       field_text(old, "origin"));

	json_t *known = rc == 0 ? last_lease_find(source) : NULL, *made = NULL;
	struct credential_fetch fetch = { credentials->http, deadline, credentials->attempts };
	json_t *spare = rejected ? NULL : known ? known : old;
	if (spare)
		fetch.attempts = 1;
	if (!lease_is_due(known) && !(rejected && keys_equal(known, rejected)))
		made = json_incref(known);
	else if (rc == 0 && (rc = credential_fetch(&fetch, source, &keys, err)) == 0)
		made = lease_new(keys, source);
	else if (spare)
		made = lease_new(spare, json_object_get(spare, "source"));
	json_decref(known);
	json_decref(keys);
	json_decref(source);
	if (!made)
		return rc < 0 ? rc : error_memory(err);
	*lease = made;
	return 0;
}

/* Call with the mutex held, when no other thread is renewing. */
static int renew(struct credentials *credentials, const json_t *rejected, struct deadline deadline,
		 struct error *err)
{
	json_t *lease = NULL;
	credentials->is_renewing = true;
	pthread_mutex_unlock(&credentials->mutex);
	int rc = lease_obtain(credentials, rejected, deadline, &lease, err);
	pthread_mutex_lock(&credentials->mutex);
	credentials->is_renewing = false;
	pthread_cond_broadcast(&credentials->renewed);
	if (rc == 0) {
		json_decref(credentials->lease);
		credentials->lease = lease;
	}
	return rc;
}

static int renewal_await(struct credentials *credentials, struct deadline deadline,
			 struct error *err)
{
	while (credentials->is_renewing)
		if (!deadline_wait(deadline, &credentials->renewed, &credentials->mutex))
			return error_set(err, ERROR_TIMEOUT, "timed out");
	return 0;
}

int credentials_get(struct credentials *credentials, struct deadline deadline, json_t **keys,
		    struct error *err)
{
	pthread_mutex_lock(&credentials->mutex);
	int rc = credentials->lease ? 0 : renewal_await(credentials, deadline, err);
	if (rc == 0 && !credentials->is_renewing && lease_is_due(credentials->lease))
		rc = renew(credentials, NULL, deadline, err);
	if (rc == 0)
		*keys = json_incref(credentials->lease);
	pthread_mutex_unlock(&credentials->mutex);
	return rc;
}

bool credentials_replace(struct credentials *credentials, const json_t *rejected, bool has_expired,
			 struct deadline deadline, struct error *trouble)
{
	struct error err;
	pthread_mutex_lock(&credentials->mutex);
	int rc = renewal_await(credentials, deadline, &err);
	if (rc == 0 && keys_equal(credentials->lease, rejected)) {
		/* Nobody can renew the variables of a running process, so temporary keys there
		 * give way to the rest of the chain, from which they were most likely exported. */
		credentials->skips_environment_keys |= has_expired &&
						       is_from_environment(rejected) &&
						       field_present(rejected, "token");
		rc = renew(credentials, rejected, deadline, &err);
	}
	bool has_others = !keys_equal(credentials->lease, rejected);
	pthread_mutex_unlock(&credentials->mutex);
	if (rc < 0)
		*trouble = err;
	return has_others;
}

int credentials_open(const struct s3_settings *settings, struct http *http,
		     struct credentials **credentials, struct error *err)
{
	struct credentials *made = malloc(sizeof(*made));
	if (!made)
		return error_memory(err);
	*made = (struct credentials){ .http = http,
				      .attempts = settings->cold_attempts,
				      .mutex = PTHREAD_MUTEX_INITIALIZER,
				      .renewed = PTHREAD_COND_INITIALIZER };
	snprintf(made->region, sizeof(made->region), "%s", settings->region);
	int rc = credential_source_find(made->region, false, &made->source, err);
	if (rc < 0)
		credentials_close(made);
	else
		*credentials = made;
	return rc;
}

void credentials_close(struct credentials *credentials)
{
	if (!credentials)
		return;
	json_decref(credentials->source);
	json_decref(credentials->lease);
	free(credentials);
}
