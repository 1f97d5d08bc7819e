/* Frames and requests, sent to a whole daemon that runs in this process, on a store and a socket
 * of its own. Each piece of an input is a line of JSON and a body, and gets its header here; one
 * that begins otherwise is sent as it is, and is the last. Every input starts from an empty store,
 * and one that stops the daemon starts the next. */
#include "daemon/server/server.h"
#include "proto/chunk_entry.h"
#include "proto/field.h"
#include "proto/thread.h"
#include "tests/fuzz/scratch.h"
#include "tests/fuzz/target.h"
#include "tests/fuzz/wire.h"

#include <poll.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define HELLO "{\"op\":\"hello\",\"version\":1}"
#define REQUESTS_MAX 16
#define REQUEST(op, fields) PIECE_MARK "{\"op\":\"" op "\"" fields "}\n"
#define OF_RUN(op, fields) REQUEST(op, ",\"run\":\"r\"" fields)
#define UUID "\"01234567-89ab-cdef-0123-456789abcde"
#define TENSOR_BYTES 64
#define QUERY_PATIENCE_MS 1000 /* a longer one would only be fuzzing SQLite */

static struct sockaddr_un address;
static struct config config;
static struct service service;
static struct listeners listeners;
static pthread_t server;
static atomic_bool stopped;

static int connect_to_daemon(void)
{
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	REQUIRE(TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, sizeof(address))) == 0);
	return fd;
}

/* NULL if the connection has ended, or if nothing comes in time; -1 waits for ever. */
static json_t *receive_reply(int fd, int patience_ms)
{
	struct error err;

	if (TEMP_FAILURE_RETRY(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, patience_ms)) == 0)
		return NULL;

	/* A sanitizer's report in a query's process shows here as the lack of an answer. */
	json_t *reply = wire_receive(fd);
	if (reply && described(frame_error_decode(reply, &err), &err) < 0)
		REQUIRE_THAT(!strstr(err.message, "ended without an answer") || err.code != -EIO,
			     "%s", err.message);
	return reply;
}

static json_t *ask(int fd, const char *text)
{
	wire_send(fd, cursor_over(text, strlen(text)));

	json_t *reply = receive_reply(fd, -1);
	REQUIRE(reply);
	return reply;
}

static void *serve(void *unused)
{
	struct buffer stoppers = { 0 };
	sigset_t no_signals;
	struct error err;

	sigemptyset(&no_signals);
	REQUIRE(server_run(&service, &listeners, &no_signals, &stoppers, &err) == 0);
	listeners_close(&listeners);
	service_close(&service);
	stopped = true;
	server_answer_stoppers(&stoppers);
	return unused;
}

static int open_connection(void)
{
	int fd = connect_to_daemon();

	json_decref(ask(fd, HELLO));
	return fd;
}

static void stop_daemon(void)
{
	json_decref(ask(open_connection(), "{\"op\":\"stop\"}"));
	pthread_join(server, NULL);
}

static void start_daemon(void)
{
	struct error err;

	stopped = false;
	listeners = (struct listeners){ 0 };
	REQUIRE_THAT(service_open(&service, &config, 0, &err) == 0 &&
			     listeners_add(&listeners, address.sun_path, 0600, &err) == 0 &&
			     service_start(&service, &err) == 0,
		     "%s", err.message);
	REQUIRE(thread_start(&server, serve, NULL) == 0);
}

static void start_first_daemon(void)
{
	config_init(&config);
	config.store = strdup(scratch_path("served"));
	config.workers = 1;
	config.staging_bytes = config.max_size_bytes = 64 * MIB;
	config.background_idle = false;
	config.allow_network_store = true;
	address = wire_address();

	/* OpenSSL starts here, so that at the exit it ends after the daemon's threads. */
	digest_of("", 0);
	start_daemon();
	REQUIRE(atexit(stop_daemon) == 0);
}

static bool mentions(struct cursor piece, const char *word)
{
	return piece.left > 0 && memmem(piece.at, piece.left, word, strlen(word));
}

/* Gives whether to go on. A query is given up by leaving, and then nothing more may be on its way:
 * a stop behind it would come at no known time. */
static bool send_piece(int fd, struct cursor piece)
{
	int patience_ms = mentions(piece, "sql") ? QUERY_PATIENCE_MS : -1;

	if (piece.left == 0 || (mentions(piece, "sql") && mentions(piece, "stop")))
		return true;

	bool framed = wire_send(fd, piece);
	if (!framed)
		shutdown(fd, SHUT_WR);
	for (json_t *reply; (reply = receive_reply(fd, patience_ms));) {
		json_decref(reply);
		if (framed)
			return !stopped;
	}
	return false;
}

/* Whatever was asked, nothing is damaged, and all can be listed and removed. */
static void check_and_empty_store(void)
{
	int fd = open_connection();
	json_t *runs = ask(fd, "{\"op\":\"runs\"}"), *run;
	size_t index;

	REQUIRE(json_is_array(json_object_get(runs, "items")));
	json_array_foreach(json_object_get(runs, "items"), index, run)
		for (int removing = 0; removing < 2; removing++) {
			json_t *order = json_pack("{s:s,s:s,s:s,s:b}", "op",
						  removing ? "remove_run" : "verify", "run",
						  field_text(run, "run"), "owner",
						  field_text(run, "owner"), "force", true);
			char *text = json_dumps(order, 0);
			json_t *reply = ask(fd, text), *failure = json_object_get(reply, "error");

			/* A save that outlives its connection is removed after the next input. */
			REQUIRE_THAT(!failure || field_integer(failure, "code") == EBUSY, "%s",
				     field_text(failure, "message"));
			REQUIRE(json_array_size(json_object_get(reply, "damaged")) == 0);
			json_decref(reply);
			json_decref(order);
			free(text);
		}
	json_decref(runs);
	close(fd);
}

static void run(const uint8_t *bytes, size_t size)
{
	struct cursor in = cursor_over(bytes, size);

	if (!config.store)
		start_first_daemon();

	int fd = connect_to_daemon();
	for (int i = 0; i < REQUESTS_MAX && in.left > 0 && send_piece(fd, piece_next(&in)); i++)
		continue;
	close(fd);
	if (stopped) {
		pthread_join(server, NULL);
		start_daemon();
	}
	check_and_empty_store();
}

static void put_save(struct buffer *out, int step, const char *fields)
{
	struct blob blob = { "float32", 4, TENSOR_BYTES, "w", 0 };
	struct layout layout = { .blob_count = 1, .blobs = &blob };
	struct node *tensor =
		node_new_tensor(&layout.arena, "float32", 4, 1, &(uint64_t){ TENSOR_BYTES / 4 }, 1);
	struct error err;

	tensor_lay_out(tensor->tensor, 0, 0);
	layout.root = node_new(&layout.arena, NODE_DICT);
	node_append(layout.root, node_new_string(&layout.arena, "w"), tensor);
	buffer_printf(out,
		      REQUEST("save",
			      ",\"writer\":\"a\",\"checkpoint\":{\"run\":\"r\",\"uuid\":" UUID
			      "%d\",\"step\":%d%s}"),
		      step, step, fields);
	REQUIRE(layout_encode(&layout, out, &err) == 0);
	buffer_printf(out, REQUEST("window", ",\"size\":%d"), TENSOR_BYTES);
	buffer_printf(out,
		      REQUEST("data", ",\"filled\":%d,\"last\":true") "%0*d" REQUEST("wait", ""),
		      TENSOR_BYTES, TENSOR_BYTES, step);
	arena_free(&layout.arena);
}

static struct buffer conversation(const char *fields, const char *requests)
{
	struct buffer out = { 0 };

	buffer_printf(&out, HELLO);
	put_save(&out, 1, fields);
	buffer_printf(&out, "%s", requests);
	return out;
}

static void seed_reads(void)
{
	struct chunk_entry entry = { .plain_bytes = TENSOR_BYTES,
				     .record_bytes = 1 + TENSOR_BYTES };
	struct buffer out =
		conversation("", OF_RUN("open", ",\"which\":\"latest\",\"unthinned\":true")
					 REQUEST("layout", ",\"rank\":0") REQUEST("usage", "")
						 REQUEST("read", ",\"window\":99"));

	buffer_u64(&out, 8);
	buffer_u64(&out, 16);
	buffer_printf(&out, REQUEST("window", ",\"size\":16"));
	buffer_printf(&out, REQUEST("more", ",\"consumed\":0") REQUEST("chunks", ",\"first\":0")
				    REQUEST("records", ",\"first\":0,\"count\":1"));
	buffer_put(&out, &entry, sizeof(entry));
	buffer_printf(&out, REQUEST("decode", ",\"count\":1,\"window\":false"));
	buffer_put(&out, &entry, sizeof(entry));
	buffer_printf(&out, "%c%0*d", 0, TENSOR_BYTES, 1);
	seed_take(&out);
}

/* A copy, a rollback, an import and a restart. */
static void seed_lineages(void)
{
	struct buffer out = conversation(
		",\"id\":5,\"nan_count\":0,\"lineage\":{\"parent\":2,\"cuts\":[[2,0,5]]},"
		"\"origin\":{\"script\":\"/a/b\",\"digest\":\"1\",\"folder\":\"/a\",\"job\":\"7\"}",
		REQUEST("job", ",\"job\":\"7\",\"note\":true"));
	put_save(&out, 4,
		 ",\"origin\":{\"folder\":\"/a\",\"by_folder\":true},\"continues\":{\"restored\":"
		 "{\"id\":2,\"step\":0,\"lineage\":{\"cuts\":[[0,0,2]]}},\"elsewhere\":{\"id\":4,"
		 "\"step\":9,\"time\":1.5},\"first_id\":0,\"last_id\":0,\"unknown\":false}");
	put_save(&out, 2, ",\"continues\":{\"files_time\":1.5}");
	seed_take(&out);

	out = conversation(",\"meta\":{\"best_step\":\"1\"}", "");
	put_save(&out, 0, ",\"continues\":{\"restart\":true,\"adopt\":true}");
	buffer_printf(&out, OF_RUN("open", ",\"which\":\"best\"") OF_RUN("list", ""));
	seed_take(&out);
}

static void seed(void)
{
	struct buffer out = conversation(
		",\"id\":3,\"after_id\":2,\"time\":1.5,\"host\":\"h\",\"tags\":[\"t\"],"
		"\"metrics\":{\"loss\":\"nan\"},\"meta\":{\"a\":\"b\"},\"thinned_by\":[\"x\"]",
		OF_RUN("tag", ",\"which\":\"t\",\"tag\":\"t\",\"delete\":true")
			OF_RUN("list", ",\"after\":0,\"sizes\":true,\"settle\":true")
				OF_RUN("remove", ",\"which\":\"id:3\",\"force\":true"));
	seed_take(&out);

	out = conversation(",\"rank\":1,\"ranks\":2",
			   OF_RUN("next_id", "") REQUEST("status", "") OF_RUN(
				   "complete", ",\"id\":1,\"nan\":true,\"uuid\":" UUID "1\""));
	seed_take(&out);

	out = conversation(",\"policy\":{\"keep_daily\":2,\"thin\":[{\"glob\":\"w\",\"keep\":1}]}",
			   "");
	put_save(&out, 2, "");
	buffer_printf(&out,
		      OF_RUN("compact", ",\"all\":true") OF_RUN("policy", ",\"policy\":null")
			      OF_RUN("prune", ",\"policy\":{\"keep_last\":1},\"dry_run\":false")
				      REQUEST("gc", ""));
	seed_take(&out);

	out = conversation(",\"tags\":[\"t\"],\"metrics\":{\"loss\":1.5}",
			   REQUEST("sql", ",\"query\":\"SELECT *, 1e999, x'ff' FROM checkpoints, "
					  "metrics, tags, runs LIMIT 2\""));
	seed_take(&out);

	out = conversation("", REQUEST("stop", ""));
	seed_take(&out);

	seed_literal(HELLO REQUEST("sql", ",\"query\":\"DELETE FROM runs; PRAGMA x\""));
	seed_reads();
	seed_lineages();
	seed_literal(HELLO REQUEST("reserve", ",\"size\":4096") REQUEST("window", ",\"size\":4096")
			     REQUEST("runs", ",\"after\":0,\"owner\":\"*\""));
	seed_literal("CKPT\x1a\0\0\0\1\0\0\0" HELLO "x");
}

const struct target frame_target = { "frame", seed, run };
