#include "client/mirror/generation.h"

#include "client/mirror/view.h"
#include "client/remote/marks.h"
#include "proto/field.h"
#include "proto/rules/lineage.h"

#include <string.h>
#include <sys/param.h>

#define TAKE_TRIES 4

json_t *generation_choose(const struct remote_run *run, const json_t *store, const json_t *remote,
			  struct candidate candidate)
{
	json_t *record = json_object_get(store, "mirror");
	bool is_same_mirror = strcmp(field_text(record, "address"), run->remote->address) == 0;
	json_t *own = is_same_mirror ? json_object_get(record, "generation") : NULL;
	const json_t *marks = json_object_get(remote, "marks");
	int64_t highest =
		MAX(candidate.generation, MAX(view_generation(store), view_generation(remote)));

	/* A guest, or a job that is about to be refused, must not displace the one that is running.
	 */
	if (own && field_flag(store, "held") && !candidate.holds_run)
		return json_incref(own);

	/* A store goes on with its generation as long as no other has come after it. A job of many
	 * ranks may have other stores than the last one had, and so takes a new one. */
	bool is_heir = strcmp(field_text(own, "writer"), candidate.writer) == 0 ||
		       (candidate.ranks == 1 && field_integer(own, "ranks") == 1);
	bool is_latest =
		field_integer(own, "number") == highest &&
		(!remote || strcmp(field_text(marks, "writer"), field_text(own, "writer")) == 0);
	if (own && is_heir && is_latest)
		return json_incref(own);

	/* Another rank of this job may have been first. */
	bool is_taken = candidate.ranks > 1 && field_integer(marks, "generation") == highest &&
			strcmp(field_text(marks, "writer"), candidate.writer) == 0;
	int64_t number = is_taken ? highest : highest + 1;
	for (int tries = 0; remote && !is_taken && tries < TAKE_TRIES; tries++) {
		struct error ignored;
		int rc = generation_take(run, number, candidate.writer, &ignored);
		is_taken = rc == 0;
		if (rc != ERROR_CONFLICT)
			break;
		number++;
	}
	int64_t seen = MAX(candidate.position,
			   checkpoint_place(last_of(view_checkpoints(remote))).position);
	return json_pack("{s:I,s:s,s:I,s:o*}", "number", (json_int_t)number, "writer",
			 candidate.writer, "ranks", (json_int_t)candidate.ranks, "seen",
			 is_taken ? NULL : json_integer(seen));
}
