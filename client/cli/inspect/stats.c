#include "client/cli/inspect/stats.h"

#include "client/cli/table.h"
#include "client/inspect/datum.h"
#include "client/inspect/element.h"

#include <inttypes.h>
#include <math.h>

#define BINS_MAX 10
#define BAR_COLUMNS 30

/* Everything from `min` on is of the finite elements. */
struct stats {
	const struct dtype *dtype;
	uint64_t nans, infinities, zeros, finite;
	double min, max, sum, squared_deviations;
	size_t bin_count;
	uint64_t bins[BINS_MAX];
};

static int range_sink(void *context, const uint8_t *bytes, size_t size, struct error *err)
{
	struct stats *stats = context;
	(void)err;
	for (size_t at = 0; at < size; at += stats->dtype->size) {
		double value = element_number(stats->dtype, bytes + at);
		if (!isfinite(value)) {
			*(isnan(value) ? &stats->nans : &stats->infinities) += 1;
			continue;
		}
		if (!stats->finite || value < stats->min)
			stats->min = value;
		if (!stats->finite || value > stats->max)
			stats->max = value;
		stats->finite++;
		stats->zeros += value == 0;
		stats->sum += value;
	}
	return 0;
}

static double mean(const struct stats *stats)
{
	return stats->sum / (double)stats->finite;
}

static double deviation(const struct stats *stats)
{
	return sqrt(stats->squared_deviations / (double)stats->finite);
}

static int spread_sink(void *context, const uint8_t *bytes, size_t size, struct error *err)
{
	struct stats *stats = context;
	double centre = mean(stats);
	/* Halved, so that the widest range does not overflow. */
	double half_range = stats->max / 2 - stats->min / 2;
	(void)err;
	for (size_t at = 0; at < size; at += stats->dtype->size) {
		double value = element_number(stats->dtype, bytes + at);
		if (!isfinite(value))
			continue;
		double share = half_range > 0 ? (value / 2 - stats->min / 2) / half_range : 0;
		size_t bin = (size_t)(share * (double)stats->bin_count);
		stats->bins[bin < stats->bin_count ? bin : stats->bin_count - 1]++;
		stats->squared_deviations += (value - centre) * (value - centre);
	}
	return 0;
}

static int gather(struct view view, struct stats *stats, struct error *err)
{
	if (!stats->dtype)
		return error_set(err, ERROR_UNSUPPORTED,
				 "elements of dtype %s are not numbers that ckpt knows; use --raw",
				 view.tensor->dtype);
	struct tensor_read read = { .tensor = view.tensor };
	int rc = tensor_stream(view.source, &read, range_sink, stats, err);
	if (rc < 0 || !stats->finite)
		return rc;

	double range = stats->max - stats->min;
	bool few_values = range == 0 || (!element_is_inexact(stats->dtype) && range < BINS_MAX);
	stats->bin_count = few_values ? (size_t)range + 1 : BINS_MAX;
	return tensor_stream(view.source, &read, spread_sink, stats, err);
}

static double bin_edge(const struct stats *stats, size_t edge)
{
	double share = (double)edge / (double)stats->bin_count;
	return stats->min * (1 - share) + stats->max * share;
}

static json_t *finite_json(const struct stats *stats, double value)
{
	return stats->finite ? json_metric(value) : json_null();
}

static int print_as_json(const struct stats *stats, uint64_t count, json_t *json, struct error *err)
{
	json_t *bins = json_array();
	for (size_t i = 0; i < stats->bin_count; i++)
		datum_json_append(&bins,
				  json_pack("{so so sI}", "from", json_metric(bin_edge(stats, i)),
					    "to", json_metric(bin_edge(stats, i + 1)), "count",
					    (json_int_t)stats->bins[i]));
	datum_json_set(&json, "count", json_integer((json_int_t)count));
	datum_json_set(&json, "nan", json_integer((json_int_t)stats->nans));
	datum_json_set(&json, "inf", json_integer((json_int_t)stats->infinities));
	datum_json_set(&json, "zeros", json_integer((json_int_t)stats->zeros));
	datum_json_set(&json, "min", finite_json(stats, stats->min));
	datum_json_set(&json, "max", finite_json(stats, stats->max));
	datum_json_set(&json, "mean", finite_json(stats, mean(stats)));
	datum_json_set(&json, "std", finite_json(stats, deviation(stats)));
	datum_json_set(&json, "histogram", bins);
	return print_json(json, err);
}

static int print_histogram(const struct stats *stats, struct error *err)
{
	uint64_t fullest = 1;
	for (size_t i = 0; i < stats->bin_count; i++)
		fullest = stats->bins[i] > fullest ? stats->bins[i] : fullest;

	struct table table = { 0 };
	struct buffer bar = { 0 };
	table_column(&table, "FROM", ALIGN_RIGHT);
	table_column(&table, "TO", ALIGN_RIGHT);
	table_column(&table, "COUNT", ALIGN_RIGHT);
	table_column(&table, "", ALIGN_LEFT);
	for (size_t i = 0; i < stats->bin_count; i++) {
		bar.size = 0;
		bar_draw(&bar, (double)stats->bins[i] / (double)fullest, BAR_COLUMNS);
		table_cell(&table, STYLE_PLAIN, "%.4g", bin_edge(stats, i));
		table_cell(&table, STYLE_PLAIN, "%.4g", bin_edge(stats, i + 1));
		table_cell(&table, STYLE_PLAIN, "%" PRIu64, stats->bins[i]);
		table_cell(&table, STYLE_CYAN, "%s", buffer_text(&bar));
	}
	buffer_free(&bar);
	return table_print(&table, err);
}

int stats_print(struct view view, json_t *about, struct error *err)
{
	struct stats stats = { .dtype = element_dtype(view.tensor) };
	uint64_t count = tensor_elements(view.tensor);
	int rc = gather(view, &stats, err);
	if (rc < 0) {
		json_decref(about);
		return rc;
	}
	if (about)
		return print_as_json(&stats, count, about, err);

	print_line("count %" PRIu64 "  nan %" PRIu64 "  inf %" PRIu64 "  zeros %" PRIu64, count,
		   stats.nans, stats.infinities, stats.zeros);
	if (!stats.finite)
		return 0;
	print_line("min %.6g  max %.6g  mean %.6g  std %.6g", stats.min, stats.max, mean(&stats),
		   deviation(&stats));
	print_newline();
	return print_histogram(&stats, err);
}
