/* Each line is one write, and starts with its newline, so that a kill can tear only its own. */
#include "tests/model/journal.h"

#include "client/include/ckpt.h"
#include "proto/frame.h"

#include <err.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

#define OPS_PER_ACTOR 1000000

static int journal_fd;
static int64_t own_actor;
static atomic_int_fast64_t op_count;

void journal_open(const char *path, int64_t actor)
{
	journal_fd = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
	if (journal_fd < 0)
		err(EXIT_FAILURE, "%s", path);
	own_actor = actor;
}

void journal_note(int64_t op, const char *event, json_t *fields)
{
	json_t *line = json_pack("{s:I,s:s}", "op", (json_int_t)op, "event", event);
	if (fields)
		json_object_update_new(line, fields);
	char *text = json_dumps(line, JSON_COMPACT);
	if (!text ||
	    writev(journal_fd, (struct iovec[]){ { "\n", 1 }, { text, strlen(text) } }, 2) < 0)
		err(EXIT_FAILURE, "write the journal");
	free(text);
	json_decref(line);
}

int64_t journal_begin(const char *kind, json_t *fields)
{
	/* Relaxed, or it would order the threads, and hide their races from ThreadSanitizer. */
	int64_t op = own_actor * OPS_PER_ACTOR +
		     atomic_fetch_add_explicit(&op_count, 1, memory_order_relaxed);
	json_t *all = json_pack("{s:s,s:I}", "kind", kind, "actor", (json_int_t)own_actor);
	if (fields)
		json_object_update_new(all, fields);
	journal_note(op, "begin", all);
	return op;
}

int journal_end(int64_t op, int rc, json_t *fields)
{
	json_t *all = json_pack("{s:i,s:o*}", "rc", rc, "error",
				rc < 0 ? json_text(ckpt_last_error()) : NULL);
	if (fields)
		json_object_update_new(all, fields);
	journal_note(op, "end", all);
	return rc;
}
