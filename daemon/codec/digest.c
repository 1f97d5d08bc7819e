/* SHA-256 by OpenSSL and XXH3 by xxHash, each set up so that a small chunk costs little. */
#include "daemon/codec/digest.h"

#include <openssl/evp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t context_key;
static const EVP_MD *sha256;

/* No chunk can be stored or checked without its address, and a crash loses nothing committed. */
static _Noreturn void digest_fail(void)
{
	(void)fputs("ckptd: OpenSSL cannot compute SHA-256; check free memory and openssl.cnf\n",
		    stderr);
	abort();
}

static void context_free(void *context)
{
	EVP_MD_CTX_free(context);
}

static void digest_set_up(void)
{
#if OPENSSL_VERSION_NUMBER >= 0x30000000
	/* OpenSSL 3 would otherwise look the algorithm up, under a lock, on every call. */
	sha256 = EVP_MD_fetch(NULL, "SHA256", NULL);
#else
	sha256 = EVP_sha256();
#endif
	if (!sha256 || pthread_key_create(&context_key, context_free) != 0)
		digest_fail();
}

static EVP_MD_CTX *context_of_thread(void)
{
	pthread_once(&once, digest_set_up);
	EVP_MD_CTX *context = pthread_getspecific(context_key);
	if (context)
		return context;
	context = EVP_MD_CTX_new();
	if (!context || pthread_setspecific(context_key, context) != 0)
		digest_fail();
	return context;
}

struct digest digest_of(const void *bytes, size_t size)
{
	struct digest digest;
	EVP_MD_CTX *context = context_of_thread();
	if (!EVP_DigestInit_ex(context, sha256, NULL) || !EVP_DigestUpdate(context, bytes, size) ||
	    !EVP_DigestFinal_ex(context, digest.bytes, NULL))
		digest_fail();
	return digest;
}

/* Picks AVX2 or AVX-512 at run time. Only some builds of libxxhash have it, hence weak. */
extern XXH64_hash_t XXH3_64bits_dispatch(const void *bytes, size_t size) __attribute__((weak));

static XXH64_hash_t (*xxh3)(const void *bytes, size_t size) = XXH3_64bits;

/* The dispatcher's first call writes its choice without a lock, so it is made before any thread
 * starts. A short input would bypass the choice. */
__attribute__((constructor)) static void checksum_set_up(void)
{
	static const uint8_t long_input[1024];
	if (!XXH3_64bits_dispatch)
		return;
	xxh3 = XXH3_64bits_dispatch;
	(void)xxh3(long_input, sizeof long_input);
}

uint64_t checksum_of(const void *bytes, size_t size)
{
	return xxh3(bytes, size);
}
