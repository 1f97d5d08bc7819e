/* Writes, reads and removes notices. */
#include "client/remote/notice.h"

#define NOTICE_SUFFIX ".sweep"

int notice_write(const struct remote_run *run, int64_t id, json_t *parts, struct object_key *key,
		 struct error *err)
{
	uint64_t nonce;
	int rc = remote_nonce(&nonce, err);
	if (rc < 0)
		return rc;
	*key = object_key(run, SECTION_OF_PARTS, notice_name(id, nonce).text);
	json_t *notice = json_pack("{s:O}", "parts", parts);
	rc = document_write(run->remote, key->text, NOTICE_MAGIC, notice, 0, err);
	json_decref(notice);
	return rc;
}

static int notice_read(const struct remote_run *run, const char *name, json_t *doomed,
		       struct error *err)
{
	json_t *notice = NULL;
	int rc = document_read(run->remote, object_key(run, SECTION_OF_PARTS, name).text,
			       NOTICE_MAGIC, &notice, err);
	json_t *parts = json_object_get(notice, "parts");
	if (doomed && json_is_object(parts) && json_object_update(doomed, parts) < 0)
		rc = error_memory(err);
	json_decref(notice);
	return rc == ERROR_DAMAGED ? 0 : rc;
}

int notices_read(const struct remote_run *run, json_t *objects, json_t *doomed, struct error *err)
{
	const char *name;
	json_t *size;
	json_object_foreach(objects, name, size) {
		int rc = object_name_id(name, NOTICE_SUFFIX) ? notice_read(run, name, doomed, err)
							     : 0;
		if (rc < 0 && rc != -ENOENT)
			return rc;
	}
	return 0;
}

/* Its sweeper may be dead or only slow, so a notice stays as long as any part that it names. */
static int notice_sweep(const struct remote_run *run, const char *name, struct error *err)
{
	json_t *doomed = json_object(), *objects = NULL, *size;
	int rc = doomed ? notice_read(run, name, doomed, err) : error_memory(err);
	if (rc == 0)
		rc = section_list(run, LIST_OBJECTS, SECTION_OF_PARTS, object_name_id(name, NULL),
				  &objects, err);
	bool needed = false;
	const char *part;
	json_object_foreach(doomed, part, size)
		needed |= json_object_get(objects, part) != NULL;
	if (rc == 0 && !needed)
		rc = run->remote->ops->remove(run->remote,
					      object_key(run, SECTION_OF_PARTS, name).text, err);
	json_decref(doomed);
	json_decref(objects);
	return rc == -ENOENT ? 0 : rc;
}

int notices_sweep(const struct remote_run *run, json_t *objects, struct error *err)
{
	const char *name;
	json_t *size;
	int rc = 0;
	json_object_foreach(objects, name, size)
		if (rc == 0 && object_name_id(name, NOTICE_SUFFIX))
			rc = notice_sweep(run, name, err);
	return rc;
}
