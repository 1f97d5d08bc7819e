#include "client/cli/report/html.h"

#include "client/cli/text.h"

#include <string.h>

void html_text(struct buffer *out, const char *before, const char *text, const char *after)
{
	struct buffer safe = { 0 };
	text_escape(&safe, text, strlen(text));
	buffer_put(out, before, strlen(before));
	for (size_t i = 0; i < safe.size; i++)
		if (strchr("<>&\"'", safe.data[i]))
			buffer_printf(out, "&#%d;", safe.data[i]);
		else
			buffer_u8(out, safe.data[i]);
	buffer_put(out, after, strlen(after));
	out->failed |= safe.failed;
	buffer_free(&safe);
}
