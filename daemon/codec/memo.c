/* A set-associative table of fixed size, from GMAC to SHA-256. Any failure here only means that the
 * SHA-256 is computed. */
#include "daemon/codec/memo.h"

#include <openssl/evp.h>
#include <openssl/rand.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* Smaller chunks would crowd out those that are worth an entry. */
#define CHUNK_BYTES_MIN ((size_t)64 << 10)

/* As many as a worker takes at once. */
#define MISSES_MAX 64

/* 7 MB, for about 100 GB of float32. */
#define SETS 16384
#define WAYS 8

struct mark {
	uint8_t tag[16];
	uint32_t owner;
	uint32_t size; /* 0 in an empty entry */
};

struct entry {
	struct mark mark;
	struct digest digest;
};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct entry (*sets)[WAYS]; /* the most recently used first; NULL if set-up failed */
static const EVP_CIPHER *gcm;
static uint8_t key[16];

static void set_up(void)
{
#if OPENSSL_VERSION_NUMBER >= 0x30000000
	gcm = EVP_CIPHER_fetch(NULL, "AES-128-GCM", NULL);
#else
	gcm = EVP_aes_128_gcm();
#endif
	if (!gcm || RAND_priv_bytes(key, sizeof(key)) != 1 ||
	    !(sets = malloc(SETS * sizeof(*sets))))
		return;

	/* All at once, so that the daemon's memory does not creep up over its first days. */
	explicit_bzero(sets, SETS * sizeof(*sets));
}

/* The nonce can be fixed, since no tag is ever disclosed. */
static bool compute_tag(const void *bytes, size_t size, uint8_t tag[16])
{
	static const uint8_t nonce[12];
	int written;
	EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
	bool done = context && EVP_EncryptInit_ex(context, gcm, NULL, key, nonce) &&
		    EVP_EncryptUpdate(context, NULL, &written, bytes, (int)size) &&
		    EVP_EncryptFinal_ex(context, tag, &written) &&
		    EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_GET_TAG, 16, tag) > 0;
	EVP_CIPHER_CTX_free(context);
	return done;
}

/* Moves the entry with this mark to the front of its set and reads its digest. If there is none,
 * adds `entry` when `add` is set. */
static bool touch(struct entry *entry, bool add)
{
	uint32_t number;
	memcpy(&number, entry->mark.tag, sizeof(number));
	struct entry *set = sets[number % SETS];

	pthread_mutex_lock(&lock);
	size_t way = 0;
	while (way < WAYS && memcmp(&set[way].mark, &entry->mark, sizeof(entry->mark)) != 0)
		way++;
	bool found = way < WAYS;
	if (found)
		*entry = set[way];
	if (found || add) {
		memmove(set + 1, set, (found ? way : WAYS - 1) * sizeof(*set));
		set[0] = *entry;
	}
	pthread_mutex_unlock(&lock);
	return found;
}

void memo_digest_many(uint32_t owner, struct digest_job *jobs, size_t count)
{
	struct {
		struct mark mark;
		const struct digest_job *job;
	} missed[MISSES_MAX];
	size_t missed_count = 0;
	for (struct digest_job *job = jobs; job < jobs + count; job++) {
		struct entry entry = { .mark = { .owner = owner, .size = (uint32_t)job->size } };
		if (job->size < CHUNK_BYTES_MIN || job->size > INT32_MAX ||
		    pthread_once(&once, set_up) != 0 || !sets ||
		    !compute_tag(job->bytes, job->size, entry.mark.tag))
			continue;
		job->is_done = touch(&entry, false);
		job->digest = entry.digest;
		if (!job->is_done && missed_count < MISSES_MAX) {
			missed[missed_count].mark = entry.mark;
			missed[missed_count++].job = job;
		}
	}
	digest_many(jobs, count);
	for (size_t i = 0; i < missed_count; i++)
		touch(&(struct entry){ missed[i].mark, missed[i].job->digest }, true);
}
