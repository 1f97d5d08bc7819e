#include "client/remote/s3/xml.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
	const char *entity;
	char character;
} entities[] = {
	{ "&amp;", '&' }, { "&lt;", '<' }, { "&gt;", '>' }, { "&quot;", '"' }, { "&apos;", '\'' },
};

#define ENTITY_COUNT (sizeof(entities) / sizeof(*entities))

/* Moves past `text`, and gives where it began. */
static const uint8_t *skip_past(struct cursor *in, const char *text)
{
	const uint8_t *at = in->left ? memmem(in->at, in->left, text, strlen(text)) : NULL;
	if (at)
		cursor_take(in, (size_t)(at - in->at) + strlen(text));
	return at;
}

bool xml_next(struct cursor *in, const char *name, struct cursor *contents)
{
	char tag[64];
	snprintf(tag, sizeof(tag), "<%s", name);
	do
		if (!skip_past(in, tag) || in->left == 0)
			return false;
	while (*in->at > ' ' && *in->at != '>' && *in->at != '/');

	const uint8_t *end = skip_past(in, ">");
	*contents = cursor_over(in->at, 0);
	if (!end || end[-1] == '/')
		return end != NULL;
	snprintf(tag, sizeof(tag), "</%s>", name);
	if (!(end = skip_past(in, tag)))
		return false;
	contents->left = (size_t)(end - contents->at);
	return true;
}

/* Gives the entity's length, or 0. Servers write only ASCII as numbers. */
static size_t entity_parse(const char *text, char *character)
{
	for (size_t i = 0; i < ENTITY_COUNT; i++)
		if (strncmp(text, entities[i].entity, strlen(entities[i].entity)) == 0) {
			*character = entities[i].character;
			return strlen(entities[i].entity);
		}
	if (text[1] != '#')
		return 0;
	char *end;
	long code = text[2] == 'x' ? strtol(text + 3, &end, 16) : strtol(text + 2, &end, 10);
	if (*end != ';' || code <= 0 || code > 127)
		return 0;
	*character = (char)code;
	return (size_t)(end + 1 - text);
}

const char *xml_text(struct cursor in, const char *name, struct buffer *out)
{
	struct cursor contents;
	out->size = 0;
	if (xml_next(&in, name, &contents))
		buffer_put(out, contents.at, contents.left);
	const char *from = buffer_text(out);
	size_t size = 0;
	while (*from) {
		char character = *from;
		size_t length = character == '&' ? entity_parse(from, &character) : 0;
		from += length ? length : 1;
		out->data[size++] = (uint8_t)character;
	}
	out->size = size;
	return buffer_text(out);
}

void xml_escape(struct buffer *out, const char *text)
{
	for (; *text; text++) {
		size_t i = 0;
		while (i < ENTITY_COUNT && entities[i].character != *text)
			i++;
		if (i < ENTITY_COUNT)
			buffer_printf(out, "%s", entities[i].entity);
		else
			buffer_u8(out, (uint8_t)*text);
	}
}
