#include "client/lib/core/whereabouts.h"

#include "client/lib/core/default_store.h"
#include "client/lib/core/process.h"
#include "proto/address.h"
#include "proto/field.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>
#include <xxhash.h>

/* A file that is younger than this process is from another rank of its own job. */
static double started_s;

__attribute__((constructor)) static void note_start(void)
{
	started_s = clock_wall_s();
}

static bool find_file(ckpt_client *client, const char *run, char file[PATH_MAX])
{
	char folder[PATH_MAX];
	return default_store_is_away(client_options(client)->store, folder) &&
	       snprintf(file, PATH_MAX, "%s/%016" PRIx64, folder,
			(uint64_t)XXH3_64bits(run, strlen(run))) < PATH_MAX;
}

/* A store's format file is written once, so its time tells it from other stores of that path. */
static json_int_t store_birth_ns(const char *store)
{
	char path[PATH_MAX];
	struct stat status = { 0 };
	snprintf(path, sizeof(path), "%s/" STORE_FORMAT_NAME, store);
	stat(path, &status);
	return status.st_mtim.tv_sec * 1000000000LL + status.st_mtim.tv_nsec;
}

void whereabouts_note(ckpt_client *client, const char *run)
{
	char file[PATH_MAX], draft[PATH_MAX + sizeof(struct uuid)];
	struct uuid token;
	struct utsname host;
	if (!find_file(client, run, file) || process_token(&token) < 0 || uname(&host) < 0)
		return;

	/* A connection makes the store, if this is its first use. */
	struct connection *connection = NULL;
	struct error ignored;
	if (client_connect(client, client_deadline(client, 0), &connection, &ignored) < 0)
		return;
	connection_close(connection);

	const char *store = client_options(client)->store;
	for (char *slash = file; (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = '\0';
		mkdir(file, 0700);
	}
	json_t *note = json_pack("{s:o,s:o,s:o,s:I,s:f}", "run", json_text(run), "host",
				 json_text(host.nodename), "store", json_text(store), "birth",
				 store_birth_ns(store), "time", clock_wall_s());
	snprintf(draft, sizeof(draft), "%s.%s", file, token.text);
	if (json_dump_file(note, draft, 0) < 0 || rename(draft, file) < 0)
		unlink(draft);
	json_decref(note);
}

int whereabouts_check(ckpt_client *client, const char *run, struct error *err)
{
	char file[PATH_MAX];
	json_t *note = find_file(client, run, file) ? json_load_file(file, 0, NULL) : NULL;
	int rc = 0;
	if (note && field_number(note, "time") < started_s &&
	    field_integer(note, "birth") != store_birth_ns(client_options(client)->store))
		rc = error_set(
			err, ERROR_CONFLICT,
			"run \"%s\" was saved to %s on %s, and this is another node, or that "
			"store has been wiped. Run it on that node, or begin again with "
			"restart=True. Set CKPT_MIRROR, and a run resumes on any node",
			run, field_text(note, "store"), field_text(note, "host"));
	json_decref(note);
	return rc;
}
