/* The requests that move a part's bytes: windows, saves and restores. */
#include "daemon/core/kept.h"
#include "daemon/core/usage.h"
#include "daemon/log.h"
#include "daemon/runs/resolve.h"
#include "daemon/server/session.h"
#include "proto/name.h"

static int reply_with_window(struct session *session, struct exchange *exchange)
{
	exchange->reply = json_pack("{s:I}", "window", (json_int_t)session->window->size_bytes);
	return 0;
}

int session_end_transfers(struct session *session, struct error *err)
{
	enum save_phase phase = session->save ? save_phase(session->save) : SAVE_ENDED;
	if (phase != SAVE_RECEIVING && phase != SAVE_ENDED)
		return error_set(err, ERROR_BUSY, "the window is in use until the save has ended");
	save_close(session->save);
	session->save = NULL;
	session->save_unheard = false;
	session->fed_bytes = 0;
	if (session->reader) {
		restore_end(session->reader->restore);
		session->reader->restore = NULL;
	}
	return 0;
}

static int serve_reserve(struct session *session, struct exchange *exchange, struct error *err)
{
	json_int_t size;
	int rc = exchange_unpack(exchange, err, "{s:I}", "size", &size);
	if (rc < 0 || (rc = session_end_transfers(session, err)) < 0)
		return rc;
	kept_note_reserve(session->service, session->caller.uid, session->window, (uint64_t)size);
	struct window_wish wish = { (uint64_t)size, (uint64_t)size, false };
	rc = window_grant(session->service, session->caller.uid, wish, &session->window, err);
	return rc < 0 ? rc : reply_with_window(session, exchange);
}

static int serve_window(struct session *session, struct exchange *exchange, struct error *err)
{
	json_int_t size;
	int rc = exchange_unpack(exchange, err, "{s:I}", "size", &size);
	if (rc < 0)
		return rc;
	if (!session->window || session->window->size_bytes != (uint64_t)size)
		return error_set(err, ERROR_INVALID, "no window of %lld bytes was granted", size);
	rc = window_attach(session->window, exchange->fd, err);
	exchange->reply = json_pack("{s:b}", "shared", session->window->shared);
	return rc;
}

static int serve_save(struct session *session, struct exchange *exchange, struct error *err)
{
	struct save_request request = { .layout = &exchange->body };
	json_int_t most_bytes = INT64_MAX;
	int whole = 0;
	int rc = exchange_unpack(exchange, err, "{s:o,s?s,s?I,s?b}", "checkpoint",
				 &request.checkpoint, "writer", &request.writer, "window",
				 &most_bytes, "whole", &whole);
	if (rc < 0 || (rc = session_end_transfers(session, err)) < 0)
		return rc;
	request.most_window_bytes = (uint64_t)most_bytes;
	request.whole = whole;
	rc = save_begin(session->service, &session->caller, request, &session->window,
			&session->save, err);
	if (rc < 0)
		return rc;

	session->save_unheard = true;
	ASSERT(session->save);
	const struct commit *commit = &session->save->commit;
	if (save_phase(session->save) == SAVE_ENDED)
		exchange->reply = json_pack("{s:b}", "durable", true);
	else
		reply_with_window(session, exchange);
	json_object_update_new(
		exchange->reply,
		json_pack("{s:I,s:I,s:o*}", "id", (json_int_t)commit->id, "step",
			  (json_int_t)commit->step, "lineage",
			  json_deep_copy(json_object_get(commit->facts, "lineage"))));
	return 0;
}

static int need(const void *held, const char *request, struct error *err)
{
	return held ? 0 : error_set(err, ERROR_INVALID, "\"%s\" must come first", request);
}

static int serve_data(struct session *session, struct exchange *exchange, struct error *err)
{
	json_int_t filled, needed = 0;
	int last = 0;
	int rc = exchange_unpack(exchange, err, "{s:I,s?I,s?b}", "filled", &filled, "need", &needed,
				 "last", &last);
	if (rc < 0 || (rc = need(session->save, "save", err)) < 0)
		return rc;
	struct save_data data = { (uint64_t)filled, needed < 0 ? 0 : (uint64_t)needed, last,
				  &exchange->body };
	uint64_t released = 0;
	rc = save_feed(session->save, data, &released, err);
	session->save_unheard = rc == 0;
	session->fed_bytes = rc == 0 ? data.filled : 0;
	exchange->reply = json_pack("{s:I}", "released", (json_int_t)released);
	return rc;
}

static int serve_wait(struct session *session, struct exchange *exchange, struct error *err)
{
	int rc = need(session->save, "save", err);
	session->save_unheard = false;
	return rc < 0 ? rc : save_wait(session->save, &exchange->reply, err);
}

/* Whether `which` is an id that no save under way can change the meaning of. */
static bool names_finished(struct service *service, uid_t uid, const char *name, const char *which)
{
	struct which parsed;
	struct run run = { .uid = uid };
	struct error ignored;
	if (!which || which_parse(which, &parsed, &ignored) < 0 || parsed.kind != WHICH_ID)
		return false;
	snprintf(run.name, sizeof(run.name), "%s", name);
	service_lock(service);
	bool is_open = saves_use_checkpoint(service, &run, parsed.number);
	service_unlock(service);
	return !is_open;
}

static int serve_open(struct session *session, struct exchange *exchange, struct error *err)
{
	const char *name, *which = NULL;
	uid_t uid;
	int unthinned = 0;
	int rc = exchange_unpack(exchange, err, "{s?s,s?b}", "which", &which, "unthinned",
				 &unthinned);
	if (rc < 0 || (rc = session_name_run(session, exchange, &uid, &name, err)) < 0)
		return rc;
	reader_close(session->reader);
	session->reader = NULL;

	/* A trainer that was killed as its save returned resumes from that very step. */
	if (!names_finished(session->service, uid, name, which))
		saves_settle(session->service, uid, name, false);
	struct run run = { 0 };
	json_t *description = NULL;
	if ((rc = resolve_run(session->service, uid, name, &run, err)) == 0)
		rc = reader_open(session->service, &session->caller, &run, which, unthinned,
				 &session->reader, &description, err);
	exchange->reply = json_pack("{s:o}", "checkpoint", description);
	run_free(&run);
	return rc;
}

int session_name_rank(struct session *session, struct exchange *exchange, uint32_t *rank,
		      struct error *err)
{
	json_int_t number = 0;
	int rc = exchange_unpack(exchange, err, "{s?I}", "rank", &number);
	*rank = number < 0 || number > RANKS_MAX ? RANKS_MAX : (uint32_t)number;
	return rc < 0 ? rc : need(session->reader, "open", err);
}

static int open_part(struct session *session, struct exchange *exchange, struct manifest **manifest,
		     struct error *err)
{
	uint32_t rank;
	int rc = session_name_rank(session, exchange, &rank, err);
	return rc < 0 ? rc : reader_part(session->reader, rank, manifest, err);
}

static int serve_layout(struct session *session, struct exchange *exchange, struct error *err)
{
	struct manifest *manifest;
	int rc = open_part(session, exchange, &manifest, err);
	if (rc < 0)
		return rc;
	if (manifest_read_contents(manifest, &exchange->reply_body, err) < 0)
		return reader_blame(session->reader, err);
	exchange->reply = json_pack("{s:I}", "layout_bytes", (json_int_t)manifest->layout_bytes);
	return 0;
}

static int serve_usage(struct session *session, struct exchange *exchange, struct error *err)
{
	struct manifest *manifest;
	int rc = open_part(session, exchange, &manifest, err);
	if (rc < 0)
		return rc;
	if (usage_of_blobs(session->service, session->reader->run.uid, manifest,
			   &exchange->reply_body, err) < 0)
		return reader_blame(session->reader, err);
	exchange->reply = json_object();
	return 0;
}

static int serve_read(struct session *session, struct exchange *exchange, struct error *err)
{
	uint32_t rank;
	json_int_t most_bytes = INT64_MAX;
	int rc;
	if ((rc = exchange_unpack(exchange, err, "{s?I}", "window", &most_bytes)) < 0 ||
	    (rc = session_name_rank(session, exchange, &rank, err)) < 0 ||
	    (rc = session_end_transfers(session, err)) < 0 ||
	    (rc = restore_begin(session->reader, &session->caller, rank, &exchange->body,
				(uint64_t)most_bytes, &session->window, err)) < 0)
		return rc;
	return reply_with_window(session, exchange);
}

static int serve_more(struct session *session, struct exchange *exchange, struct error *err)
{
	json_int_t consumed = 0;
	uint64_t filled = 0;
	int rc = exchange_unpack(exchange, err, "{s?I}", "consumed", &consumed);
	if (rc == 0 && (rc = need(session->reader, "open", err)) == 0)
		rc = restore_more(session->reader, (uint64_t)consumed, &filled,
				  &exchange->reply_body, err);
	exchange->reply = json_pack("{s:I}", "filled", (json_int_t)filled);
	return rc;
}

const struct handler transfer_handlers[] = {
	{ "reserve", serve_reserve },
	{ "window", serve_window },
	{ "save", serve_save },
	{ "data", serve_data },
	{ "wait", serve_wait },
	{ "open", serve_open },
	{ "layout", serve_layout },
	{ "usage", serve_usage },
	{ "read", serve_read },
	{ "more", serve_more },
	{ 0 },
};
