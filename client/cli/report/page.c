#include "client/cli/report/page.h"

#include "client/cli/field.h"
#include "client/cli/report/html.h"
#include "client/cli/report/plot.h"
#include "client/cli/text.h"
#include "proto/frame.h"
#include "proto/quantity.h"
#include "proto/rules/policy.h"

#include <math.h>
#include <sys/utsname.h>
#include <time.h>

#define METRICS_PLOTTED 11
#define STEPS_LISTED 40
#define OWNER_COLOURS 6

#define SIZE_OF(object, name) size_text(field_integer(object, name)).text

static const char head[] =
	"<!DOCTYPE html>\n<html lang=en><meta charset=utf-8>\n"
	"<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src "
	"'unsafe-inline'\">\n"
	"<meta name=viewport content='width=device-width'>\n"
	"<style>\n"
	":root{color-scheme:light dark;--dim:#777f89;--rule:#8884;--line:#2f7bd9;--bad:#d6382f}\n"
	"body{font:14px/1.45 system-ui,sans-serif;max-width:1000px;margin:20px auto;padding:0 16px;"
	"overflow-wrap:anywhere}\n"
	"h1{font-size:22px;margin:0}h2{font-size:16px;margin:0}p{margin:4px 0}\n"
	"a{color:var(--line);text-decoration:none}small,th,.key{color:var(--dim);font-weight:400}\n"
	"table{border-collapse:collapse;width:100%;margin:12px 0}\n"
	"th,td{padding:2px 12px 2px 0;text-align:left;border-bottom:1px solid var(--rule)}\n"
	"th,.n{white-space:nowrap}.n{text-align:right}td{min-width:5em}\n"
	".runs{max-height:24em;overflow:auto}\n"
	".disk{display:flex;height:20px;margin-top:12px;background:#8882;overflow:hidden}\n"
	"td i{display:inline-block;width:10px;height:10px;margin-right:6px}\n"
	".c0{background:#2f7bd9}.c1{background:#e69f00}.c2{background:#1b9e77}\n"
	".c3{background:#cc79a7}.c4{background:#56b4e9}.c5{background:#8c6d31}.rest{background:#"
	"8886}\n"
	"td span{white-space:nowrap}.bad{color:var(--bad);font-weight:600}.mild{color:var(--dim)}\n"
	"section{border-top:1px solid var(--rule);padding:10px 0;content-visibility:auto;"
	"contain-intrinsic-size:auto 230px}\n"
	"figure{display:inline-block;vertical-align:bottom;width:310px;max-width:100%;margin:4px "
	"12px 0 0}\n"
	"svg{display:block}text{font-size:10px;fill:var(--dim)}.end{text-anchor:end}\n"
	"path{fill:none;stroke:currentColor;stroke-width:1.5;stroke-linecap:round}\n"
	"circle{fill:currentColor}.axis{color:var(--rule)}.line{color:var(--line)}\n"
	".abandoned{color:#999}.rollback{color:#c77c00;stroke-dasharray:4}.nan{color:var(--bad)}\n"
	"</style>\n";

/* The disk as one bar, and a row for each owner. */
static void use_add(struct buffer *out, const json_t *status)
{
	const json_t *owners = json_object_get(status, "owners");
	double stored = field_number(status, "stored_bytes");
	double used = field_number(status, "disk_bytes") - field_number(status, "free_bytes");
	double percent_per_byte = 100 / fmax(1, field_number(status, "disk_bytes"));
	size_t index;
	json_t *owner, *count;
	buffer_printf(out, "<div class=disk>");
	json_array_foreach(owners, index, owner)
		buffer_printf(out, "<i class=c%zu style='width:%.3f%%'></i>", index % OWNER_COLOURS,
			      field_number(owner, "stored_bytes") * percent_per_byte);
	buffer_printf(out, "<i class=rest style='width:%.3f%%'></i></div>\n",
		      fmax(0, used - stored) * percent_per_byte);
	buffer_printf(out,
		      "<p>%s of checkpoints are stored in %s. The disk has %s of other data, and "
		      "%s free.\n",
		      SIZE_OF(status, "logical_bytes"), SIZE_OF(status, "stored_bytes"),
		      size_text((uint64_t)fmax(0, used - stored)).text,
		      SIZE_OF(status, "free_bytes"));

	buffer_printf(out, "<table id=owners><tr><th>Owner<th class=n>Runs<th class=n>Checkpoints"
			   "<th class=n>Size<th class=n>Stored<th>Share<th>Failed saves\n");
	json_array_foreach(owners, index, owner) {
		html_text(out, "<tr><td>", field_text(owner, "owner"), "");
		buffer_printf(out,
			      "<td class=n>%lld<td class=n>%lld<td class=n>%s<td class=n>%s"
			      "<td><i class=c%zu style='width:%.0fpx'></i><td class=bad>",
			      field_integer(owner, "runs"), field_integer(owner, "checkpoints"),
			      SIZE_OF(owner, "logical_bytes"), SIZE_OF(owner, "stored_bytes"),
			      index % OWNER_COLOURS,
			      1 + 200 * field_number(owner, "stored_bytes") / fmax(1, stored));
		const char *cause;
		json_object_foreach(json_object_get(owner, "saves_failed"), cause, count)
			if (json_integer_value(count) > 0) {
				buffer_printf(out, "%lld", json_integer_value(count));
				html_text(out, " ", cause, " ");
			}
	}
	buffer_printf(out, "</table>\n");
}

static void trouble_add(struct buffer *out, const json_t *run)
{
	const json_t *trouble = json_object_get(run, "trouble");
	for (size_t i = 0; i < json_array_size(trouble); i++)
		html_text(out,
			  field_trouble_is_grave(run) ? " <span class=bad>" : " <span class=mild>",
			  json_string_value(json_array_get(trouble, i)), "</span>");
}

static void row_add(struct buffer *out, size_t index, const json_t *run)
{
	buffer_printf(out, "<tr><td><a href=#run%zu>", index);
	html_text(out, "<bdi>", field_text(run, "run"), "</bdi></a>");
	html_text(out, "<td>", field_text(run, "owner"), "");
	buffer_printf(out, "<td class=n>%lld<td class=n>", field_integer(run, "checkpoints"));
	if (field_present(run, "time"))
		buffer_printf(out, "%lld<td class=n>%s", field_integer(run, "newest_step"),
			      duration_text(field_age_s(run)).text);
	else
		buffer_printf(out, "<td>");
	buffer_printf(out, "<td class=n>%s<td>", SIZE_OF(run, "stored_bytes"));
	trouble_add(out, run);
	buffer_printf(out, "\n");
}

void page_begin(struct buffer *out, const json_t *status, const json_t *runs)
{
	struct utsname system = { 0 };
	struct tm now;
	char date[64];
	uname(&system);
	strftime(date, sizeof(date), "%F %H:%M %Z", localtime_r(&(time_t){ time(NULL) }, &now));

	buffer_put(out, head, sizeof(head) - 1);
	html_text(out, "<title>Checkpoints on ", system.nodename, "</title>\n");
	html_text(out, "<h1>Checkpoints on ", system.nodename, "</h1>\n");
	html_text(out, "<p><small>", field_text(status, "store"), ", ");
	html_text(out, "", date, "</small>\n");
	size_t index;
	json_t *each;
	json_array_foreach(json_object_get(status, "warnings"), index, each)
		html_text(out, "<p class=bad>", json_string_value(each), "\n");
	use_add(out, status);

	buffer_printf(out,
		      "<div class=runs><table id=runs><tr><th>Run<th>Owner<th class=n>Checkpoints"
		      "<th class=n>Step<th class=n>Age<th class=n>Stored<th>Trouble\n");
	json_array_foreach(runs, index, each)
		row_add(out, index, each);
	buffer_printf(out,
		      "</table></div>\n<p class=key>By step: <span class=line>● kept</span> &emsp;"
		      "<span class=abandoned>● abandoned</span> &emsp;"
		      "<span class=rollback>┆ rolled back to</span> &emsp;"
		      "<span class=nan>│ diverged</span>\n");
}

/* The run's own metric comes first, and then losses. */
static void plots_add(struct buffer *out, const json_t *run, struct history history)
{
	json_t *names = json_object(), *checkpoint, *value;
	out->failed |= !names;
	size_t index, count = 0;
	const char *name;
	for (int pass = 0; pass < 3; pass++)
		json_array_foreach(history.checkpoints, index, checkpoint)
			json_object_foreach(json_object_get(checkpoint, "metrics"), name, value)
				if (strcmp(name, field_text(run, "metric")) == 0 || pass == 2 ||
				    (pass == 1 && strcasestr(name, "loss")))
					json_object_set(names, name, json_null());
	json_object_foreach(names, name, value)
		if (count++ < METRICS_PLOTTED)
			plot_draw(out, history, name);
	plot_draw(out, history, NULL);
	if (count > METRICS_PLOTTED)
		buffer_printf(out, "<p><small>%zu more metric%s: see <code>ckpt ls</code>.</small>",
			      count - METRICS_PLOTTED, plural(count - METRICS_PLOTTED));
	json_decref(names);
}

/* What the plots show, in words: the newest steps, every tag, and each time the run went back. */
static void steps_add(struct buffer *out, struct history history)
{
	size_t index, count = json_array_size(history.checkpoints);
	json_t *each;
	buffer_printf(out, "<p class=steps>Kept:");
	bool was_listed = true;
	json_array_foreach(history.checkpoints, index, each) {
		const json_t *tags = json_object_get(each, "tags");
		bool is_listed = count - index <= STEPS_LISTED || json_array_size(tags) > 0;
		if (!is_listed && was_listed)
			buffer_printf(out, " …");
		if (!(was_listed = is_listed))
			continue;
		buffer_printf(out, " <span class=%s>%lld</span>",
			      field_flag(each, "abandoned") ? "abandoned" : "line",
			      field_integer(each, "step"));
		if (!field_flag(each, "healthy"))
			buffer_printf(out, " <small class=nan>%s</small>",
				      field_flag(each, "damaged") ? "damaged" : "diverged");
		for (size_t i = 0; i < json_array_size(tags); i++)
			html_text(out, " <small><bdi>", json_string_value(json_array_get(tags, i)),
				  "</bdi></small>");
		buffer_printf(out, index + 1 < count ? "," : ".");
	}
	json_array_foreach(history.cuts, index, each)
		if (cut_step(each) < 0)
			buffer_printf(out, " <span class=rollback>Began again.</span>");
		else
			buffer_printf(out, " <span class=rollback>Rolled back to step %lld.</span>",
				      cut_step(each));
}

void page_add_run(struct buffer *out, size_t index, const json_t *run, const json_t *checkpoints)
{
	struct buffer policy = { 0 };
	policy_format(json_object_get(run, "policy"), &policy);
	buffer_printf(out, "<section id=run%zu>", index);
	html_text(out, "<h2><bdi>", field_text(run, "run"), "</bdi>");
	trouble_add(out, run);
	html_text(out, "</h2><p><small>", field_text(run, "owner"), "");
	buffer_printf(out, " · %s stored in %s", SIZE_OF(run, "logical_bytes"),
		      SIZE_OF(run, "stored_bytes"));
	html_text(out, " · ", policy.size ? buffer_text(&policy) : "keeps everything",
		  "</small></p>");
	buffer_free(&policy);

	json_t *complete = json_array();
	out->failed |= !complete;
	for (size_t i = 0; i < json_array_size(checkpoints); i++)
		if (field_flag(json_array_get(checkpoints, i), "complete"))
			json_array_append(complete, json_array_get(checkpoints, i));
	const json_t *newest = json_array_get(complete, json_array_size(complete) - 1);
	struct history history = { complete,
				   json_object_get(json_object_get(newest, "lineage"), "cuts") };
	if (newest) {
		plots_add(out, run, history);
		steps_add(out, history);
	} else {
		buffer_printf(out, "<p>It has no complete checkpoint.");
	}
	buffer_printf(out, "</section>\n");
	json_decref(complete);
}

void page_end(struct buffer *out)
{
	buffer_printf(out, "</html>\n");
}
