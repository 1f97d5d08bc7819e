/* Identifies a peer, and dispatches its requests. */
#include "daemon/server/session.h"

#include "daemon/core/kept.h"
#include "daemon/runs/describe.h"
#include "daemon/runs/resolve.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/name.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

static bool peer_is_in_group(int fd, gid_t group)
{
	socklen_t size = 0;
	getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &size);
	gid_t *groups = malloc(size + sizeof(*groups));
	bool found = false;
	if (groups && getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) == 0)
		for (size_t i = 0; i < size / sizeof(*groups); i++)
			found |= groups[i] == group;
	free(groups);
	return found;
}

int session_open(struct session *session, struct service *service, int socket_fd, struct error *err)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);
	if (getsockopt(socket_fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
		return error_errno(err, -errno, "identify the peer");
	if (peer.uid == UID_ANY)
		return error_set(err, ERROR_DENIED, "the peer has no user id");

	/* The daemon's own user can read every file of the store anyway. */
	gid_t operators = service->config->operators;
	*session = (struct session){ .service = service,
				     .peer_uid = peer.uid,
				     .caller = { peer.uid, peer.pid } };
	session->caller.is_operator =
		peer.uid == 0 || peer.uid == service->self.uid ||
		(operators != GID_NONE &&
		 (peer.gid == operators || peer_is_in_group(socket_fd, operators)));
	return 0;
}

void session_close(struct session *session)
{
	service_lock(session->service);
	claims_release(session->service, &session->caller);
	service_unlock(session->service);
	agents_release(&session->service->agents, &session->caller);
	reader_close(session->reader);
	save_close(session->save);
	kept_note_close(session->window);
	window_release(session->window);
}

void exchange_reset(struct exchange *exchange)
{
	buffer_free(&exchange->text);
	buffer_free(&exchange->body);
	buffer_free(&exchange->reply_body);
	buffer_free(&exchange->frame);
	json_decref(exchange->request);
	json_decref(exchange->reply);
	fs_close(exchange->fd);
	*exchange = (struct exchange){ .fd = -1 };
}

static int append_text(const char *text, size_t size, void *frame)
{
	buffer_put(frame, text, size);
	return 0;
}

static int encode_reply(struct exchange *exchange, struct error *err)
{
	struct buffer *frame = &exchange->frame;
	buffer_free(frame);
	if (!buffer_extend(frame, FRAME_HEADER_BYTES) ||
	    json_dump_callback(exchange->reply, append_text, frame, JSON_COMPACT) < 0 ||
	    frame->failed)
		return error_memory(err);
	size_t json_bytes = frame->size - FRAME_HEADER_BYTES;
	if (json_bytes > REPLY_JSON_BYTES_MAX || exchange->reply_body.size > FRAME_BODY_BYTES_MAX)
		return error_set(err, -EMSGSIZE,
				 "the answer is over the limit of 64 MiB; ask for less");
	frame_header_encode(
		(struct frame_header){ (uint32_t)json_bytes, (uint32_t)exchange->reply_body.size },
		frame->data);
	return 0;
}

void exchange_fail(struct exchange *exchange, const struct error *err)
{
	json_decref(exchange->reply);
	buffer_free(&exchange->reply_body);
	exchange->reply = frame_error_encode(err);
	struct error ignored;
	if (encode_reply(exchange, &ignored) < 0) {
		buffer_free(&exchange->frame);
		exchange->closes = true;
	}
}

int exchange_unpack(struct exchange *exchange, struct error *err, const char *format, ...)
{
	json_error_t problem;
	va_list args;
	va_start(args, format);
	int rc = json_vunpack_ex(exchange->request, &problem, 0, format, args);
	va_end(args);
	return rc < 0 ? error_set(err, ERROR_INVALID, "bad request: %s", problem.text) : 0;
}

int session_name_run(struct session *session, struct exchange *exchange, uid_t *uid,
		     const char **name, struct error *err)
{
	const char *owner = NULL;
	int rc = exchange_unpack(exchange, err, "{s:s,s?s}", "run", name, "owner", &owner);
	if (rc == 0)
		rc = run_name_check(*name, err);
	return rc < 0 ? rc
		      : resolve_owner(session->service, &session->caller, owner, *name, uid, err);
}

int session_name_scope(struct session *session, struct exchange *exchange, uid_t *scope,
		       struct error *err)
{
	const char *owner = "*";
	int rc = exchange_unpack(exchange, err, "{s?s}", "owner", &owner);
	*scope = caller_scope(&session->caller);
	if (rc < 0 || strcmp(owner, "*") == 0)
		return rc;
	return resolve_owner(session->service, &session->caller, owner, NULL, scope, err);
}

static int serve_hello(struct session *session, struct exchange *exchange, struct error *err)
{
	json_int_t version, features = 0;
	int rc = exchange_unpack(exchange, err, "{s:I,s?I}", "version", &version, "features",
				 &features);
	if (rc < 0)
		return rc;
	if (version != PROTOCOL_VERSION || features & ~(json_int_t)PROTOCOL_FEATURES)
		return error_set(
			err, ERROR_UNSUPPORTED,
			"the client needs protocol %lld with features %#llx, and this ckptd %s "
			"speaks protocol %d; upgrade or restart the daemon",
			version, (unsigned long long)features, PACKAGE_VERSION, PROTOCOL_VERSION);
	session->greeted = true;
	snprintf(session->caller.release, sizeof(session->caller.release), "%s",
		 field_text(exchange->request, "release"));
	exchange->reply = json_pack("{s:i,s:i,s:s,s:i,s:o}", "version", PROTOCOL_VERSION,
				    "features", PROTOCOL_FEATURES, "daemon", PACKAGE_VERSION, "pid",
				    session->service->self.pid, "store",
				    json_text(session->service->store.path));
	return 0;
}

/* For restoring another user's runs. What a user loads and where their job mirrors to decide what
 * that user runs and writes, so the operators' group may not do this. Holds are kept by the
 * caller's uid, so that may change only before there is any. */
static int serve_become(struct session *session, struct exchange *exchange, struct error *err)
{
	struct caller *caller = &session->caller;
	const char *owner;
	uid_t uid;
	int rc = exchange_unpack(exchange, err, "{s:s}", "owner", &owner);
	if (rc < 0 || (rc = user_find(owner, &uid, err)) < 0)
		return rc;
	bool is_trusted = caller->uid == 0 || caller->uid == session->service->self.uid;
	if (uid != caller->uid && !is_trusted)
		return error_set(err, ERROR_DENIED,
				 "only root and the daemon's own user may restore the runs of %s",
				 owner);
	if (session->requests > 1)
		return error_set(err, ERROR_INVALID, "\"become\" must come right after \"hello\"");
	caller->is_restoring = is_trusted;
	caller->is_operator &= uid == caller->uid;
	caller->uid = uid;
	exchange->reply = json_object();
	return 0;
}

static int serve_status(struct session *session, struct exchange *exchange, struct error *err)
{
	uid_t scope;
	int rc = session_name_scope(session, exchange, &scope, err);
	if (rc == 0)
		rc = describe_status(session->service, &session->caller, scope, &exchange->reply,
				     err);
	json_object_set_new(exchange->reply, "connections",
			    json_integer((json_int_t)exchange->connections));
	return rc;
}

static int serve_stop(struct session *session, struct exchange *exchange, struct error *err)
{
	if (!session->caller.is_operator)
		return error_set(err, ERROR_DENIED,
				 "only root, operators and the daemon's own user may stop it");
	exchange->stops = true;
	exchange->reply = json_object();
	return 0;
}

static const struct handler daemon_handlers[] = {
	{ "hello", serve_hello },
	{ "become", serve_become },
	{ "status", serve_status },
	{ "stop", serve_stop },
	{ 0 },
};

static int dispatch(struct session *session, struct exchange *exchange, struct error *err)
{
	exchange->request = json_loadb(buffer_text(&exchange->text), exchange->text.size, 0, NULL);
	const char *op = json_string_value(json_object_get(exchange->request, "op"));
	exchange->closes = !op || !(session->greeted || strcmp(op, "hello") == 0);
	if (exchange->closes)
		return error_set(
			err, -EPROTO,
			"a request is a JSON object with an \"op\", and the first is \"hello\"");

	const struct handler *const tables[] = { transfer_handlers, record_handlers, run_handlers,
						 mirror_handlers, daemon_handlers };
	for (size_t i = 0; i < sizeof(tables) / sizeof(const struct handler *); i++)
		for (const struct handler *handler = tables[i]; handler->op; handler++)
			if (strcmp(op, handler->op) == 0)
				return handler->serve(session, exchange, err);
	return error_set(err, ERROR_UNSUPPORTED, "this ckptd %s has no request \"%s\"; upgrade it",
			 PACKAGE_VERSION, op);
}

void session_serve(struct session *session, struct exchange *exchange)
{
	struct error err;
	if (dispatch(session, exchange, &err) < 0 || encode_reply(exchange, &err) < 0)
		exchange_fail(exchange, &err);
	session->requests++;

	/* Here and not on the event loop, as they can be large. */
	json_decref(exchange->reply);
	exchange->reply = NULL;
	buffer_free(&exchange->body);
}
