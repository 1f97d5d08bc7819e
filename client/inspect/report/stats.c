#include "client/inspect/report/stats.h"

#include "client/files/tensor_stream.h"
#include "client/inspect/datum.h"
#include "client/inspect/element.h"

#include <math.h>

#define BINS_MAX 10

/* The fields from `min` on cover only the finite elements. */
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

static double bin_edge(const struct stats *stats, size_t edge)
{
	double share = (double)edge / (double)stats->bin_count;
	return stats->min * (1 - share) + stats->max * share;
}

static json_t *finite_json(const struct stats *stats, double value)
{
	return stats->finite ? json_metric(value) : json_null();
}

int stats_report(struct view view, json_t **report, struct error *err)
{
	struct stats stats = { .dtype = element_dtype(view.tensor) };
	if (!stats.dtype)
		return error_set(err, ERROR_UNSUPPORTED,
				 "elements of dtype %s are not numbers that ckpt knows; use --raw",
				 view.tensor->dtype);
	struct tensor_read read = { .tensor = view.tensor };
	int rc = tensor_stream(view.source, &read, range_sink, &stats, err);
	if (rc == 0 && stats.finite) {
		double range = stats.max - stats.min;
		bool few_values =
			range == 0 || (!element_is_inexact(stats.dtype) && range < BINS_MAX);
		stats.bin_count = few_values ? (size_t)range + 1 : BINS_MAX;
		rc = tensor_stream(view.source, &read, spread_sink, &stats, err);
	}

	json_t *bins = json_array();
	for (size_t i = 0; i < stats.bin_count; i++)
		datum_json_append(&bins,
				  json_pack("{so so sI}", "from", json_metric(bin_edge(&stats, i)),
					    "to", json_metric(bin_edge(&stats, i + 1)), "count",
					    (json_int_t)stats.bins[i]));
	double deviation = sqrt(stats.squared_deviations / (double)stats.finite);
	json_t *json = json_pack(
		"{sI sI sI sI so so so so so}", "count", (json_int_t)tensor_elements(view.tensor),
		"nan", (json_int_t)stats.nans, "inf", (json_int_t)stats.infinities, "zeros",
		(json_int_t)stats.zeros, "min", finite_json(&stats, stats.min), "max",
		finite_json(&stats, stats.max), "mean", finite_json(&stats, mean(&stats)), "std",
		finite_json(&stats, deviation), "histogram", bins);
	return datum_json_finish(rc, json, report, err);
}
