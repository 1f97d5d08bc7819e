/* Chooses the backend that an address names. */
#include "client/remote/remote.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

int remote_check_address(const char *address, struct error *err)
{
	if (!address || !*address)
		return error_set(err, ERROR_INVALID,
				 "the remote is empty; give s3://BUCKET/PREFIX or a folder");
	if (strncasecmp(address, "s3://", 5) == 0 &&
	    memchr(address, '@', 5 + strcspn(address + 5, "/")))
		return error_set(err, ERROR_INVALID,
				 "a bucket's name has no @; credentials and endpoints go in AWS_* "
				 "variables");
	if (strncasecmp(address, "s3://", 5) == 0 || strncmp(address, "file:///", 8) == 0)
		return 0;

	/* The HOST:PATH of scp or rclone must not pass for a folder on this node. Only the scheme
	 * is shown, since a URL may hold a password. */
	size_t scheme = strcspn(address, ":/");
	if (address[scheme] == ':')
		return error_set(err, ERROR_INVALID,
				 "this \"%.*s:\" address is no remote; give s3://BUCKET/PREFIX, "
				 "with AWS_ENDPOINT_URL for another provider, or a folder, as "
				 "./NAME if its name has a colon",
				 (int)scheme, address);
	return 0;
}

int remote_open(const char *address, struct deadline deadline, struct remote **remote,
		struct error *err)
{
	struct remote *made;
	int rc = remote_check_address(address, err);
	if (rc == 0 && strncasecmp(address, "s3://", 5) == 0)
		rc = remote_s3_new(address + 5, &made, err);
	else if (rc == 0)
		rc = remote_folder_new(address + (strncmp(address, "file:///", 8) == 0 ? 7 : 0),
				       &made, err);
	if (rc < 0)
		return rc;
	made->deadline = deadline;
	made->address = strdup(address);
	if (!made->address) {
		remote_close(made);
		return error_memory(err);
	}
	*remote = made;
	return 0;
}

void remote_close(struct remote *remote)
{
	if (!remote)
		return;
	free(remote->address);
	json_decref(remote->known_commits);
	json_decref(remote->known_bundles);
	remote->ops->close(remote);
}

int remote_list(struct remote *remote, enum listing_of kind, const char *folder, const char *prefix,
		json_t **entries, struct error *err)
{
	json_t *made = json_object();
	int rc = made ? remote->ops->list(remote, kind, folder, prefix, made, err)
		      : error_memory(err);
	if (rc < 0)
		json_decref(made);
	else
		*entries = made;
	return rc;
}

static int buffer_view(void *context, uint32_t thread, uint64_t offset, uint64_t most,
		       struct span *span, struct error *err)
{
	(void)thread, (void)err;
	*span = (struct span){ ((const struct buffer *)context)->data + offset, most };
	return 0;
}

struct upload upload_of_buffer(struct buffer *buffer)
{
	return (struct upload){ .size_bytes = buffer->size,
				.step_bytes = buffer->size,
				.view = buffer_view,
				.context = buffer };
}

int remote_timeout(const struct remote *remote, struct error *err)
{
	return error_set(err, ERROR_TIMEOUT, "timed out waiting for %s", remote->address);
}

int remote_nonce(uint64_t *nonce, struct error *err)
{
	if (getrandom(nonce, sizeof(*nonce), 0) != sizeof(*nonce))
		return error_errno(err, -EIO, "get random bytes");
	return 0;
}
