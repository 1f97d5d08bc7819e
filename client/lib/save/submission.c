/* Sends a stream through a channel's window, and sends it again if the daemon dies. */
#include "client/lib/save/submission.h"

#include "client/lib/core/process.h"
#include "proto/field.h"
#include "proto/limits.h"
#include "proto/quantity.h"

#include <string.h>
#include <sys/param.h>

#define PIECE_BYTES_MAX (32 * MIB)
#define RING_PIECES 4

#define WINDOW_GRAIN_BYTES (64 * KIB)
#define SLACK_DIVISOR 128
#define FINISH_PATIENCE_MS 1000

struct attempt {
	struct submission *submission;
	struct channel *channel;
	const struct save_input *input;
	struct deadline deadline;
};

int submission_open(struct submission *submission, const json_t *description,
		    const struct layout *layout, struct error *err)
{
	*submission = (struct submission){
		.description = json_deep_copy(description),
		.stream_bytes = layout->stream_bytes,
	};
	if (!submission->description)
		return error_memory(err);
	return layout_encode(layout, &submission->layout, err);
}

void submission_close(struct submission *submission)
{
	json_decref(submission->description);
	json_decref(submission->result);
	buffer_free(&submission->layout);
	buffer_free(&submission->late.spans);
}

uint64_t submission_window_bytes(uint64_t stream_bytes, uint64_t limit_bytes)
{
	uint64_t roomy = stream_bytes + stream_bytes / SLACK_DIVISOR + WINDOW_GRAIN_BYTES;
	return MIN(roundup(roomy, WINDOW_GRAIN_BYTES), limit_bytes);
}

/* Attaches a window of the size that the daemon's `reply` grants. */
static int window_accept(const struct attempt *attempt, const json_t *reply, struct error *err)
{
	struct submission *submission = attempt->submission;
	struct channel *channel = attempt->channel;
	uint64_t size_bytes = MAX(field_integer(reply, "window"), 0);
	if (size_bytes < MIN(submission->stream_bytes, WINDOW_BYTES_MIN))
		return error_set(err, -EPROTO, "the daemon granted too small a window");
	if (size_bytes > MAX(channel->most_asked_bytes, WINDOW_BYTES_MIN))
		return error_set(err, -EPROTO, "the daemon granted a larger window than was asked");

	if (size_bytes != channel->window.size_bytes) {
		/* During a resend, the window that is being replaced has the only copy of the
		 * stream. */
		if (submission->resending && !submission->original.bytes) {
			submission->original = channel->window;
			channel->window = (struct window){ 0 };
		}
		channel->lent = false;
	}
	return channel_attach(channel, size_bytes, attempt->deadline, err);
}

/* Gets a window that holds the whole stream if the daemon and the limit allow, and else a smaller
 * one, which serves as a ring. The window of the last save is kept if it is large enough. */
static int window_reserve(const struct attempt *attempt, struct error *err)
{
	const struct submission *submission = attempt->submission;
	struct channel *channel = attempt->channel;
	if (channel->lent && !submission->resending) {
		window_close(&channel->window);
		channel->attached = channel->lent = false;
	}

	uint64_t wanted = channel->window.size_bytes;
	if (wanted == 0 || wanted < MIN(submission->stream_bytes, submission->limit_bytes))
		wanted = submission_window_bytes(submission->stream_bytes, submission->limit_bytes);
	else if (channel->attached)
		return 0;

	channel->most_asked_bytes = MAX(channel->most_asked_bytes, wanted);
	json_t *reply, *json = json_pack("{s:s, s:I}", "op", "reserve", "size", (json_int_t)wanted);
	int rc = connection_call(channel->connection, (struct request){ .json = json },
				 attempt->deadline, &reply, NULL, err);
	if (rc < 0)
		return rc;
	if (submission->whole &&
	    field_integer(reply, "window") < (long long)submission->stream_bytes)
		rc = error_set(err, -EAGAIN,
			       "the daemon's staging has no room for the whole state");
	else
		rc = window_accept(attempt, reply, err);
	json_decref(reply);
	return rc;
}

int submission_warm(struct channel *channel, uint64_t stream_bytes, uint64_t limit_bytes,
		    struct deadline deadline, struct error *err)
{
	struct submission sizes = { .stream_bytes = stream_bytes, .limit_bytes = limit_bytes };
	int rc = channel_connect(channel, deadline, err);
	return rc < 0 ? rc
		      : window_reserve(&(struct attempt){ &sizes, channel, NULL, deadline }, err);
}

void submission_finish(struct channel *channel)
{
	if (channel->attached && channel->window.size_bytes >= KEPT_BYTES_MIN &&
	    connection_is_usable(channel->connection))
		connection_call(channel->connection,
				(struct request){ .json = json_pack("{s:s, s:i}", "op", "reserve",
								    "size", 0) },
				deadline_in(FINISH_PATIENCE_MS), NULL, NULL, &(struct error){ 0 });
}

static int request_save(const struct attempt *attempt, json_t **reply, struct error *err)
{
	struct submission *submission = attempt->submission;
	struct uuid token;
	int rc = process_token(&token);
	if (rc < 0)
		return error_errno(err, rc, "get random bytes");

	const char *shared = json_string_value(json_object_get(submission->description, "writer"));
	const char *writer = shared ? shared : token.text;
	struct request request = {
		.json = json_pack("{s:s, s:O, s:s*, s:I, s:b}", "op", "save", "checkpoint",
				  submission->description, "writer",
				  submission->guest ? NULL : writer, "window",
				  (json_int_t)attempt->channel->window.size_bytes, "whole",
				  submission->whole),
		.body = submission->layout.data,
		.body_bytes = submission->layout.size,
	};
	return connection_call(attempt->channel->connection, request, attempt->deadline, reply,
			       NULL, err);
}

static int begin(const struct attempt *attempt, json_t **reply, struct error *err)
{
	struct submission *submission = attempt->submission;
	int rc = request_save(attempt, reply, err);

	/* The run has a writer, but that may be this very process, so ask again under its name. */
	if (rc == ERROR_BUSY && submission->guest) {
		submission->guest = false;
		rc = request_save(attempt, reply, err);
	}
	if (rc < 0)
		return rc;
	if (json_object_set(submission->description, "id", json_object_get(*reply, "id")) < 0 ||
	    json_object_set(submission->description, "step", json_object_get(*reply, "step")) < 0)
		return error_set(err, -EPROTO, "the daemon gave the save no id or step");

	/* A resend repeats the lineage given now, since later saves may have overtaken it by then.
	 */
	json_t *lineage = json_object_get(*reply, "lineage");
	if (lineage && json_object_set(submission->description, "lineage", lineage) < 0)
		return error_memory(err);
	return 0;
}

/* A stream that fits a shared window goes as one piece, so that the daemon does not compete for
 * cores while the trainer waits for the copy. Otherwise the daemon works on one piece while the
 * next is filled. */
static uint64_t piece_bytes(const struct attempt *attempt)
{
	const struct window *window = &attempt->channel->window;
	uint64_t total = attempt->submission->stream_bytes;
	if (total <= WINDOW_BYTES_MIN && total <= window->size_bytes)
		return total;
	if (total <= window->size_bytes && window->shared && !attempt->input->one_shot)
		return total;
	return MIN(window->size_bytes / RING_PIECES, PIECE_BYTES_MAX) / KIB * KIB;
}

/* Hands over [from, filled), and returns once there is room up to `next`. */
static int send_piece(const struct attempt *attempt, const uint8_t *bytes, uint64_t from,
		      uint64_t filled, uint64_t next, struct error *err)
{
	struct channel *channel = attempt->channel;
	uint64_t need = next - MIN(next, channel->window.size_bytes);
	bool last = filled == attempt->submission->stream_bytes;
	struct request request = {
		.json = json_pack("{s:s, s:I, s:I, s:b}", "op", "data", "filled",
				  (json_int_t)filled, "need", (json_int_t)(last ? 0 : need), "last",
				  last),
		.body = bytes,
		.body_bytes = channel->window.shared ? 0 : filled - from,
	};
	channel->lent |= last;
	return connection_call(channel->connection, request, attempt->deadline, NULL, NULL, err);
}

static int send_stream(const struct attempt *attempt, struct error *err)
{
	const struct save_input *input = attempt->input;
	struct window *window = &attempt->channel->window;
	uint64_t total = attempt->submission->stream_bytes, piece = piece_bytes(attempt), from = 0;
	window_pin(window, input->device_pointer);
	if (input->fill_early && piece == total && window->shared) {
		struct late_copy *late = &attempt->submission->late;
		late->window = window->bytes;
		int rc = input->fill_early(input->context, late, err);
		return rc < 0 || late->spans.size ? rc
						  : send_piece(attempt, NULL, 0, total, total, err);
	}

	do {
		uint64_t at = from ? from % window->size_bytes : 0;
		uint64_t size = MIN(MIN(piece, total - from), window->size_bytes - at);
		uint8_t *bytes = size ? window->bytes + at : NULL;
		int rc = size ? input->fill(input->context, from, bytes, size, err) : 0;
		if (rc == 0 && from + size == total && input->confirm)
			rc = input->confirm(input->context, err);
		if (rc == 0 && deadline_passed(attempt->deadline))
			rc = error_set(err, ERROR_TIMEOUT, "timed out after copying %s of %s",
				       size_text(from + size).text, size_text(total).text);
		if (rc == 0)
			rc = send_piece(attempt, bytes, from, from + size,
					MIN(from + size + piece, total), err);
		if (rc < 0)
			return rc;
		from += size;
		if (input->progress.report)
			input->progress.report(input->progress.context, from, total);
	} while (from < total);
	return 0;
}

static int request_wait(const struct attempt *attempt, struct error *err)
{
	struct channel *channel = attempt->channel;
	struct request request = { .json = json_pack("{s:s}", "op", "wait") };
	int rc = connection_call(channel->connection, request, attempt->deadline,
				 &attempt->submission->result, NULL, err);
	if (rc == 0 || connection_is_usable(channel->connection))
		channel->lent = false;
	return rc;
}

static int send_part(void *context, struct error *err)
{
	const struct attempt *attempt = context;
	struct submission *submission = attempt->submission;
	struct channel *channel = attempt->channel;
	json_t *reply = NULL;
	int rc = window_reserve(attempt, err);
	if (rc == 0)
		rc = begin(attempt, &reply, err);

	/* A resend may find that the last daemon had committed the part before it died. */
	if (rc == 0 && !json_is_true(json_object_get(reply, "durable"))) {
		rc = window_accept(attempt, reply, err);
		if (rc == 0)
			rc = send_stream(attempt, err);
		if (rc == 0 && !submission->resending)
			submission->retained =
				submission->stream_bytes <= channel->window.size_bytes;
		if (rc < 0)
			channel_disconnect(channel);
	}
	json_decref(reply);
	return rc == 0 && attempt->input->one_shot ? request_wait(attempt, err) : rc;
}

int submission_stage(struct submission *submission, struct channel *channel,
		     const struct save_input *input, struct deadline deadline, struct error *err)
{
	struct attempt attempt = { submission, channel, input, deadline };
	return channel_retry(channel, send_part, &attempt, deadline, err);
}

static int refill(void *context, uint64_t offset, uint8_t *out, uint64_t size, struct error *err)
{
	const struct submission *submission = context;
	if (!submission->retained)
		return error_set(
			err, -EIO,
			"the daemon ended before it was durable, and a state that is larger "
			"than its staging cannot be sent again; save again");

	/* With the same window, the bytes are where they belong already. */
	const struct window *original = &submission->original;
	if (original->bytes)
		memcpy(out, original->bytes + offset, size);
	return 0;
}

/* Finishes the staging of a part that has a late copy. */
static int send_late(const struct attempt *attempt, struct error *err)
{
	struct submission *submission = attempt->submission;
	uint64_t changed_at, total = submission->stream_bytes;
	int rc = late_copy_run(&submission->late, &changed_at, err);
	if (rc == 0)
		return send_piece(attempt, NULL, 0, total, total, err);
	struct layout layout = { 0 };
	if (rc == -ESTALE && layout_decode(submission->layout.data, submission->layout.size, false,
					   &layout, &(struct error){ 0 }) == 0)
		error_format_prefix(err, "tensor \"%s\"",
				    blob_name(&layout, layout_blob_at(&layout, changed_at)).key);
	layout_free(&layout);
	channel_disconnect(attempt->channel);
	return rc;
}

int submission_await(struct submission *submission, struct channel *channel, struct error *err)
{
	struct attempt first = { submission, channel, NULL, DEADLINE_NEVER };
	int rc = submission->late.spans.size ? send_late(&first, err) : 0;
	if (rc == 0)
		rc = request_wait(&first, err);
	if (rc != ERROR_DISCONNECTED)
		return rc;

	struct save_input resend = { .fill = refill, .context = submission, .one_shot = true };
	submission->whole = false;
	submission->resending = channel->background = true;
	rc = submission_stage(submission, channel, &resend, DEADLINE_NEVER, err);
	submission->resending = channel->background = false;
	window_close(&submission->original);
	return rc;
}
