/* Takes what patterns match out of each part's layout, and writes what is left. */
#include "daemon/runs/thin.h"

#include "daemon/core/catalog.h"
#include "daemon/core/health.h"
#include "proto/field.h"
#include "proto/key.h"
#include "proto/key_pattern.h"

#include <stdlib.h>
#include <string.h>

/* The patterns that the checkpoint has not met before. */
struct globs {
	size_t count;
	const char *patterns[POLICY_ENTRIES_MAX];
	unsigned matched[POLICY_ENTRIES_MAX]; /* the readings by which each has matched */
	size_t matches;
};

static bool match(struct globs *globs, const char *name, char separator)
{
	/* A pattern without a folder finds a file in any. */
	const char *last = separator == '/' ? strrchr(name, '/') : NULL;
	bool any = false;
	for (size_t i = 0; i < globs->count; i++) {
		const char *pattern = globs->patterns[i];
		unsigned readings = key_matches(pattern, name, separator);
		if (last && !strchr(pattern, '/'))
			readings |= key_matches(pattern, last + 1, '/');
		globs->matched[i] |= readings;
		globs->matches += readings != 0;
		any |= readings != 0;
	}
	return any;
}

struct pruning {
	struct globs *globs;
	const struct key_visit *parent;
	uint32_t index;
	struct buffer key;
};

static bool keep_child(struct node *child, void *context)
{
	struct pruning *pruning = context;
	pruning->key.size = 0;
	buffer_printf(&pruning->key, "%s%s", pruning->parent->key,
		      pruning->parent->depth ? "." : "");
	key_component(child, pruning->index++, &pruning->key);
	if (!match(pruning->globs, buffer_text(&pruning->key), '.'))
		return true;

	/* A child that matches is dropped from a dict or an object. In a sequence it becomes None,
	 * so that the later children keep their indexes. */
	bool in_sequence = !child->key;
	*child = (struct node){ .kind = NODE_NONE };
	return in_sequence;
}

static int prune_children(const struct key_visit *visit, void *context)
{
	struct pruning *pruning = context;
	pruning->parent = visit;
	pruning->index = 0;
	node_filter(visit->node, keep_child, pruning);
	return pruning->key.failed ? -ENOMEM : 0;
}

static int drop_matches(struct layout *layout, struct globs *globs, struct error *err)
{
	uint32_t kept = 0;
	for (uint32_t i = 0; i < layout->file_count; i++)
		if (!match(globs, layout->files[i].name, '/'))
			layout->files[kept++] = layout->files[i];
	layout->file_count = kept;

	struct pruning pruning = { .globs = globs };
	int rc = layout->root ? key_walk(layout->root, prune_children, &pruning) : 0;
	buffer_free(&pruning.key);
	rc = rc < 0 ? error_memory(err) : 0;
	for (size_t i = 0; rc == 0 && i < globs->count; i++)
		rc = key_pattern_check_seen(globs->patterns[i], globs->matched[i], err);
	return rc;
}

/* One part on its way from the old manifest to the new. */
struct part {
	struct manifest *manifest;
	struct layout layout;
	uint64_t *nan_counts;
	struct buffer chunks;
	uint64_t kept_bytes;
};

/* The kept blobs lie end to end, and so do their chunks. */
static int keep_chunk(const struct chunk_place *chunk, void *context, struct error *err)
{
	struct part *part = context;
	part->kept_bytes += chunk->end - chunk->start;
	struct manifest_chunk kept = { part->kept_bytes, chunk->digest };
	buffer_put(&part->chunks, &kept, sizeof(kept));
	return part->chunks.failed ? error_memory(err) : 0;
}

static int drop_blobs(struct part *part, struct tally *tally, struct error *err)
{
	struct layout *layout = &part->layout;
	uint32_t old_count = layout->blob_count;
	struct blob *old =
		(void *)arena_copy(&layout->arena, layout->blobs, old_count * sizeof(*old));
	uint32_t *origins = arena_array(&layout->arena, old_count, sizeof(*origins));
	int rc = old && origins ? layout_drop_unused(layout, origins, err) : error_memory(err);

	for (uint32_t i = 0, kept = 0; rc == 0 && i < old_count; i++) {
		uint64_t from = old[i].stream_offset, to = from + old[i].size_bytes;
		if (kept < layout->blob_count && origins[kept] == i) {
			part->nan_counts[kept++] = part->nan_counts[i];
			rc = manifest_each_in_range(part->manifest, from, to, keep_chunk, part,
						    err);
		} else if (tally) {
			rc = tally_range(tally, part->manifest, from, to, err);
		}
	}
	return rc;
}

static int write_part(struct store *store, const struct part *part, struct draft *draft,
		      struct error *err)
{
	struct buffer encoded = { 0 };
	int rc = layout_encode(&part->layout, &encoded, err);
	struct manifest_draft contents = {
		.layout = encoded.data,
		.layout_bytes = encoded.size,
		.nan_counts = part->nan_counts,
		.blob_count = part->layout.blob_count,
		.chunks = BUFFER_ITEMS(&part->chunks, struct manifest_chunk),
		.chunk_count = BUFFER_COUNT(&part->chunks, struct manifest_chunk),
	};
	if (rc == 0)
		rc = manifest_write(store, &contents, draft, err);
	buffer_free(&encoded);
	return rc;
}

/* If anything matches, appends a draft and points `entry` at it. The part's count of NaNs stands:
 * a run that had diverged is no healthier for losing the evidence. */
static int thin_part(struct service *service, const struct commit *commit,
		     struct commit_part *entry, struct globs *globs, struct thinning thinning,
		     struct buffer *drafts, struct error *err)
{
	struct part part = { 0 };
	size_t matches = globs->matches;
	int rc;
	if ((rc = catalog_open_part(service, commit, entry, &part.manifest, err)) < 0 ||
	    (rc = manifest_read_layout(part.manifest, true, &part.layout, &part.nan_counts, err)) <
		    0 ||
	    (rc = drop_matches(&part.layout, globs, err)) < 0 || globs->matches == matches ||
	    (rc = drop_blobs(&part, thinning.tally, err)) < 0 || thinning.dry_run)
		goto out;

	struct draft *draft = buffer_extend(drafts, sizeof(*draft));
	if (draft)
		draft->fd = -1;
	rc = draft ? write_part(&service->store, &part, draft, err) : error_memory(err);
	if (rc == 0) {
		entry->manifest = draft->number;
		entry->logical_bytes = part.layout.stream_bytes;
	}
out:
	buffer_free(&part.chunks);
	layout_free(&part.layout);
	manifest_close(part.manifest);
	return rc;
}

int thin_checkpoint(struct service *service, uint64_t run, int64_t id, struct thinning thinning,
		    struct thinned *thinned, struct error *err)
{
	struct commit commit = { 0 };
	struct buffer drafts = { 0 };
	struct globs globs = { 0 };
	int rc = index_checkpoint_get(service->index, run, id, &commit, err);
	for (size_t i = 0; rc == 0 && i < json_array_size(thinning.rules); i++) {
		const char *pattern = json_string_value(
			json_object_get(json_array_get(thinning.rules, i), "glob"));
		if (thinning.chosen & 1U << i && !json_object_get(commit.thin_globs, pattern))
			globs.patterns[globs.count++] = pattern;
	}
	for (size_t i = 0; rc == 0 && globs.count > 0 && i < commit_part_count(&commit); i++)
		rc = thin_part(service, &commit, commit_part_at(&commit, i), &globs, thinning,
			       &drafts, err);

	/* One that matched nothing is noted too, or every commit would try it again. */
	for (size_t i = 0; rc == 0 && i < globs.count; i++)
		if (json_object_set_new(commit.thin_globs, globs.patterns[i],
					json_boolean(globs.matched[i])) < 0)
			rc = error_memory(err);
	size_t draft_count = BUFFER_COUNT(&drafts, struct draft);
	if (rc == 0 && globs.count > 0 && !thinning.dry_run)
		rc = catalog_write_commit(service, &commit, BUFFER_ITEMS(&drafts, struct draft),
					  draft_count, err);
	*thinned = (struct thinned){ .dropped = rc == 0 && globs.matches > 0,
				     .lacks_parts = commit_part_count(&commit) < commit.ranks };
	for (size_t i = 0; i < json_array_size(thinning.rules); i++)
		if (field_flag(commit.thin_globs,
			       field_text(json_array_get(thinning.rules, i), "glob")))
			thinned->matched |= 1U << i;

	/* A new manifest starts out unmarked, whatever chunks it has kept. */
	for (size_t i = 0; rc == 0 && commit.damaged && i < draft_count; i++)
		rc = health_review_manifest(service, commit.uid,
					    BUFFER_ITEMS(&drafts, struct draft)[i].number, err);

	for (size_t i = 0; i < draft_count; i++)
		draft_discard(&service->store, &BUFFER_ITEMS(&drafts, struct draft)[i]);
	buffer_free(&drafts);
	commit_free(&commit);
	return rc;
}
