#include "client/cli/report/plot.h"

#include "client/cli/report/html.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/quantity.h"

#include <math.h>
#include <stdio.h>

/* The frame, in a picture of 300 by 120. */
#define LEFT 62
#define RIGHT 290
#define TOP 8
#define BOTTOM 100

/* With more checkpoints than this, dots would run into each other. */
#define DOTS_MAX 60

struct range {
	double low, high;
};

static void range_add(struct range *range, double value)
{
	if (isfinite(value))
		*range = (struct range){ fmin(range->low, value), fmax(range->high, value) };
}

/* Long doubles, since the difference of two metrics can overflow a double. */
static double range_place(struct range range, double value, int from, int to)
{
	long double width = (long double)range.high - range.low;
	return from +
	       (to - from) * (double)(width > 0 ? ((long double)value - range.low) / width : 0.5);
}

bool checkpoint_has_diverged(const json_t *checkpoint)
{
	return field_integer(checkpoint, "nan_count") > 0 ||
	       !(field_flag(checkpoint, "healthy") || field_flag(checkpoint, "damaged"));
}

long long cut_step(const json_t *cut)
{
	return json_integer_value(json_array_get(cut, 0))
		       ? json_integer_value(json_array_get(cut, 1))
		       : -1;
}

struct plot {
	struct history history;
	const char *metric;
	struct range steps, values;
};

/* NaN if the checkpoint lacks the metric. */
static double value_of(const struct plot *plot, const json_t *checkpoint)
{
	const json_t *metrics = json_object_get(checkpoint, "metrics");
	return plot->metric ? json_metric_value(json_object_get(metrics, plot->metric))
			    : field_number(checkpoint, "logical_bytes");
}

static struct quantity_text value_text(const struct plot *plot, double value)
{
	struct quantity_text text;
	snprintf(text.text, sizeof(text.text), "%.4g", value);
	return plot->metric ? text : size_text((uint64_t)value);
}

static double step_x(const struct plot *plot, double step)
{
	return range_place(plot->steps, step, LEFT + 4, RIGHT - 4);
}

static void axes_draw(struct buffer *out, const struct plot *plot)
{
	buffer_printf(out, "<path class=axis d='M%d %dV%dH%d'/>", LEFT, TOP, BOTTOM, RIGHT);
	for (int end = plot->steps.low == plot->steps.high; end < 2; end++) {
		double step = end ? plot->steps.high : plot->steps.low;
		buffer_printf(out, "<text x=%.0f y=116%s>%.0f</text>",
			      step_x(plot, step) + 8 * end - 4, end ? " class=end" : "", step);
	}
	for (int end = plot->values.low == plot->values.high; end < 2 && isfinite(plot->values.low);
	     end++) {
		double value = end ? plot->values.high : plot->values.low;
		buffer_printf(out, "<text x=%d y=%.0f class=end>%s</text>", LEFT - 4,
			      range_place(plot->values, value, BOTTOM - 4, TOP + 4) + 4,
			      value_text(plot, value).text);
	}
}

/* The line or the abandoned stretches, and a tick on the axis for each step that is kept. */
static void series_draw(struct buffer *out, const struct plot *plot, bool abandoned)
{
	struct buffer line = { 0 }, ticks = { 0 }, dots = { 0 };
	const char *class = abandoned ? "abandoned" : "line";
	double last_step = INFINITY, last_tick = -1;
	size_t index;
	json_t *checkpoint;
	json_array_foreach(plot->history.checkpoints, index, checkpoint) {
		/* An abandoned stretch is drawn from the checkpoint before it. */
		const json_t *next = json_array_get(plot->history.checkpoints, index + 1);
		if (field_flag(checkpoint, "abandoned") != abandoned) {
			last_step = abandoned ? INFINITY : last_step;
			if (!abandoned || !field_flag(next, "abandoned"))
				continue;
		}
		double step = field_number(checkpoint, "step"), x = step_x(plot, step);
		double value = value_of(plot, checkpoint);
		if (round(x) != last_tick)
			buffer_printf(&ticks, "M%.0f %dv4", x, BOTTOM);
		last_tick = round(x);
		if (!isfinite(value))
			continue;
		double y = range_place(plot->values, value, BOTTOM - 4, TOP + 4);
		buffer_printf(&line, "%c%.1f %.1f", step < last_step ? 'M' : 'L', x, y);
		if (step < last_step)
			buffer_printf(&line, "h0");
		last_step = step;
		if (json_array_size(plot->history.checkpoints) <= DOTS_MAX)
			buffer_printf(&dots,
				      "<circle cx=%.1f cy=%.1f r=2.5><title>step %.0f: "
				      "%s</title></circle>",
				      x, y, step, value_text(plot, value).text);
	}
	if (ticks.size > 0)
		buffer_printf(out, "<g class=%s><path d='%s%s'/>%s</g>", class, buffer_text(&line),
			      buffer_text(&ticks), buffer_text(&dots));
	out->failed |= line.failed || ticks.failed || dots.failed;
	buffer_free(&line);
	buffer_free(&ticks);
	buffer_free(&dots);
}

/* An upright line at a step, unless the last one of its kind is in the same place. Other
 * attributes may follow the class. */
static void mark_draw(struct buffer *out, const struct plot *plot, const char *class, double step,
		      double *last_x)
{
	double x = round(step_x(plot, step));
	if (x != *last_x)
		buffer_printf(out, "<path class=%s d='M%.0f %dV%d'/>", class, x, TOP, BOTTOM);
	*last_x = x;
}

void plot_draw(struct buffer *out, struct history history, const char *metric)
{
	struct plot plot = { history, metric, { INFINITY, -INFINITY }, { INFINITY, -INFINITY } };
	size_t index;
	json_t *each;
	json_array_foreach(history.checkpoints, index, each) {
		range_add(&plot.steps, field_number(each, "step"));
		range_add(&plot.values, value_of(&plot, each));
	}
	if (!metric)
		range_add(&plot.values, 0);

	html_text(out, "<figure><figcaption>", metric ? metric : "Size",
		  "</figcaption><svg viewBox='0 0 300 120'>");
	axes_draw(out, &plot);
	double last_x = -1;
	json_array_foreach(history.cuts, index, each)
		if ((double)cut_step(each) >= plot.steps.low &&
		    (double)cut_step(each) <= plot.steps.high)
			mark_draw(out, &plot, "rollback", (double)cut_step(each), &last_x);
	last_x = -1;
	json_array_foreach(history.checkpoints, index, each)
		if (checkpoint_has_diverged(each) ||
		    (metric &&
		     json_is_string(json_object_get(json_object_get(each, "metrics"), metric))))
			mark_draw(out, &plot,
				  field_flag(each, "abandoned") ? "nan opacity=.35" : "nan",
				  field_number(each, "step"), &last_x);
	series_draw(out, &plot, true);
	series_draw(out, &plot, false);
	buffer_printf(out, "</svg></figure>");
}
