#include "client/remote/transfer/share.h"

#include "client/remote/survey.h"
#include "client/remote/transfer/fetch.h"
#include "proto/name.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Sharing must save this much, and a 16th of the sources, to pay for depending on them. */
#define SAVING_BYTES_MIN (64 * KIB)
#define SOURCE_USE_DIVISOR 16

#define DELTA_WHOLE_BYTES_MIN KIB

/* Each push reads back one in so many of the chunks that it builds on. Otherwise rot in a frozen
 * base would spoil every checkpoint from then on. */
#define PUSHES_PER_CHECK 32

enum form {
	FORM_WHOLE,
	FORM_SAME,
	FORM_DELTA
};

/* How one chunk of the new part is to be sent. */
struct choice {
	enum form form;
	uint32_t record_bytes; /* of its own record */
	bool has_base;
	struct chunk_mark
		base; /* in the previous part: the same bytes, or else the same elements */
};

struct sharing {
	const struct sharer *sharer;
	struct part_object *part, previous;
	struct choice *choices; /* one for each chunk of `part` */

	/* Deltas are on the whole record that ends the previous chunk's chain, and not on that
	 * chunk. This starts a new chain without sending the chunk whole. */
	bool is_on_root;

	/* These are of the present choices. */
	uint64_t used_bytes[PART_SOURCES_MAX + 1]; /* by source of `previous`, itself the last */
	uint64_t own_bytes, source_bytes;
	size_t delta_count;
};

/* Gives the links that the choice needs, in the sources of the previous part. */
static size_t choice_links(const struct sharing *self, const struct choice *choice,
			   struct chunk_link links[CHUNK_CHAIN_MAX])
{
	if (choice->form == FORM_WHOLE)
		return 0;
	size_t count = part_object_chain(&self->previous, choice->base, links);
	if (choice->form == FORM_SAME || !self->is_on_root)
		return count;
	links[0] = links[count - 1];
	return 1;
}

static void choose_whole(struct sharing *self, size_t index)
{
	self->choices[index].form = FORM_WHOLE;
	self->choices[index].record_bytes = part_object_entry(self->part, index)->record_bytes;
}

static int compare_by_digest(const void *left, const void *right)
{
	return memcmp(left, right, SHA256_BYTES);
}

/* Finds the chunks that the previous part has too, wherever they are in it. */
static int find_same(struct sharing *self, struct error *err)
{
	struct known {
		uint8_t digest[SHA256_BYTES];
		struct chunk_mark mark;
	} *known = calloc(self->previous.chunk_count + 1, sizeof(*known));
	if (!known)
		return error_memory(err);
	struct chunk_mark mark = { 0 };
	for (; mark.index < self->previous.chunk_count;
	     mark = part_object_next(&self->previous, mark)) {
		memcpy(known[mark.index].digest,
		       part_object_entry(&self->previous, mark.index)->digest, SHA256_BYTES);
		known[mark.index].mark = mark;
	}
	qsort(known, mark.index, sizeof(*known), compare_by_digest);
	for (size_t i = 0; i < self->part->chunk_count; i++) {
		const struct chunk_entry *entry = part_object_entry(self->part, i);
		const struct known *same = bsearch(entry->digest, known, mark.index, sizeof(*known),
						   compare_by_digest);
		choose_whole(self, i);
		if (same && entry->record_bytes > 2 * sizeof(struct chunk_link))
			self->choices[i] = (struct choice){ .form = FORM_SAME, .base = same->mark };
	}
	free(known);
	return 0;
}

/* Gives each chunk that has changed the chunk with the same elements of the same tensor. */
static int find_bases(struct sharing *self, struct error *err)
{
	const struct part_object *part = self->part, *previous = &self->previous;
	struct layout own = { 0 }, other = { 0 };
	const struct blob **twins = NULL;
	int rc;
	if ((rc = layout_decode(part->contents.data, part->layout_bytes, false, &own, err)) == 0 &&
	    (rc = layout_decode(previous->contents.data, previous->layout_bytes, false, &other,
				err)) == 0 &&
	    other.stream_bytes == previous->stream_bytes)
		rc = layout_match_blobs(&own, &other, &twins, err);
	for (struct chunk_mark mark = { 0 }; twins && mark.index < part->chunk_count;
	     mark = part_object_next(part, mark)) {
		struct choice *choice = &self->choices[mark.index];
		uint32_t blob = layout_blob_at(&own, mark.plain_at);
		if (choice->form == FORM_SAME || !twins[blob] ||
		    choice->record_bytes < DELTA_WHOLE_BYTES_MIN)
			continue;
		choice->has_base = true;
		choice->base = part_object_find_plain(previous,
						      twins[blob]->stream_offset + mark.plain_at -
							      own.blobs[blob].stream_offset);
	}
	layout_free(&own);
	layout_free(&other);
	return rc;
}

/* Takes each delta to be as large as the previous one of that chunk, so that deltas which would not
 * fit the bounds are never computed. */
static void assume_deltas(struct sharing *self)
{
	for (size_t i = 0; i < self->part->chunk_count; i++) {
		struct choice *choice = &self->choices[i];
		if (!choice->has_base)
			continue;
		struct chunk_link links[CHUNK_CHAIN_MAX];
		size_t count = part_object_chain(&self->previous, choice->base, links);
		choose_whole(self, i);
		uint64_t chain_bytes = choice->record_bytes;
		for (size_t at = self->is_on_root ? count - 1 : 0; at < count; at++)
			chain_bytes += links[at].record_bytes;
		if (chain_bytes > CHUNK_CHAIN_BYTES_MAX ||
		    (!self->is_on_root && count == CHUNK_CHAIN_MAX))
			continue;
		choice->form = FORM_DELTA;
		choice->record_bytes = count > 1 ? links[0].record_bytes : 0;
	}
}

static void tally(struct sharing *self)
{
	memset(self->used_bytes, 0, sizeof(self->used_bytes));
	self->own_bytes = part_object_head_bytes(self->part) + PART_SOURCES_HEADER_BYTES;
	self->source_bytes = self->delta_count = 0;
	for (size_t i = 0; i < self->part->chunk_count; i++) {
		struct chunk_link links[CHUNK_CHAIN_MAX];
		size_t count = choice_links(self, &self->choices[i], links);
		self->own_bytes += self->choices[i].record_bytes + count * sizeof(*links);
		self->delta_count += self->choices[i].form == FORM_DELTA;
		while (count--)
			self->used_bytes[links[count].source] += links[count].record_bytes;
	}
	for (size_t i = 0; i <= self->previous.source_count; i++)
		self->source_bytes +=
			self->used_bytes[i] ? self->previous.sources[i].size_bytes : 0;
}

/* The source to do without, or -1 if the choices are within the bounds. One that is hardly used
 * goes first. Otherwise the newest does, since the others do not depend on it. */
static int find_excess_source(const struct sharing *self)
{
	int newest = -1, count = 0;
	for (int i = 0; i <= (int)self->previous.source_count; i++) {
		if (self->used_bytes[i] == 0)
			continue;
		if (self->used_bytes[i] < self->previous.sources[i].size_bytes / SOURCE_USE_DIVISOR)
			return i;
		newest = i;
		count++;
	}
	bool fits = count <= PART_SOURCES_MAX &&
		    self->own_bytes + self->source_bytes <= 2 * part_object_bytes(self->part);
	return fits ? -1 : newest;
}

static void keep_within_bounds(struct sharing *self)
{
	for (int excess; tally(self), (excess = find_excess_source(self)) >= 0;) {
		for (size_t i = 0; i < self->part->chunk_count; i++) {
			struct chunk_link links[CHUNK_CHAIN_MAX];
			for (size_t at = choice_links(self, &self->choices[i], links); at-- > 0;)
				if (links[at].source == (uint32_t)excess)
					choose_whole(self, i);
		}
	}
}

/* The store needs the bases' bytes to make deltas, so their checkpoint is pinned there. */
static bool pin_bases(const struct sharing *self)
{
	const struct choice *first = self->choices;
	while (first->form != FORM_DELTA)
		first++;
	struct chunk_link links[CHUNK_CHAIN_MAX];
	choice_links(self, first, links);
	struct id_name which = id_name(
		self->previous
			.sources[self->is_on_root ? links[0].source : self->previous.source_count]
			.name.id);
	struct source_ref ref = *self->sharer->ref;
	ref.which = which.text;
	struct channel *pin = self->sharer->pin;
	ckpt_client *client = pin->client;
	channel_close(pin);
	channel_open(pin, client);
	return pin_open(pin, &ref, self->sharer->records->deadline, &(struct error){ 0 }) == 0;
}

/* Replaces the assumed sizes by the true ones. A chunk whose delta does not pay becomes whole. */
static int measure_deltas(struct sharing *self, struct error *err)
{
	bool has_bases = pin_bases(self);
	struct buffer bases = { 0 };
	int rc = 0;
	for (size_t first = 0, end = 0; rc == 0 && first < self->part->chunk_count; first = end) {
		uint64_t whole_bytes = 0;
		for (bases.size = 0;
		     end < self->part->chunk_count && end - first < CHUNK_ENTRIES_MAX &&
		     whole_bytes <= CHUNK_BATCH_BYTES_MAX - CHUNK_RECORD_BYTES_MAX;
		     end++) {
			struct chunk_link links[CHUNK_CHAIN_MAX] = { 0 };
			if (self->choices[end].form == FORM_DELTA)
				choice_links(self, &self->choices[end], links);
			buffer_put(&bases, links[0].digest, SHA256_BYTES);
			whole_bytes += part_object_entry(self->part, end)->record_bytes;
		}
		struct chunk_run run = { first, part_object_entry(self->part, first), end - first,
					 .bases = bases.data };
		const struct chunk_entry *measured = NULL;
		if (has_bases)
			rc = bases.failed ? error_memory(err)
					  : records_measure_deltas(self->sharer->records,
								   self->part->name.rank, &run,
								   &measured, err);
		for (size_t i = first; rc == 0 && i < end; i++) {
			struct choice *choice = &self->choices[i];
			if (choice->form != FORM_DELTA)
				continue;
			choice->record_bytes = measured ? measured[i - first].record_bytes : 0;
			if (choice->record_bytes == 0)
				choose_whole(self, i);
		}
	}
	buffer_free(&bases);
	return rc;
}

/* Tries deltas on the previous chunks, and if none is left, deltas on their roots. */
static int choose(struct sharing *self, struct error *err)
{
	int rc = 0;
	for (int pass = 0;
	     rc == 0 && self->delta_count == 0 && pass <= (self->previous.source_count > 0);
	     pass++) {
		self->is_on_root = pass == 1;
		assume_deltas(self);
		keep_within_bounds(self);
		if (self->delta_count > 0 && (rc = measure_deltas(self, err)) == 0)
			keep_within_bounds(self);
	}
	return rc;
}

static int compare_reads(const void *left, const void *right)
{
	const struct stream_read *a = left, *b = right;
	return (a->offset > b->offset) - (a->offset < b->offset);
}

static int spot_check(struct sharing *self, struct error *err)
{
	uint64_t turn = self->part->name.serial % PUSHES_PER_CHECK; /* which is random */
	struct buffer reads = { 0 };
	for (size_t i = 0; i < self->part->chunk_count; i++)
		if (self->choices[i].form != FORM_WHOLE &&
		    i * PUSHES_PER_CHECK / self->part->chunk_count == turn)
			buffer_put(&reads,
				   &(struct stream_read){ .offset = self->choices[i].base.plain_at,
							  .size_bytes = 1 },
				   sizeof(struct stream_read));
	size_t count = BUFFER_COUNT(&reads, struct stream_read);
	if (count > 0)
		qsort(reads.data, count, sizeof(struct stream_read), compare_reads);

	struct fetch fetch;
	fetch_open(&fetch, self->sharer->pin->client, self->sharer->previous->run);
	int rc = reads.failed ? error_memory(err)
			      : fetch_check(&fetch, &self->previous,
					    BUFFER_ITEMS(&reads, struct stream_read), count, err);
	fetch_close(&fetch);
	buffer_free(&reads);
	if (rc == ERROR_DAMAGED)
		damage_mark(self->sharer->previous->run, part_name_text(&self->previous.name).text,
			    true, &(struct error){ 0 });
	return rc;
}

static int apply_choices(struct sharing *self, struct error *err)
{
	struct part_object *part = self->part;
	part->whole_bytes = part_object_bytes(part);
	uint32_t renumbered[PART_SOURCES_MAX + 1];
	for (size_t i = 0; i <= self->previous.source_count; i++) {
		renumbered[i] = part->source_count;
		if (self->used_bytes[i])
			part->sources[part->source_count++] = self->previous.sources[i];
	}
	for (size_t i = 0; i < part->chunk_count; i++) {
		struct chunk_link links[CHUNK_CHAIN_MAX];
		size_t count = choice_links(self, &self->choices[i], links);
		for (size_t at = 0; at < count; at++) {
			links[at].chunk = i;
			links[at].source = renumbered[links[at].source];
		}
		buffer_put(&part->links, links, count * sizeof(*links));
		BUFFER_ITEMS(&part->chunks, struct chunk_entry)
		[i].record_bytes = self->choices[i].record_bytes;
	}
	return part->links.failed ? error_memory(err) : 0;
}

int share_part(const struct sharer *sharer, struct part_object *part, struct error *err)
{
	const struct attempt *previous = sharer->previous;
	const struct remote_run *run = previous->run;
	uint64_t whole_bytes = part_object_bytes(part);
	if (part->name.rank >= previous->ranks ||
	    !previous->arrivals[part->name.rank].is_committed || whole_bytes <= SAVING_BYTES_MIN)
		return 0;
	struct sharing self = { sharer, part,
				.previous.name = previous->arrivals[part->name.rank].name,
				.choices = calloc(part->chunk_count + 1, sizeof(struct choice)) };
	int rc = self.choices ? part_object_read_header(run, &self.previous, err)
			      : error_memory(err);
	if (rc < 0 || (rc = part_object_read_contents(run, &self.previous, err)) < 0 ||
	    (rc = part_object_read_chunks(run, &self.previous, err)) < 0 ||
	    (rc = find_same(&self, err)) < 0 || (rc = find_bases(&self, err)) < 0 ||
	    (rc = choose(&self, err)) < 0)
		goto out;
	bool pays = self.own_bytes + SAVING_BYTES_MIN + self.source_bytes / SOURCE_USE_DIVISOR <=
		    whole_bytes;
	if (pays && (rc = spot_check(&self, err)) == 0)
		rc = apply_choices(&self, err);
out:
	free(self.choices);
	part_object_free(&self.previous);

	/* Credentials may allow writing and not reading. Damage in the store is met again later. */
	return rc == ERROR_DAMAGED || rc == -ESTALE || rc == ERROR_DENIED ? 0 : rc;
}
