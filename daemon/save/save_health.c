/* Decides which of a part's NaNs and infinities mean that training has diverged. Weights and
 * optimizer state should have none. Any other tensor is held against the parent checkpoint: one
 * that has never been finite is a placeholder, and one that has stopped being finite has diverged.
 *
 * The manifest counts only the values that mean divergence. The commit lists the tensors that hold
 * such values by design, so that they are known again once they have been finite for a while. */
#include "daemon/core/catalog.h"
#include "daemon/save/save.h"
#include "proto/field.h"
#include "proto/rules/divergence.h"

#include <ctype.h>
#include <string.h>

#define BY_DESIGN "nonfinite_by_design"
#define BY_DESIGN_MAX 256

/* What the parent says of its tensors. */
struct baseline {
	struct commit commit;
	bool is_loaded;
	json_t *counts; /* by key, of the values that meant divergence */
};

/* Strips the digits from all but the last component of a key, so that one entry serves every layer.
 * The last component keeps its digits, since the items of a list need not be alike. */
static const char *key_pattern(const char *key, char pattern[LABEL_BYTES_MAX])
{
	const char *name = strrchr(key, '.');
	size_t size = 0;
	for (; *key && size + 1 < LABEL_BYTES_MAX; key++)
		if (isascii(*key) && (!isdigit(*key) || !name || key > name))
			pattern[size++] = *key;
	pattern[size] = '\0';
	return pattern;
}

/* Reads the parent's counts of diverged values. There are none if the parent is gone or unreadable,
 * or if its commit has no BY_DESIGN list, since its counts then include placeholders. */
static void baseline_load(struct baseline *baseline, const struct save *save)
{
	const struct commit *commit = &baseline->commit;
	const struct commit_part *part = commit_find_part(commit, save->rank);
	struct manifest *manifest = NULL;
	struct layout layout = { 0 };
	struct error ignored;
	uint64_t *counts;
	baseline->is_loaded = true;
	baseline->counts = json_object();
	if (part && json_object_get(commit->facts, BY_DESIGN) &&
	    catalog_open_part(save->service, commit, part, &manifest, &ignored) == 0 &&
	    manifest_read_layout(manifest, false, &layout, &counts, &ignored) == 0)
		for (uint32_t i = 0; i < layout.blob_count; i++) {
			const char *key = layout.blobs[i].key;
			json_int_t sum =
				field_integer(baseline->counts, key) + (json_int_t)counts[i];
			json_object_set_new_nocheck(baseline->counts, key, json_integer(sum));
		}
	layout_free(&layout);
	manifest_close(manifest);
}

/* Finds the parent's commit. The run's newest checkpoint stands in if the parent is not durable
 * yet, or if the save is imported history, which has no parent. */
static void baseline_open(struct baseline *baseline, const struct save *save)
{
	struct index *index = save->service->index;
	struct checkpoint_query latest = { .by = QUERY_LATEST };
	const json_t *lineage = json_object_get(save->commit.facts, "lineage");
	int64_t id = field_integer(lineage, "parent");
	struct run run = { 0 };
	struct error ignored;
	if ((id || field_present(lineage, "position")) &&
	    index_run_find(index, save->commit.uid, save->run, &run, &ignored) == 0 &&
	    index_checkpoint_get(index, run.number, id, &baseline->commit, &ignored) < 0 &&
	    index_checkpoint_find(index, run.number, latest, &id, &ignored) == 0)
		index_checkpoint_get(index, run.number, id, &baseline->commit, &ignored);
	run_free(&run);
}

static bool has_finite_tensor(const struct save *save)
{
	for (uint32_t i = 0; i < save->layout.blob_count; i++) {
		const struct dtype *dtype = blob_dtype(&save->layout.blobs[i]);
		if (dtype && dtype->class >= DTYPE_FLOAT && save->layout.blobs[i].size_bytes &&
		    nonfinite_total(save->nonfinite[i]) == 0)
			return true;
	}
	return false;
}

/* Whether the NaNs and infinities of blob `index` are meant, and so no sign of divergence.
 * `is_listed` says that an earlier checkpoint found so for this tensor. */
static bool is_by_design(const struct save *save, uint32_t index, struct baseline *baseline,
			 bool is_listed, bool others_finite)
{
	const struct blob *blob = &save->layout.blobs[index];
	struct nonfinite found = save->nonfinite[index];
	uint64_t total = nonfinite_total(found), elements = blob->size_bytes / blob->element_size;
	bool is_mask = total == found.negative && total < elements;
	bool is_weight = key_names_weights(blob->key);

	/* A copy keeps the verdict that it came with. */
	if (save->verdict != VERDICT_NONE)
		return save->verdict == VERDICT_SOUND || (is_mask && !is_weight);
	if (is_mask && !is_weight)
		return true;

	/* Among weights and optimizer state, only a mask (attention's "bias") or a single infinity
	 * (a best loss so far) can be meant. */
	if (is_weight && !is_mask && (found.nan > 0 || elements > 1))
		return false;
	if (is_listed)
		return true;
	if (!baseline->is_loaded)
		baseline_load(baseline, save);
	const json_t *before = json_object_get(baseline->counts, blob->key);
	if (!before)
		return is_mask || others_finite;

	/* A placeholder is filled as training goes on, whereas divergence never recedes. */
	return !is_weight && others_finite && total < (uint64_t)json_integer_value(before);
}

int save_judge_health(struct save *save, struct error *err)
{
	struct baseline baseline = { 0 };
	baseline_open(&baseline, save);
	json_t *inherited = json_object_get(baseline.commit.facts, BY_DESIGN);
	json_t *listed = json_is_object(inherited) ? json_copy(inherited) : json_object();
	bool others_finite = has_finite_tensor(save);

	for (uint32_t i = 0; i < save->layout.blob_count; i++) {
		if (nonfinite_total(save->nonfinite[i]) == 0)
			continue;
		char pattern[LABEL_BYTES_MAX];
		key_pattern(save->layout.blobs[i].key, pattern);

		/* A list that is full may lack a tensor that belongs on it. */
		bool is_full = json_object_size(inherited) >= BY_DESIGN_MAX;
		bool is_listed = json_object_get(inherited, pattern) ||
				 (is_full && others_finite && !key_names_weights(pattern));
		if (!is_by_design(save, i, &baseline, is_listed, others_finite))
			save->nan_counts[i] = nonfinite_total(save->nonfinite[i]);
		else if (json_object_size(listed) < BY_DESIGN_MAX)
			json_object_set_new(listed, pattern, json_true());
	}
	json_decref(baseline.counts);
	commit_free(&baseline.commit);
	save->health_facts = json_pack("{s:o}", BY_DESIGN, listed);
	return save->health_facts ? 0 : error_memory(err);
}
