/* An S3 prefix as a remote. It relies on reads and listings seeing every finished write. */
#include "client/remote/s3/s3.h"

#include "client/remote/s3/xml.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct listing {
	struct s3 *s3;
	enum listing_of kind;
	json_t *entries;
	struct buffer prefix; /* in the bucket */
	size_t folder_bytes;  /* of the prefix */
	struct buffer key, value;
	struct buffer token, upload_marker; /* where the next page begins */
};

static int entry_add(struct listing *listing, struct cursor entry, struct error *err)
{
	bool is_folder = listing->kind == LIST_FOLDERS;
	const char *key = xml_text(entry, is_folder ? "Prefix" : "Key", &listing->key);
	if (strncmp(key, buffer_text(&listing->prefix), listing->prefix.size) != 0)
		return listing->key.failed ? error_memory(err) : 0;
	const char *name = key + listing->folder_bytes;
	size_t length = strcspn(name, "/");
	if (length == 0 || (name[length] && !is_folder))
		return 0;

	int rc;
	if (listing->kind == LIST_UNFINISHED) {
		rc = json_object_set_new_nocheck(listing->entries,
						 xml_text(entry, "UploadId", &listing->value),
						 json_string_nocheck(name));
	} else {
		listing->key.data[listing->folder_bytes + length] = '\0';
		json_int_t size = strtoll(xml_text(entry, "Size", &listing->value), NULL, 10);
		rc = json_object_set_new_nocheck(listing->entries, name, json_integer(size));
	}
	return rc < 0 || listing->value.failed ? error_memory(err) : 0;
}

static const char *unless_empty(struct buffer *text)
{
	return text->size ? buffer_text(text) : NULL;
}

static struct s3_call page_request(struct listing *listing)
{
	/* MinIO takes this listing's prefix for a whole key, and lists every upload without one. */
	const char *uploads_prefix = listing->s3->is_minio ? NULL : buffer_text(&listing->prefix);
	if (listing->kind == LIST_UNFINISHED)
		return (struct s3_call){
			.target = { "GET",
				    NULL,
				    { { "key-marker", unless_empty(&listing->token) },
				      { "prefix", uploads_prefix },
				      { "upload-id-marker", unless_empty(&listing->upload_marker) },
				      { "uploads", "" } } },
			.result = "ListMultipartUploadsResult",
		};
	return (struct s3_call){
		.target = { "GET",
			    NULL,
			    { { "continuation-token", unless_empty(&listing->token) },
			      { "delimiter", "/" },
			      { "list-type", "2" },
			      { "prefix", buffer_text(&listing->prefix) } } },
		.result = "ListBucketResult",
	};
}

/* Takes the marker of the next page, and says whether it differs from the last. */
static bool marker_advance(struct listing *listing, struct cursor page, const char *name,
			   struct buffer *marker)
{
	bool moved = strcmp(xml_text(page, name, &listing->value), buffer_text(marker)) != 0;
	xml_text(page, name, marker);
	return moved;
}

/* A page may be empty and still not the last. */
static int page_read(struct listing *listing, struct cursor page, bool *more, struct error *err)
{
	static const char *const elements[] = {
		[LIST_OBJECTS] = "Contents",
		[LIST_FOLDERS] = "CommonPrefixes",
		[LIST_UNFINISHED] = "Upload",
	};
	int rc = 0;
	for (struct cursor in = page, entry;
	     rc == 0 && xml_next(&in, elements[listing->kind], &entry);)
		rc = entry_add(listing, entry, err);
	*more = strcmp(xml_text(page, "IsTruncated", &listing->value), "true") == 0;
	bool moved = marker_advance(listing, page,
				    listing->kind == LIST_UNFINISHED ? "NextKeyMarker"
								     : "NextContinuationToken",
				    &listing->token);
	moved |= marker_advance(listing, page, "NextUploadIdMarker", &listing->upload_marker);
	if (rc == 0 && *more && (!moved || listing->token.size + listing->upload_marker.size == 0))
		return error_set(err, -EPROTO, "%s cut a listing short and names no next page",
				 listing->s3->remote.address);
	return rc;
}

static int s3_list(struct remote *remote, enum listing_of kind, const char *folder,
		   const char *prefix, json_t *entries, struct error *err)
{
	struct listing listing = { .s3 = (struct s3 *)remote, .kind = kind, .entries = entries };
	buffer_printf(&listing.prefix, "%s%s%s", listing.s3->settings.prefix, folder, prefix);
	listing.folder_bytes = listing.prefix.size - strlen(prefix);
	int rc = listing.prefix.failed ? error_memory(err) : 0;
	for (bool more = true; rc == 0 && more;) {
		struct s3_call call = page_request(&listing);
		rc = s3_call(listing.s3, &call, err);
		if (rc == 0)
			rc = page_read(&listing, call.contents, &more, err);
		buffer_free(&call.reply.body);
	}
	buffer_free(&listing.prefix);
	buffer_free(&listing.key);
	buffer_free(&listing.value);
	buffer_free(&listing.token);
	buffer_free(&listing.upload_marker);
	return rc;
}

static int s3_get(struct remote *remote, const char *key, struct download *download,
		  struct error *err)
{
	struct s3_call call = { .target = { "GET", key }, .download = download };
	snprintf(call.target.range, sizeof(call.target.range), "bytes=%" PRIu64 "-%" PRIu64,
		 download->offset, download->offset + download->most_bytes - 1);
	int rc = s3_call((struct s3 *)remote, &call, err);
	buffer_free(&call.reply.body);
	return rc;
}

static int s3_remove(struct remote *remote, const char *key, struct error *err)
{
	struct s3_call call = { .target = { "DELETE", key } };
	int rc = s3_call((struct s3 *)remote, &call, err);
	buffer_free(&call.reply.body);
	return rc == -ENOENT ? 0 : rc;
}

static void s3_close(struct remote *remote)
{
	struct s3 *s3 = (struct s3 *)remote;
	credentials_close(s3->credentials);
	http_close(s3->http);
	arena_free(&s3->settings.arena);
	free(s3);
}

static const struct remote_ops s3_ops = {
	.list = s3_list,
	.get = s3_get,
	.put = s3_put,
	.remove = s3_remove,
	.abandon = s3_abandon,
	.close = s3_close,
};

int remote_s3_new(const char *bucket_and_prefix, struct remote **remote, struct error *err)
{
	struct s3 *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	made->remote.ops = &s3_ops;
	made->first_patience_s = S3_FIRST_PATIENCE_S;
	made->patience_s = S3_PATIENCE_S;
	pthread_mutex_init(&made->mutex, NULL);
	int rc = s3_settings_load(&made->settings, bucket_and_prefix, err);
	if (rc == 0)
		rc = http_open(made->settings.ca_bundle, &made->http, err);
	if (rc == 0)
		rc = credentials_open(&made->settings, made->http, &made->credentials, err);
	if (rc < 0)
		s3_close(&made->remote);
	else
		*remote = &made->remote;
	return rc;
}
