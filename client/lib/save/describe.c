/* Checks a caller's metrics, tags, policy and other options, and turns them into the JSON that
 * describes the checkpoint in a save request. */
#include "client/lib/core/api.h"
#include "client/lib/core/process.h"
#include "client/lib/save/save.h"
#include "proto/limits.h"
#include "proto/name.h"
#include "proto/rules/policy.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

/* Adds an empty container to the description, which owns it. */
static json_t *section(json_t *description, const char *name, json_t *container)
{
	return json_object_set_new(description, name, container) == 0 ? container : NULL;
}

static int label_add(json_t *object, const char *what, const char *name, json_t *value,
		     struct error *err)
{
	int rc = name ? label_check(name, what, err)
		      : error_set(err, ERROR_INVALID, "a %s is NULL", what);
	if (rc == 0 && json_object_get(object, name))
		rc = error_set(err, ERROR_INVALID, "the %s \"%s\" is given twice", what, name);
	if (rc == 0 && !value)
		rc = error_set(err, ERROR_INVALID, "the value of \"%s\" is not UTF-8 text", name);
	if (rc == 0 && json_object_set(object, name, value) < 0)
		rc = error_memory(err);
	json_decref(value);
	return rc;
}

static int add_metrics(json_t *description, const struct ckpt_save_options *options,
		       struct error *err)
{
	if (options->metric_count > METRICS_MAX)
		return error_set(err, ERROR_INVALID, "%zu metrics are more than the limit of %d",
				 options->metric_count, METRICS_MAX);
	json_t *metrics = section(description, "metrics", json_object());
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < options->metric_count; i++)
		rc = label_add(metrics, "metric name", options->metrics[i].name,
			       json_metric(options->metrics[i].value), err);
	return rc;
}

static int add_pairs(json_t *object, const char *what, const struct ckpt_pair *pairs, size_t count,
		     struct error *err)
{
	/* This is checked before the values are copied, which memory may not allow. */
	size_t size_bytes = 0;
	for (size_t i = 0; i < count; i++)
		size_bytes += pairs[i].value ? strlen(pairs[i].value) : 0;
	if (size_bytes > REQUEST_JSON_BYTES_MAX)
		return error_set(err, ERROR_INVALID,
				 "the metadata takes %zu bytes, and the limit is 1 MiB; put large "
				 "values in the state",
				 size_bytes);

	int rc = 0;
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = label_add(object, what, pairs[i].name, json_string(pairs[i].value), err);
	return rc;
}

static int add_tags(json_t *description, const struct ckpt_save_options *options, struct error *err)
{
	if (options->tag_count > TAGS_MAX)
		return error_set(err, ERROR_INVALID, "%zu tags are more than the limit of %d",
				 options->tag_count, TAGS_MAX);
	json_t *tags = section(description, "tags", json_array());
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < options->tag_count; i++) {
		rc = tag_check(options->tags[i] ? options->tags[i] : "", err);
		if (rc == 0 && json_array_append_new(tags, json_string(options->tags[i])) < 0)
			rc = error_memory(err);
	}
	return rc;
}

int policy_of_pairs(const struct ckpt_pair *rules, size_t count, json_t **policy, struct error *err)
{
	json_t *made = count ? json_object() : NULL;
	int rc = count && !made ? error_memory(err) : 0;
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = policy_add(made, rules[i].name ? rules[i].name : "",
				rules[i].value ? rules[i].value : "", err);
	if (rc < 0)
		json_decref(made);
	else
		*policy = made;
	return rc;
}

static int add_policy(json_t *description, const struct ckpt_save_options *options,
		      struct error *err)
{
	json_t *policy = NULL;
	int rc = policy_of_pairs(options->policy, options->policy_count, &policy, err);
	return policy && !section(description, "policy", policy) ? error_memory(err) : rc;
}

static int add_part(json_t *description, const struct ckpt_save_options *options, struct error *err)
{
	if (options->ranks > 1 && (options->id <= 0 || !options->uuid || !options->writer))
		return error_set(
			err, ERROR_INVALID,
			"a part of many needs the id, uuid and writer that the ranks agreed "
			"on; see ckpt_propose");
	json_t *part = json_pack("{s:I, s:I, s:I, s:I, s:s*, s:s*}", "id", (json_int_t)options->id,
				 "after_id", (json_int_t)options->after_id, "rank",
				 (json_int_t)options->rank, "ranks",
				 (json_int_t)(options->ranks ? options->ranks : 1), "uuid",
				 options->uuid, "writer", options->writer);
	if (!part)
		return error_set(err, ERROR_INVALID, "the uuid or the writer is not UTF-8 text");
	return json_object_update_new(description, part) < 0 ? error_memory(err) : 0;
}

int ckpt_check_policy(const struct ckpt_pair *policy, size_t policy_count)
{
	struct error *err = api_error();
	if (policy_count && !policy)
		return error_set(err, ERROR_INVALID, "ckpt_check_policy: `policy` is NULL");
	json_t *checked = NULL;
	int rc = policy_of_pairs(policy, policy_count, &checked, err);
	json_decref(checked);
	return rc;
}

static int add_options(json_t *description, const struct ckpt_save_options *given,
		       struct error *err)
{
	struct ckpt_save_options options;
	int rc = api_options(given, &options, sizeof(options), err);
	if (rc < 0)
		return rc;
	if ((options.metric_count && !options.metrics) || (options.meta_count && !options.meta) ||
	    (options.version_count && !options.versions) || (options.tag_count && !options.tags) ||
	    (options.policy_count && !options.policy))
		return error_set(err, ERROR_INVALID, "a save option has a count but no array");

	rc = add_metrics(description, &options, err);
	if (rc == 0)
		rc = add_pairs(section(description, "meta", json_object()), "metadata key",
			       options.meta, options.meta_count, err);
	if (rc == 0)
		rc = add_pairs(section(description, "versions", json_object()), "framework name",
			       options.versions, options.version_count, err);
	if (rc == 0)
		rc = add_tags(description, &options, err);
	if (rc == 0)
		rc = add_part(description, &options, err);
	return rc < 0 ? rc : add_policy(description, &options, err);
}

int save_describe(const char *run, int64_t step, const struct ckpt_save_options *options,
		  json_t **description, struct error *err)
{
	int rc = run_name_check(run ? run : "", err);
	if (rc < 0)
		return rc;
	if (step < 0 && step != CKPT_NEXT_STEP)
		return error_set(err, ERROR_INVALID, "the step is %lld, and cannot be negative",
				 (long long)step);

	struct uuid uuid;
	rc = uuid_random(&uuid);
	if (rc < 0)
		return error_errno(err, rc, "get random bytes");
	char host[HOST_NAME_MAX + 1] = "";
	gethostname(host, HOST_NAME_MAX);

	/* What the save continues is unknown until lineage_describe fills it in. If nothing
	 * does, the daemon goes by the step. */
	json_t *made = json_pack("{s:s, s:s, s:o, s:{s:b}}", "run", run, "uuid", uuid.text, "host",
				 json_text(host), "continues", "unknown", true);
	if (!made || (step >= 0 && json_object_set_new(made, "step", json_integer(step)) < 0))
		rc = error_memory(err);
	else
		rc = add_options(made, options, err);
	if (rc == 0)
		*description = json_incref(made);
	json_decref(made);
	return rc;
}
