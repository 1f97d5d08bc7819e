/* The daemon's replies, as libckpt's public calls meet them. A thread on a socket of this program's
 * own plays the daemon.
 *
 * An input's first piece is a letter for what to call. Each further piece answers one request: it
 * is a line of JSON and a body, and gets its header here. One that begins otherwise is sent as it
 * is, and ends its connection. A handshake is answered soundly, unless the letter is 'h'. */
#include "client/include/ckpt.h"
#include "proto/field.h"
#include "proto/layout.h"
#include "proto/limits.h"
#include "proto/thread.h"
#include "tests/fuzz/target.h"
#include "tests/fuzz/wire.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define ARRAY_BYTES_MAX 4096
#define READS_MAX 8
#define ROW_BYTES 100 /* a buffer for fewer has slack, which hides a read past its end */

/* That get replies of the input; a client sleeps before it makes more. */
#define CONNECTIONS_MAX 2

#define REPLY(fields) PIECE_MARK "{" fields "}\n"
#define CHECKPOINT(ranks, parts)                                                                   \
	"{\"run\":\"r\",\"id\":1,\"step\":5,\"uid\":0,\"uuid\":\"u\",\"time\":1.5,\"tags\":["      \
	"\"t\"],"                                                                                  \
	"\"metrics\":{\"loss\":\"nan\"},\"complete\":true,\"ranks\":" ranks ",\"parts\":[" parts   \
	"]}"

static struct sockaddr_un address;
static pthread_mutex_t script_lock = PTHREAD_MUTEX_INITIALIZER;
static struct cursor script;
static bool scripts_handshake;
static int connection_count;

/* A client takes tens of MiB if its daemon grants them, which would only slow the fuzzer. */
static bool grants_much(struct cursor piece)
{
	if (!wire_is_framed(piece))
		return memmem(piece.at, piece.left, "window", 6);

	struct cursor text = wire_take_line(&piece);
	json_t *reply = json_loadb((const char *)text.at, text.left, JSON_ALLOW_NUL, NULL);
	bool much = field_integer(reply, "window") > (json_int_t)MIB;
	json_decref(reply);
	return much;
}

static void reply_next(const json_t *request, struct buffer *out)
{
	struct cursor piece = { 0 };

	pthread_mutex_lock(&script_lock);
	bool is_hello = strcmp(field_text(request, "op"), "hello") == 0;
	if (is_hello && ++connection_count > CONNECTIONS_MAX)
		script.left = 0;
	if (is_hello && !scripts_handshake)
		buffer_printf(out, "{\"version\":1}");
	else if ((piece = piece_next(&script)).left == 0 || grants_much(piece))
		buffer_printf(out, "{\"error\":{\"code\":%d,\"message\":\"no more\"}}", EIO);
	else
		buffer_put(out, piece.at, piece.left);
	pthread_mutex_unlock(&script_lock);
}

static void converse(int fd)
{
	bool open = true;

	for (json_t *request; open && (request = wire_receive(fd)); json_decref(request)) {
		struct buffer reply = { 0 };

		reply_next(request, &reply);
		open = wire_send(fd, cursor_over(reply.data, reply.size));
		buffer_free(&reply);
	}
	close(fd);
}

/* The calls below hold one connection at a time. */
static void *serve(void *listener)
{
	for (int fd; (fd = (int)TEMP_FAILURE_RETRY(accept(*(int *)listener, NULL, NULL))) >= 0;)
		converse(fd);
	return NULL;
}

static void listen_once(void)
{
	static int listener;
	pthread_t thread;

	if (address.sun_family)
		return;
	address = wire_address();
	listener = socket(AF_UNIX, SOCK_STREAM, 0);
	REQUIRE(bind(listener, (struct sockaddr *)&address, sizeof(address)) == 0 &&
		listen(listener, 8) == 0 && thread_start(&thread, serve, &listener) == 0);
	pthread_detach(thread);
}

/* The daemon's code may be any, but a failure is never without words. */
static bool succeeded(int rc)
{
	REQUIRE_THAT(rc == 0 || (rc < 0 && *ckpt_last_error()), "%d", rc);
	return rc == 0;
}

static void check_info(const struct ckpt_info *info)
{
	json_t *json = json_loads(info->json, JSON_ALLOW_NUL, NULL);

	REQUIRE(info->uuid && field_integer(json, "id") == info->id);
	for (size_t i = 0; i < info->tag_count; i++)
		REQUIRE(info->tags[i]);
	for (size_t i = 0; i < info->metric_count; i++)
		REQUIRE(info->metrics[i].name);
	json_decref(json);
}

static void call_list(ckpt_client *client)
{
	ckpt_list *list;

	if (!succeeded(ckpt_list_open(client, "r", &list)))
		return;
	for (size_t i = 0; i < ckpt_list_count(list); i++)
		check_info(ckpt_list_get(list, i));
	ckpt_list_close(list);
}

/* The array has no byte to spare, so that ASan sees any write past it. */
static void read_tensor(ckpt_checkpoint *checkpoint, const ckpt_node *node,
			const struct ckpt_node_info *info)
{
	uint64_t size = tensor_bytes(&(struct tensor){ .element_size = info->element_size,
						       .dims = info->dims,
						       .shape = (uint64_t *)info->shape });
	if (size > ARRAY_BYTES_MAX)
		return;

	struct ckpt_tensor array = { sizeof(array), info->dtype, info->element_size,
				     info->dims,    info->shape, .data = malloc(size) };
	succeeded(ckpt_read_many(checkpoint, &node, &array, 1));
	free(array.data);
}

static void read_below(ckpt_checkpoint *checkpoint, const ckpt_node *node, int *reads_left)
{
	for (struct ckpt_node_info info = { .size = sizeof(info) }; node; node = info.next) {
		ckpt_describe(checkpoint, node, &info);
		if (info.kind == CKPT_TENSOR && (*reads_left)-- > 0)
			read_tensor(checkpoint, node, &info);
		read_below(checkpoint, info.first, reads_left);
	}
}

static void call_open(ckpt_client *client, bool as_rank)
{
	struct ckpt_open_options options = { sizeof(options), .partial = as_rank,
					     .ranks = as_rank ? 2 : 0 };
	ckpt_checkpoint *checkpoint;
	const ckpt_node *root;

	if (!succeeded(ckpt_open(client, "r", NULL, &options, &checkpoint)))
		return;
	check_info(ckpt_checkpoint_info(checkpoint));
	if (succeeded(ckpt_find(checkpoint, NULL, &root)))
		read_below(checkpoint, root, &(int){ READS_MAX });
	ckpt_close(checkpoint);
}

static void call_save(ckpt_client *client)
{
	uint8_t bytes[64] = { 0 };
	struct ckpt_tensor array = { sizeof(array), "uint8", .dims = 1,
				     .shape = &(int64_t){ sizeof(bytes) }, .data = bytes };
	ckpt_state *state = ckpt_state_new();
	ckpt_save *save;

	ckpt_add_tensor(state, NULL, "w", &array);
	if (succeeded(ckpt_save_start(client, "r", CKPT_NEXT_STEP, state, NULL, &save))) {
		succeeded(ckpt_save_wait(save, CKPT_FOREVER));
		ckpt_save_free(save);
	}
	ckpt_state_free(state);
}

static void call(ckpt_client *client, uint8_t letter)
{
	struct ckpt_proposal proposal = { .size = sizeof(proposal) };

	if (letter == 'o' || letter == 'r')
		call_open(client, letter == 'r');
	else if (letter == 's')
		call_save(client);
	else if (letter == 'p')
		succeeded(ckpt_propose(client, "r", CKPT_FOREVER, &proposal));
	else
		call_list(client);
}

static void script_set(struct cursor pieces, uint8_t letter)
{
	pthread_mutex_lock(&script_lock);
	script = pieces;
	connection_count = 0;
	scripts_handshake = letter == 'h';
	pthread_mutex_unlock(&script_lock);
}

static void run(const uint8_t *bytes, size_t size)
{
	struct ckpt_client_options options = { sizeof(options), .socket = address.sun_path,
					       .copy_threads = 1 };
	struct cursor in = cursor_over(bytes, size), first = piece_next(&in);
	uint8_t letter = cursor_u8(&first);
	ckpt_client *client;

	listen_once();
	script_set(in, letter);
	REQUIRE(ckpt_client_open(&options, &client) == 0);
	call(client, letter);
	ckpt_client_close(client);
	script_set((struct cursor){ 0 }, 0);
}

static void put_layout(struct buffer *out, const struct layout *layout)
{
	struct buffer bytes = { 0 };
	struct error err;

	REQUIRE(layout_encode(layout, &bytes, &err) == 0);
	buffer_printf(out, REPLY("\"layout_bytes\":%zu"), bytes.size);
	buffer_put(out, bytes.data, bytes.size);
	for (uint32_t i = 0; i < layout->blob_count; i++)
		buffer_u64(out, 0);
	buffer_free(&bytes);
}

/* Each rank has one row of a tensor of two. */
static void seed_open(char letter, uint32_t ranks, const char *checkpoint, bool shared)
{
	struct blob blob = { "uint8", 1, ROW_BYTES, "w", 0 };
	struct layout layout = { .blob_count = 1, .blobs = &blob };
	struct node *tensor =
		node_new_tensor(&layout.arena, "uint8", 1, 2, (uint64_t[]){ ranks, ROW_BYTES }, 1);
	struct buffer out = { 0 };

	layout.root = node_new(&layout.arena, NODE_DICT);
	node_append(layout.root, node_new_string(&layout.arena, "w"), tensor);
	tensor_lay_out(tensor->tensor, 0, 0);
	tensor->tensor->pieces->shape[0] = 1;
	buffer_printf(&out, "%c" REPLY("\"checkpoint\":%s"), letter, checkpoint);
	for (uint32_t rank = 0; rank < ranks; rank++) {
		tensor->tensor->pieces->start[0] = rank;
		put_layout(&out, &layout);
	}
	for (uint32_t rank = 0; rank < ranks; rank++) {
		buffer_printf(&out, REPLY("\"window\":%d"), ROW_BYTES);
		buffer_printf(&out, REPLY("\"shared\":%s"), shared ? "true" : "false");
		buffer_printf(&out, REPLY("\"filled\":%d") "%*s", ROW_BYTES, shared ? 0 : ROW_BYTES,
			      "");
	}
	arena_free(&layout.arena);
	seed_take(&out);
}

static void seed(void)
{
	seed_open('o', 1, CHECKPOINT("1", "0"), false);
	seed_open('o', 2, CHECKPOINT("2", "0,1"), true);
	seed_open('r', 2, CHECKPOINT("2", "0,1"), true);
	seed_literal("l" REPLY("\"items\":[" CHECKPOINT("1", "0") "],\"next\":1")
			     REPLY("\"items\":[]"));
	seed_literal("s" REPLY("\"window\":64") REPLY("\"shared\":true")
			     REPLY("\"id\":1,\"step\":0,\"window\":64,\"durable\":false") REPLY("")
				     REPLY("\"checkpoint\":" CHECKPOINT("1", "0")));
	seed_literal("p" REPLY("\"id\":9223372036854775807"));
	seed_literal("h" REPLY("\"version\":1,\"features\":0")
			     REPLY("\"error\":{\"code\":3,\"message\":\"no run\"}"));
	seed_literal("l" PIECE_MARK "CKPT\2\0\0\0\1\0\0\0{}x");
}

const struct target reply_target = { "reply", seed, run };
