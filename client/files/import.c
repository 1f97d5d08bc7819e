#include "client/files/import.h"

#include "client/files/source_files.h"
#include "client/files/step_name.h"
#include "client/formats/json_tree.h"
#include "client/tensor/tensor_read.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/limits.h"
#include "proto/name.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define JSON_BYTES_MAX (64 * MIB)
#define COMPARE_BYTES (16 * MIB)

struct held {
	struct source *source;
	int64_t step;
	json_t *metrics;
};

static void metric_add(struct held *held, const char *name, double value)
{
	struct error ignored;
	if (label_check(name, "", &ignored) == 0 && json_object_size(held->metrics) < METRICS_MAX)
		json_object_set_new(held->metrics, name, json_metric(value));
}

static void metrics_add_json(struct held *held, json_t *object)
{
	const char *name;
	json_t *value;
	json_object_foreach(object, name, value)
		if (json_is_number(value) && strcmp(name, "step") != 0)
			metric_add(held, name, json_number_value(value));
}

/* NULL if there is no such file, or it is no JSON. A long run's log is too large to be among the
 * source's documents. */
static json_t *json_file_load(struct source *source, const char *name)
{
	uint32_t file = 0;
	while (file < source->file_count && strcmp(source->files[file].name, name) != 0)
		file++;
	if (file == source->file_count || source->files[file].size_bytes > JSON_BYTES_MAX)
		return NULL;
	struct buffer text = { 0 };
	struct error ignored;
	void *room = buffer_extend(&text, source->files[file].size_bytes);
	json_t *json = room && source_read_file(source, file, 0, room, text.size, &ignored) == 0
			       ? json_load_lenient(&text)
			       : NULL;
	buffer_free(&text);
	return json;
}

/* The Hugging Face Trainer keeps its whole log, in which an evaluation has an entry of its own. */
static void read_trainer_state(struct held *held)
{
	json_t *state = json_file_load(held->source, "trainer_state.json"), *entry;
	json_t *step = json_object_get(state, "global_step");
	size_t index;
	json_array_foreach(json_object_get(state, "log_history"), index, entry)
		if (json_equal(json_object_get(entry, "step"), step))
			metrics_add_json(held, entry);
	if (json_is_integer(step))
		held->step = json_integer_value(step);
	json_decref(state);
}

/* Adds a number, or a tensor that is one. */
static void metric_add_node(struct held *held, const char *name, const struct node *node)
{
	const struct tensor *tensor = node->kind == NODE_TENSOR ? node->tensor : NULL;
	union {
		float single;
		double twice;
	} element;
	struct tensor_read read = { .tensor = tensor, .out = &element };
	struct error ignored;
	if (node->kind == NODE_FLOAT || node->kind == NODE_INT)
		metric_add(held, name,
			   node->kind == NODE_INT ? (double)node->integer : node->number.real);
	if (!tensor || tensor_elements(tensor) != 1 || tensor->element_size > sizeof(element))
		return;
	bool is_single = strcmp(tensor->dtype, "float32") == 0;
	if ((is_single || strcmp(tensor->dtype, "float64") == 0) &&
	    tensor_read_many(held->source, &read, 1, &ignored) == 0)
		metric_add(held, name, is_single ? element.single : element.twice);
}

static const char *text_of(const struct node *node)
{
	return node && node->kind == NODE_STRING ? node->text.bytes : "";
}

/* Whether a key beside "model" and "optimizer" is a result. A setting such as "loss_scale" or
 * "grad_accum" is not, and would mislead `best`. */
static bool names_result(const char *key)
{
	static const char *const endings[] = { "loss", "acc",	"accuracy", "perplexity",
					       "ppl",  "score", "acc1",	    "acc5" };
	size_t size = strlen(key);
	for (size_t i = 0; i < sizeof(endings) / sizeof(*endings); i++)
		if (size >= strlen(endings[i]) &&
		    strcasecmp(key + size - strlen(endings[i]), endings[i]) == 0)
			return true;
	return false;
}

static void read_tree(struct held *held, const struct document *document)
{
	static const char *const steps[] = { "global_step", "step", "iteration", "iter_num" };
	for (size_t i = 0; held->step < 0 && i < sizeof(steps) / sizeof(*steps); i++) {
		const struct node *step = node_child(document->root, steps[i]);
		held->step = step && step->kind == NODE_INT ? step->integer : -1;
	}
	node_foreach(child, document->root) {
		const char *key = text_of(child->key);
		if (names_result(key))
			metric_add_node(held, key, child);
		if (strcmp(key, "metrics") == 0)
			node_foreach(metric, child)
				metric_add_node(held, text_of(metric->key), metric);
		if (strcmp(key, "callbacks") != 0)
			continue;

		/* Lightning's ModelCheckpoint lists its files with their scores. Its
		 * `current_score` would not do, since in last.ckpt that is an earlier step's. */
		node_foreach(callback, child) {
			const struct node *scores = node_child(callback, "best_k_models");
			if (!scores)
				continue;
			node_foreach(score, scores)
				if (strcmp(basename(text_of(score->key)), document->name) == 0)
					metric_add_node(held,
							text_of(node_child(callback, "monitor")),
							score);
		}
	}
}

/* As in "epoch=2-step=300-val_loss=0.31.ckpt". A whole number there is a counter. */
static void read_name(struct held *held, const char *name)
{
	for (const char *at = name, *equals; (equals = strchr(at, '=')); at = equals + 1) {
		const char *start = equals;
		while (start > at && !strchr("-,", start[-1]))
			start--;
		char key[LABEL_BYTES_MAX + 1], *end;
		snprintf(key, sizeof(key), "%.*s", (int)(equals - start), start);
		double value = strtod(equals + 1, &end);
		const char *point = memchr(equals, '.', (size_t)(end - equals));
		if (point && point + 1 < end && (*key < '0' || *key > '9'))
			metric_add(held, key, value);
	}
}

int import_describe(const char *path, int64_t *step, json_t **metrics, struct error *err)
{
	struct held held = { .step = -1 };
	int rc = source_open_path(path, &held.source, err);
	if (rc < 0)
		return rc;
	struct source *source = held.source;
	if (!(held.metrics = json_object())) {
		source_close(source);
		return error_memory(err);
	}

	/* What comes later here is more exact, and replaces what came before. */
	struct error ignored;
	if (source->kind == LAYOUT_FILE) {
		read_name(&held, source->files[0].name);
		if (source_parse(source, &ignored) == 0 && source->document_count == 1)
			read_tree(&held, &source->documents[0]);
	} else {
		json_t *of_orbax = json_file_load(source, "metrics/metrics");
		metrics_add_json(&held, of_orbax);
		json_decref(of_orbax);
		read_trainer_state(&held);
	}
	source_close(source);
	int64_t named = step_from_path(path);
	*step = named >= 0 ? named : MAX(held.step, -1);
	*metrics = held.metrics;
	return 0;
}

static int file_compare(struct source *const sources[2], const uint32_t files[2], uint8_t *room,
			bool *is_same, struct error *err)
{
	uint64_t size_bytes = sources[0]->files[files[0]].size_bytes;
	*is_same = size_bytes == sources[1]->files[files[1]].size_bytes;
	for (uint64_t at = 0; *is_same && at < size_bytes; at += COMPARE_BYTES) {
		size_t size = MIN(COMPARE_BYTES, size_bytes - at);
		for (size_t side = 0; side < 2; side++) {
			struct file_read read = { files[side], at, size, room + side * size };
			int rc = source_read_files(sources[side], &read, 1, err);
			if (rc < 0)
				return rc;
		}
		*is_same = memcmp(room, room + size, size) == 0;
	}
	return 0;
}

int import_compare(struct source *stored, const char *path, bool *is_same, struct error *err)
{
	struct source *disk;
	int rc = source_open_path(path, &disk, err);
	if (rc < 0)
		return rc;
	uint8_t *room = malloc(2 * COMPARE_BYTES);
	rc = room ? 0 : error_memory(err);
	bool same = stored->kind == disk->kind &&
		    (stored->file_count == disk->file_count || field_flag(stored->info, "thinned"));

	/* Both lists are sorted by name. A single file may have two names, as last.ckpt has. */
	for (uint32_t own = 0, other = 0; rc == 0 && same && own < stored->file_count; own++) {
		while (disk->kind != LAYOUT_FILE && other < disk->file_count &&
		       strcmp(disk->files[other].name, stored->files[own].name) != 0)
			other++;
		same = other < disk->file_count;
		if (same)
			rc = file_compare((struct source *[]){ stored, disk },
					  (uint32_t[]){ own, other }, room, &same, err);
	}
	free(room);
	source_close(disk);
	if (rc == 0)
		*is_same = same;
	return rc;
}
