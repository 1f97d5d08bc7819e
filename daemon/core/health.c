/* The index does not record which manifests use a chunk, so this reads the manifests. That is slow,
 * but damage is rare. */
#include "daemon/core/health.h"

#include "daemon/core/chunk.h"

struct review {
	struct service *service;
	uid_t uid;
};

static int review_chunk(const struct chunk_place *chunk, void *context, struct error *err)
{
	struct review *review = context;
	bool damaged;
	int rc = chunk_is_damaged(review->service, review->uid, &chunk->digest, &damaged, err);
	return rc == 0 && damaged ? error_set(err, ERROR_DAMAGED, "a chunk is damaged") : rc;
}

int health_review_manifest(struct service *service, uid_t uid, uint64_t number, struct error *err)
{
	struct manifest *manifest = NULL;
	struct buffer contents = { 0 };
	int rc = manifest_open(&service->store, number, &manifest, err);
	if (rc == 0)
		rc = manifest_read_contents(manifest, &contents, err);
	if (rc == 0)
		rc = manifest_each_chunk(manifest, review_chunk, &(struct review){ service, uid },
					 err);
	buffer_free(&contents);
	manifest_close(manifest);

	bool unsound = store_is_unreadable(rc);
	if (rc < 0 && !unsound)
		return rc == ERROR_NOT_FOUND ? 0 : rc; /* it was deleted meanwhile */
	return index_manifest_set_damaged(service->index, number, unsound, err);
}

int health_review(struct service *service, uid_t uid, enum health_scope scope, struct error *err)
{
	bool any = false;
	int rc = scope == HEALTH_ALL ? index_has_damage(service->index, uid, &any, err) : 0;

	struct buffer manifests = { 0 };
	if (rc == 0)
		rc = index_manifests_cited(service->index, uid, !any, &manifests, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&manifests, struct indexed_manifest); i++) {
		const struct indexed_manifest *manifest =
			&BUFFER_ITEMS(&manifests, struct indexed_manifest)[i];
		rc = health_review_manifest(service, manifest->uid, manifest->number, err);
	}
	buffer_free(&manifests);
	return rc;
}
