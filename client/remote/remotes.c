/* The C API's calls for remotes. */
#include "client/lib/core/info.h"
#include "client/lib/save/save.h"
#include "client/remote/lookup.h"
#include "client/remote/revise.h"
#include "client/remote/sweep.h"
#include "client/remote/transfer/transfer.h"
#include "proto/field.h"

static int order_run(ckpt_client *client, struct transfer_order order,
		     const struct ckpt_remote_options *options, int64_t *id)
{
	struct error *err = api_error();
	if (!client)
		return error_set(err, ERROR_INVALID, "the client is NULL");
	json_t *result = NULL;
	int rc = api_options(options, &order.options, sizeof(order.options), err);
	if (rc == 0)
		rc = (order.parts || order.commit ? push_checkpoint
						  : pull_checkpoint)(client, &order, &result, err);
	if (rc == 0 && id)
		*id = field_integer(result, "id");
	json_decref(result);
	return rc;
}

static struct transfer_order order_for(const char *run, const char *which, const char *remote,
				       bool parts, bool commit)
{
	return (struct transfer_order){ .ref = { .run = run, .which = which, .remote = remote },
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
	struct error failure = { 0 };
	struct sweep_plan plan = { .run = run, .failure = &failure };
	int rc = policy_of_pairs(policy, policy_count, &plan.policy, err);

	struct remote *opened = NULL;
	json_t *report = NULL;
	if (rc == 0 && (rc = remote_open_with(remote, options, &opened, err)) == 0)
		rc = sweep_remote(opened, plan, &report, err);
	if (rc == 0 && (rc = failure.code) < 0)
		*err = failure;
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
	return revision_run(remote, (struct revision){ .run = run, .which = which }, tag ? tag : "",
			    false, options);
}

int ckpt_remote_untag(const char *remote, const char *run, const char *which, const char *tag,
		      const struct ckpt_remote_options *options)
{
	return revision_run(remote, (struct revision){ .run = run, .which = which }, tag ? tag : "",
			    true, options);
}

int ckpt_remote_remove(const char *remote, const char *run, const char *which, bool force,
		       const struct ckpt_remote_options *options)
{
	return revision_run(remote, (struct revision){ .run = run, .which = which }, NULL, force,
			    options);
}
