#include "tests/fuzz/wire.h"
#include "proto/frame.h"
#include "proto/limits.h"
#include "tests/fuzz/scratch.h"
#include "tests/fuzz/target.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct sockaddr_un wire_address(void)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	(void)snprintf(address.sun_path, sizeof(address.sun_path), "%s", scratch_path("socket"));
	return address;
}

bool wire_is_framed(struct cursor piece)
{
	return piece.left > 0 && *piece.at == '{';
}

struct cursor wire_take_line(struct cursor *piece)
{
	const uint8_t *newline = memchr(piece->at, '\n', piece->left);
	size_t size = newline ? (size_t)(newline - piece->at) + 1 : piece->left;

	return cursor_over(cursor_take(piece, size), size);
}

/* False once the other end has closed the connection. */
static bool transfer(int fd, const void *bytes, size_t size, bool sending)
{
	for (size_t done = 0; done < size;) {
		char *at = (char *)bytes + done;
		ssize_t moved = TEMP_FAILURE_RETRY(sending ? send(fd, at, size - done, MSG_NOSIGNAL)
							   : recv(fd, at, size - done, 0));
		if (moved <= 0)
			return false;
		done += (size_t)moved;
	}
	return true;
}

bool wire_send(int fd, struct cursor piece)
{
	struct buffer frame = { 0 };
	struct cursor body = piece;

	if (wire_is_framed(piece)) {
		struct cursor text = wire_take_line(&body);

		frame_header_encode(
			(struct frame_header){ (uint32_t)text.left, (uint32_t)body.left },
			buffer_extend(&frame, FRAME_HEADER_BYTES));
	}
	buffer_put(&frame, piece.at, piece.left);
	transfer(fd, frame.data, frame.size, true);
	buffer_free(&frame);
	return wire_is_framed(piece);
}

json_t *wire_receive(int fd)
{
	uint8_t head[FRAME_HEADER_BYTES];
	struct frame_header header;
	struct error err;

	if (!transfer(fd, head, sizeof(head), false))
		return NULL;
	REQUIRE(frame_header_decode(head, REPLY_JSON_BYTES_MAX, &header, &err) == 0);

	char *rest = malloc((size_t)header.json_bytes + header.body_bytes);
	REQUIRE(transfer(fd, rest, (size_t)header.json_bytes + header.body_bytes, false));

	json_t *json = json_loadb(rest, header.json_bytes, JSON_ALLOW_NUL, NULL);
	REQUIRE(json_is_object(json));
	free(rest);
	return json;
}
