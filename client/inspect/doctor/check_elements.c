/* The checks that depend on what tensors hold. */
#include "client/inspect/doctor/check.h"
#include "client/inspect/element.h"
#include "client/inspect/ranking.h"
#include "proto/limits.h"
#include "proto/quantity.h"
#include "proto/rules/divergence.h"

#include <inttypes.h>

/* Small tensors are equal for good reasons: tables of frequencies, the moments of two biases that
 * get one gradient. Integers more so: position ids, random states. */
#define DUPLICATE_FLOAT_BYTES_MIN KIB
#define DUPLICATE_OTHER_BYTES_MIN (64 * KIB)

/* Copies are worth a word once they take this much, or this share of all tensors. */
#define DUPLICATE_WASTE_BYTES (64 * MIB)
#define DUPLICATE_WASTE_SHARE 100

#define ADVICE_RESUME "Resume from before training diverged: in a store, that is RUN@healthy."
#define ADVICE_OTHER_COPY "Use another copy, or an earlier checkpoint."

static bool is_about_the_data(int rc)
{
	return rc == ERROR_DAMAGED || rc == ERROR_UNSUPPORTED;
}

/* A stored checkpoint is checked too, since a file may have been damaged before it was put. */
int check_crcs(struct checkup *checkup, struct error *err)
{
	struct source *source = checkup->catalog->source;
	for (uint32_t i = 0; i < source->checksum_count; i++) {
		const struct checksum *checksum = &source->checksums[i];
		struct finding finding = { "damaged", "", checksum->file, ADVICE_OTHER_COPY };
		int rc = source_verify_checksum(source, checksum, &finding.key, err);
		if (rc == ERROR_DAMAGED)
			checkup_add(checkup, finding, "%s", err->message);
		else if (rc < 0)
			return rc;
	}
	return 0;
}

/* Some masks are named as weights are, such as the "bias" of an attention layer. They hold only
 * -inf and 0. A number without dimensions may be a best loss so far, which starts at infinity. */
static bool has_overflowed(const struct leaf *leaf, const struct census *census)
{
	bool is_mask = census->infinite == census->minus_infinite && census->zero > 0 &&
		       census->other == 0;
	return census->infinite > 0 && !is_mask && leaf->tensor->dims > 0 &&
	       key_names_weights(leaf->key);
}

int check_nan(struct checkup *checkup, struct error *err)
{
	catalog_foreach(leaf, checkup->catalog) {
		if (!leaf->tensor || leaf->tie)
			continue;
		struct census census = { 0 };
		int rc = view_take_census((struct view){ checkup->catalog->source, leaf->tensor },
					  &census, err);
		if (rc < 0 && !is_about_the_data(rc))
			return rc;
		if (rc < 0)
			checkup_add(
				checkup,
				(struct finding){ rc == ERROR_DAMAGED ? "damaged" : "unsupported",
						  leaf->key, leaf->file, ADVICE_OTHER_COPY },
				"%s", err->message);
		else if (census.nan)
			checkup_add(checkup,
				    (struct finding){ "nan", leaf->key, leaf->file, ADVICE_RESUME },
				    "%" PRIu64 " of %" PRIu64 " elements %s NaN", census.nan,
				    tensor_elements(leaf->tensor), census.nan == 1 ? "is" : "are");
		else if (has_overflowed(leaf, &census))
			checkup_add(checkup,
				    (struct finding){ "inf", leaf->key, leaf->file, ADVICE_RESUME },
				    "%" PRIu64 " of %" PRIu64 " elements %s infinite",
				    census.infinite, tensor_elements(leaf->tensor),
				    census.infinite == 1 ? "is" : "are");
	}
	return 0;
}

static bool may_be_duplicate(const struct leaf *leaf)
{
	if (!leaf->tensor || leaf->tie)
		return false;
	return tensor_bytes(leaf->tensor) >= (element_is_inexact(element_dtype(leaf->tensor))
						      ? DUPLICATE_FLOAT_BYTES_MIN
						      : DUPLICATE_OTHER_BYTES_MIN);
}

static bool wastes_much(const struct checkup *checkup, struct rank_run copies)
{
	const struct leaf *first = copies.ranks[0].item;
	uint64_t waste = 0;
	for (size_t i = 1; i < copies.count; i++)
		waste = bytes_add(waste, tensor_bytes(first->tensor));
	return waste && (waste >= DUPLICATE_WASTE_BYTES ||
			 waste >= checkup->root->implied_bytes / DUPLICATE_WASTE_SHARE);
}

/* Reports copies, unless they are constants or masks, like fresh biases, which are equal by
 * nature. */
static int report_copies(struct checkup *checkup, struct rank_run copies, struct error *err)
{
	const struct leaf *first = copies.ranks[0].item;
	struct view_content content;
	int rc = view_read_content((struct view){ checkup->catalog->source, first->tensor },
				   &content, err);
	for (size_t i = 1; rc == 0 && !content.two_valued && i < copies.count; i++) {
		const struct leaf *copy = copies.ranks[i].item;
		checkup_add(
			checkup,
			(struct finding){ "duplicate", copy->key, copy->file,
					  "If they are meant to be tied, tie them before saving; "
					  "otherwise `ckpt edit --drop` the copy." },
			"a separate copy of %s (%s)", first->key,
			size_text(tensor_bytes(copy->tensor)).text);
	}
	return is_about_the_data(rc) ? 0 : rc;
}

/* Tensors that cannot be read are left to the other checks. */
static int check_alike(struct checkup *checkup, struct rank_run alike, struct error *err)
{
	struct ranking contents = { 0 };
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < alike.count; i++) {
		const struct leaf *leaf = alike.ranks[i].item;
		struct view view = { checkup->catalog->source, leaf->tensor };
		struct view_content content;
		bool known = false;
		rc = view_digest(view, &content.hash, &known, err);
		if (rc == 0 && !known)
			rc = view_read_content(view, &content, err);
		if (rc == 0)
			ranking_add(&contents, content.hash, leaf);
		else if (is_about_the_data(rc))
			rc = 0;
	}
	if (rc == 0)
		rc = ranking_sort(&contents, err);
	if (rc == 0)
		ranking_foreach(copies, &contents)
			if (rc == 0 && wastes_much(checkup, copies))
				rc = report_copies(checkup, copies, err);
	ranking_free(&contents);
	return rc;
}

int check_duplicates(struct checkup *checkup, struct error *err)
{
	struct ranking forms = { 0 };
	catalog_foreach(leaf, checkup->catalog)
		if (may_be_duplicate(leaf) &&
		    tensor_read_check(checkup->catalog->source,
				      &(struct tensor_read){ .tensor = leaf->tensor }, err) == 0)
			ranking_add(&forms, ranking_hash_text(leaf->tree, view_form(leaf->tensor)),
				    leaf);
	int rc = ranking_sort(&forms, err);
	ranking_foreach(alike, &forms)
		if (rc == 0 && wastes_much(checkup, alike))
			rc = check_alike(checkup, alike, err);
	ranking_free(&forms);
	return rc;
}
