/* Either end of the protocol, on a socket in the scratch folder. */
#pragma once

#include "proto/cursor.h"

#include <jansson.h>
#include <sys/un.h>

struct sockaddr_un wire_address(void);

/* A piece that begins as JSON is a line of that and a body, and gets its header when it is sent. */
bool wire_is_framed(struct cursor piece);
struct cursor wire_take_line(struct cursor *piece);

/* Any other is sent as it is. Gives whether it was framed. */
bool wire_send(int fd, struct cursor piece);

/* NULL if the connection has ended. Anything else has to be one whole frame with an object. */
json_t *wire_receive(int fd);
