#include "client/cli/progress_bar.h"

#include "client/cli/table.h"
#include "proto/quantity.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define REDRAW_MS 100
#define BAR_COLUMNS_MAX 30
#define FIGURES_COLUMNS 52 /* at their widest, so that the bar keeps its length */

static void draw(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
	struct progress_bar *bar = context;
	int64_t now_ms = clock_monotonic_ms();
	bool due = !bar->shown || done_bytes >= total_bytes || now_ms - bar->drawn_ms >= REDRAW_MS;
	if (!due || done_bytes == 0 || done_bytes > total_bytes)
		return;

	struct buffer figures = { 0 }, blocks = { 0 };
	buffer_printf(&figures, "%3d%%  %s of %s", (int)(100.0 * done_bytes / total_bytes),
		      size_text(done_bytes).text, size_text(total_bytes).text);
	double rate = done_bytes / fmax((now_ms - bar->started_ms) / 1000.0, 0.001);
	buffer_printf(&figures, "  %s/s  ", size_text((uint64_t)rate).text);
	if (done_bytes < total_bytes)
		buffer_printf(&figures, "%s left",
			      duration_text(ceil((total_bytes - done_bytes) / rate)).text);
	else
		buffer_printf(&figures, "syncing");

	/* A line that wraps could not be redrawn in place. */
	int room = (int)terminal_columns(stderr) - (int)strlen(bar->label) - 2;
	int bar_columns = (int)fmin(room - FIGURES_COLUMNS - 3, BAR_COLUMNS_MAX);
	if (bar_columns > 0) {
		buffer_u8(&blocks, '[');
		bar_draw(&blocks, (double)done_bytes / total_bytes, bar_columns);
		buffer_printf(&blocks, "] ");
	}
	fprintf(stderr, "\r%s %s%.*s\033[K", bar->label, buffer_text(&blocks), room > 0 ? room : 0,
		buffer_text(&figures));
	buffer_free(&figures);
	buffer_free(&blocks);
	bar->shown = true;
	bar->drawn_ms = now_ms;
}

struct progress progress_bar_start(struct progress_bar *bar, const char *label)
{
	const char *terminal = getenv("TERM");
	bool wanted = terminal_columns(stderr) > 0 && !(terminal && strcmp(terminal, "dumb") == 0);
	*bar = (struct progress_bar){ .label = label, .started_ms = clock_monotonic_ms() };
	return (struct progress){ .report = wanted ? draw : NULL, .context = bar };
}

void progress_bar_clear(struct progress_bar *bar)
{
	if (bar->shown)
		fputs("\r\033[K", stderr);
	bar->shown = false;
}
