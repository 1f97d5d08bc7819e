#include "client/inspect/report/lookup.h"

#include "client/inspect/datum.h"
#include "proto/key.h"
#include "proto/suggest.h"

#include <string.h>

#define FILES_LISTED 8
#define KEYS_COMPARED_MAX 100000
#define GUESS_BYTES_MAX 256

static void list_file(struct buffer *list, size_t *count, const char *name)
{
	if (++*count <= FILES_LISTED)
		buffer_printf(list, "%s%s", list->size ? ", " : "", name);
	else if (*count == FILES_LISTED + 1)
		buffer_printf(list, ", ...");
}

static bool is_wanted(const struct lookup *lookup, const struct document *document)
{
	const char *wanted = lookup->wanted_file;
	return !wanted || strcmp(wanted, document->name) == 0 ||
	       (document->set && strcmp(wanted, document->set) == 0);
}

struct key_guess {
	const char *typed;
	size_t compared, distance;
	char key[GUESS_BYTES_MAX]; /* "" while nothing is close */
};

/* Offers a key as a guess. One that ends with the typed key is the best guess of all. */
static int offer_key(const struct key_visit *visit, void *context)
{
	struct key_guess *guess = context;
	if (guess->compared++ > KEYS_COMPARED_MAX)
		return KEY_SKIP;
	const char *typed = guess->typed;
	size_t size = strlen(visit->key), tail = strlen(typed);
	struct suggestion one = { .typed = typed };
	if (size > tail && visit->key[size - tail - 1] == '.' &&
	    strcmp(visit->key + size - tail, typed) == 0)
		one.best = visit->key;
	else
		suggestion_offer(&one, visit->key);
	if (one.best && size < sizeof guess->key &&
	    (!guess->key[0] || one.distance < guess->distance)) {
		memcpy(guess->key, visit->key, size + 1);
		guess->distance = one.distance;
	}
	return datum_is_leaf(visit->node) ? KEY_SKIP : 0;
}

static int explain_missing_key(const struct lookup *lookup, struct error *err)
{
	const struct source *source = lookup->source;
	char dotted[GUESS_BYTES_MAX];
	snprintf(dotted, sizeof dotted, "%s", lookup->key);
	for (char *slash = dotted; (slash = strchr(slash, '/'));)
		*slash = '.';
	struct key_guess guess = { .typed = dotted };
	for (uint32_t i = 0; i < source->document_count; i++)
		if (is_wanted(lookup, &source->documents[i]) &&
		    key_walk(source->documents[i].root, offer_key, &guess) < 0)
			break;

	const char *name = lookup->wanted_file ? lookup->wanted_file : source->name;
	if (guess.key[0])
		return error_set(err, ERROR_NOT_FOUND, "%s has no key \"%s\"; did you mean \"%s\"?",
				 name, lookup->key, guess.key);
	return error_set(err, ERROR_NOT_FOUND,
			 "%s has no key \"%s\"; `ckpt show --all` lists its keys", name,
			 lookup->key);
}

int lookup_find(struct lookup *lookup, struct error *err)
{
	const struct source *source = lookup->source;
	struct buffer files = { 0 };
	size_t count = 0;
	bool file_exists = false;
	int rc = 0;
	for (uint32_t i = 0; rc == 0 && i < source->document_count; i++) {
		const struct document *document = &source->documents[i];
		if (!is_wanted(lookup, document))
			continue;
		file_exists = true;
		rc = key_find(document->root, lookup->key, &lookup->node, err);
		if (rc == 0) {
			lookup->document = document;
			lookup->file = catalog_file_name(source, document);
			list_file(&files, &count, document->name);
		} else if (rc == ERROR_NOT_FOUND) {
			rc = 0;
		}
	}
	if (rc == 0 && count > 1) {
		rc = error_set(err, ERROR_INVALID,
			       "\"%s\" is in several files; choose with --file: %s", lookup->key,
			       buffer_text(&files));
	} else if (rc == 0 && !count && (file_exists || !lookup->wanted_file)) {
		rc = explain_missing_key(lookup, err);
	} else if (rc == 0 && !count) {
		for (uint32_t i = 0; i < source->document_count; i++)
			if (source->documents[i].name[0])
				list_file(&files, &count, source->documents[i].name);
		rc = error_set(err, ERROR_NOT_FOUND, "%s has no tree in a file \"%s\"; %s%s",
			       source->name, lookup->wanted_file,
			       count ? "it has " : "leave out --file", buffer_text(&files));
	}
	buffer_free(&files);
	return rc;
}
