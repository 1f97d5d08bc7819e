#include "client/mount/folders.h"

#include "proto/field.h"

#include <string.h>
#include <xxhash.h>

#define DIGEST_BYTES 17 /* "@" and 16 digits */

/* `ls -l` looks up every run that it has listed, and need not have them listed again for each. */
#define RUNS_FRESH_MS 1000

struct entry_name entry_name(const char *name)
{
	struct entry_name entry;
	bool is_dots = strcmp(name, ".") == 0 || strcmp(name, "..") == 0;
	size_t size = 0, cut = 0;
	for (const char *at = name; *at; at++) {
		bool escapes =
			*at == '/' || (*at == '%' && at[1] == '2') || (is_dots && at == name);

		/* A cut must not fall inside a character of UTF-8. */
		if (size <= NAME_MAX - DIGEST_BYTES && (*at & 0xc0) != 0x80)
			cut = size;
		if (size + (escapes ? 3 : 1) > NAME_MAX) {
			snprintf(entry.text + cut, DIGEST_BYTES + 1, "@%016llx",
				 (unsigned long long)XXH3_64bits(name, strlen(name)));
			return entry;
		}
		size += (size_t)snprintf(entry.text + size, sizeof(entry.text) - size,
					 escapes ? "%%%02X" : "%c", *at);
	}
	entry.text[size] = '\0';
	return entry;
}

struct entry_name checkpoint_name(const json_t *checkpoint)
{
	struct entry_name name;
	bool by_id = field_flag(checkpoint, "superseded");
	snprintf(name.text, sizeof(name.text), "%s%lld", by_id ? "id:" : "",
		 field_integer(checkpoint, by_id ? "id" : "step"));
	return name;
}

int checkpoint_find(struct mount *mount, const char *run, const char *which, json_t **checkpoint,
		    struct error *err)
{
	json_t *reply = NULL;
	int rc = client_call(mount->client,
			     json_pack("{s:s,s:s,s:s,s:s}", "op", "find", "run", run, "which",
				       which, "owner", mount->options.owner),
			     DEADLINE_NEVER, &reply, err);
	json_t *found = json_object_get(reply, "checkpoint");
	if (rc == 0 && !field_flag(found, "complete"))
		rc = error_set(err, ERROR_NOT_FOUND, "%s@%s is incomplete", run, which);
	if (rc == 0)
		*checkpoint = json_incref(found);
	json_decref(reply);
	return rc;
}

static int runs_list(struct mount *mount, json_t *names, struct error *err)
{
	json_t *items = NULL, *runs = json_object(), *run;
	int rc = client_collect(mount->client,
				json_pack("{s:s,s:s}", "op", "runs", "owner", mount->options.owner),
				DEADLINE_NEVER, &items, err);
	size_t index;
	json_array_foreach(items, index, run) {
		struct entry_name name = entry_name(field_text(run, "run"));
		double time_s =
			field_present(run, "time") ? field_number(run, "time") : mount->started_s;
		if (json_object_set_new(runs, name.text,
					json_pack("{s:s,s:f}", "run", field_text(run, "run"),
						  "time", time_s)) < 0 ||
		    (names && json_object_set_new(names, name.text, json_false()) < 0))
			rc = error_memory(err);
	}
	json_decref(items);
	if (rc == 0) {
		pthread_mutex_lock(&mount->lock);
		json_t *old = mount->runs;
		mount->runs = runs;
		mount->runs_ms = clock_monotonic_ms();
		pthread_mutex_unlock(&mount->lock);
		runs = old;
	}
	json_decref(runs);
	return rc;
}

/* A copy of what the last listing says of a run, or NULL. */
static json_t *run_listed(struct mount *mount, const char *name, int64_t since_ms)
{
	pthread_mutex_lock(&mount->lock);
	json_t *run = mount->runs_ms >= since_ms
			      ? json_deep_copy(json_object_get(mount->runs, name))
			      : NULL;
	pthread_mutex_unlock(&mount->lock);
	return run;
}

static int run_look_up(struct mount *mount, const char *name, struct inode **inode,
		       struct error *err)
{
	json_t *run = run_listed(mount, name, clock_monotonic_ms() - RUNS_FRESH_MS);
	int rc = run ? 0 : runs_list(mount, NULL, err);
	if (rc == 0 && !run && !(run = run_listed(mount, name, 0)))
		rc = error_set(err, ERROR_NOT_FOUND, "there is no run \"%s\"", name);
	if (rc == 0)
		rc = inode_get(mount, INODE_RUN, name, run, inode, err);
	json_decref(run);
	return rc;
}

/* Adds the run's entries to `names`, and its tags to `tags` by their names in the folder. Either
 * may be NULL. */
static int steps_list(struct mount *mount, const char *run, json_t *names, json_t *tags,
		      struct error *err)
{
	json_t *items = NULL, *checkpoint, *tag;
	int rc = client_collect(
		mount->client,
		json_pack("{s:s,s:s,s:s}", "op", "list", "run", run, "owner", mount->options.owner),
		DEADLINE_NEVER, &items, err);
	size_t index, at;
	int failed = 0;
	json_array_foreach(items, index, checkpoint) {
		if (!field_flag(checkpoint, "complete"))
			continue;
		failed |= names && json_object_set_new(names, checkpoint_name(checkpoint).text,
						       json_false());
		json_array_foreach(json_object_get(checkpoint, "tags"), at, tag) {
			struct entry_name name = entry_name(json_string_value(tag));
			failed |= names && json_object_set_new(names, name.text, json_true());
			failed |= tags && json_object_set(tags, name.text, tag);
		}
	}
	json_decref(items);
	return failed ? error_memory(err) : rc;
}

int folder_list(struct mount *mount, const struct inode *run, json_t **names, struct error *err)
{
	static const char *const links[] = { "latest", "healthy", "best" };
	json_t *made = json_object();
	if (!made)
		return error_memory(err);
	const char *name = run ? field_text(run->facts, "run") : NULL;
	int rc = run ? steps_list(mount, name, made, NULL, err) : runs_list(mount, made, err);
	for (size_t i = 0; run && rc == 0 && i < sizeof(links) / sizeof(*links); i++) {
		json_t *checkpoint = NULL;
		rc = checkpoint_find(mount, name, links[i], &checkpoint, err);
		if (rc == 0 && json_object_set_new(made, links[i], json_true()) < 0)
			rc = error_memory(err);
		rc = rc == ERROR_NOT_FOUND ? 0 : rc;
		json_decref(checkpoint);
	}
	if (rc == 0)
		*names = json_incref(made);
	json_decref(made);
	return rc;
}

int folder_look_up(struct mount *mount, const struct inode *run, const char *name,
		   struct inode **inode, struct error *err)
{
	if (!run)
		return run_look_up(mount, name, inode, err);
	const char *run_name = field_text(run->facts, "run"), *text = name;
	json_t *tags = json_object(), *checkpoint = NULL, *link = NULL;
	int rc = tags ? 0 : error_memory(err);
	if (rc == 0 && strpbrk(name, "%@") &&
	    (rc = steps_list(mount, run_name, NULL, tags, err)) == 0)
		text = field_text(tags, name);

	struct which which;
	if (rc == 0 && which_parse(text, &which, err) < 0)
		rc = err->code = ERROR_NOT_FOUND;
	if (rc < 0 || (rc = checkpoint_find(mount, run_name, text, &checkpoint, err)) < 0)
		goto out;
	if (which.kind == WHICH_STEP || which.kind == WHICH_ID) {
		rc = inode_get(mount, INODE_CHECKPOINT, name, checkpoint, inode, err);
	} else {
		link = json_pack("{s:s,s:s,s:f}", "run", run_name, "which", text, "time",
				 field_number(checkpoint, "time"));
		rc = link ? inode_get(mount, INODE_LINK, name, link, inode, err)
			  : error_memory(err);
	}
out:
	json_decref(link);
	json_decref(checkpoint);
	json_decref(tags);
	return rc;
}
