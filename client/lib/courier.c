/* The C API's calls for remotes. */
#include "client/lib/courier.h"

#include "client/lib/info.h"
#include "client/remote/lookup.h"
#include "client/remote/revise.h"
#include "client/remote/sweep.h"
#include "proto/field.h"
#include "proto/policy.h"

#include <inttypes.h>
#include <string.h>

int courier_check(const struct courier_order *order, const json_t *checkpoint, struct error *err)
{
	const struct ckpt_remote_options *options = &order->options;
	if (options->uuid && strcmp(options->uuid, field_text(checkpoint, "uuid")) != 0)
		return error_set(err, ERROR_CONFLICT, "%s@id:%lld has the UUID %s, and not %s",
				 order->ref.run, field_integer(checkpoint, "id"),
				 field_text(checkpoint, "uuid"), options->uuid);
	if (options->one_rank && options->rank >= field_integer(checkpoint, "ranks"))
		return error_set(err, ERROR_INVALID, "%s@%lld has %lld ranks, so no rank %" PRIu32,
				 order->ref.run, field_integer(checkpoint, "step"),
				 field_integer(checkpoint, "ranks"), options->rank);
	return 0;
}

int courier_result(json_t *checkpoint, uint64_t transferred_bytes, json_t **result,
		   struct error *err)
{
	json_t *made = json_copy(checkpoint);
	if (json_object_set_new(made, "transferred_bytes",
				json_integer((json_int_t)transferred_bytes)) < 0) {
		json_decref(made);
		return error_memory(err);
	}
	*result = made;
	return 0;
}

static int order_run(ckpt_client *client, struct courier_order order,
		     const struct ckpt_remote_options *options, int64_t *id)
{
	struct error *err = api_error();
	if (!client)
		return error_set(err, ERROR_INVALID, "the client is NULL");
	json_t *result = NULL;
	int rc = api_options(options, &order.options, sizeof(order.options), err);
	if (rc == 0)
		rc = (order.parts || order.commit ? courier_push : courier_pull)(client, &order,
										 &result, err);
	if (rc == 0 && id)
		*id = field_integer(result, "id");
	json_decref(result);
	return rc;
}

static struct courier_order order_for(const char *run, const char *which, const char *remote,
				      bool parts, bool commit)
{
	return (struct courier_order){ .ref = { .run = run, .which = which, .remote = remote },
				       .parts = parts,
				       .commit = commit };
}

int ckpt_push_parts(ckpt_client *client, const char *run, const char *which, const char *remote,
		    const struct ckpt_remote_options *options)
{
	return order_run(client, order_for(run, which, remote, true, false), options, NULL);
}

int ckpt_push_commit(ckpt_client *client, const char *run, const char *which, const char *remote,
		     const struct ckpt_remote_options *options)
{
	return order_run(client, order_for(run, which, remote, false, true), options, NULL);
}

int ckpt_push(ckpt_client *client, const char *run, const char *which, const char *remote,
	      const struct ckpt_remote_options *options)
{
	return order_run(client, order_for(run, which, remote, true, true), options, NULL);
}

int ckpt_pull(ckpt_client *client, const char *run, const char *which, const char *remote,
	      const struct ckpt_remote_options *options, int64_t *id)
{
	return order_run(client, order_for(run, which, remote, false, false), options, id);
}

static int remote_open_with(const char *address, const struct ckpt_remote_options *options,
			    struct remote **remote, struct error *err)
{
	struct ckpt_remote_options own;
	int rc = api_options(options, &own, sizeof(own), err);
	if (rc < 0)
		return rc;
	return remote_open(address,
			   own.timeout_ms > 0 ? deadline_in(own.timeout_ms) : DEADLINE_NEVER,
			   remote, err);
}

int ckpt_remote_list(const char *remote, const char *run, const struct ckpt_remote_options *options,
		     ckpt_list **list)
{
	struct error *err = api_error();
	if (!list)
		return error_set(err, ERROR_INVALID, "ckpt_remote_list: `list` is NULL");
	struct remote *opened = NULL;
	struct remote_run place;
	json_t *items = NULL;
	int rc;
	if ((rc = remote_open_with(remote, options, &opened, err)) == 0 &&
	    (rc = remote_run_init(&place, opened, run, err)) == 0 &&
	    (rc = lookup_checkpoints(&place, &items, err)) == 0)
		rc = list_from_json(items, list, err);
	json_decref(items);
	remote_close(opened);
	return rc;
}

int ckpt_remote_prune(const char *remote, const char *run, const struct ckpt_pair *policy,
		      size_t policy_count, const struct ckpt_remote_options *options)
{
	struct error *err = api_error();
	if (!run || (policy_count && !policy))
		return error_set(err, ERROR_INVALID,
				 "ckpt_remote_prune: `run` or `policy` is NULL");
	struct sweep_plan plan = { .run = run, .policy = policy_count ? json_object() : NULL };
	int rc = policy_count && !plan.policy ? error_memory(err) : 0;
	for (size_t i = 0; rc == 0 && i < policy_count; i++)
		rc = policy_add(plan.policy, policy[i].name ? policy[i].name : "",
				policy[i].value ? policy[i].value : "", err);

	struct remote *opened = NULL;
	json_t *report = NULL;
	if (rc == 0 && (rc = remote_open_with(remote, options, &opened, err)) == 0)
		rc = sweep_remote(opened, plan, &report, err);
	json_decref(report);
	json_decref(plan.policy);
	remote_close(opened);
	return rc;
}

/* Without a `tag` it removes, and `flag` forces that; with one, `flag` takes it off. */
static int revision_run(const char *remote, struct revision revision, const char *tag, bool flag,
			const struct ckpt_remote_options *options)
{
	struct error *err = api_error();
	struct ckpt_remote_options own;
	struct remote *opened = NULL;
	json_t *checkpoint = NULL;
	int rc;
	if ((rc = api_options(options, &own, sizeof(own), err)) == 0 &&
	    (rc = remote_open_with(remote, options, &opened, err)) == 0) {
		revision.uuid = own.uuid;
		rc = tag ? revise_tag(opened, revision, tag, flag, &checkpoint, err)
			 : revise_remove(opened, revision, flag, &checkpoint, err);
	}
	json_decref(checkpoint);
	remote_close(opened);
	return rc;
}

int ckpt_remote_tag(const char *remote, const char *run, const char *which, const char *tag,
		    const struct ckpt_remote_options *options)
{
	return revision_run(remote, (struct revision){ run, which, NULL }, tag ? tag : "", false,
			    options);
}

int ckpt_remote_untag(const char *remote, const char *run, const char *which, const char *tag,
		      const struct ckpt_remote_options *options)
{
	return revision_run(remote, (struct revision){ run, which, NULL }, tag ? tag : "", true,
			    options);
}

int ckpt_remote_remove(const char *remote, const char *run, const char *which, bool force,
		       const struct ckpt_remote_options *options)
{
	return revision_run(remote, (struct revision){ run, which, NULL }, NULL, force, options);
}
