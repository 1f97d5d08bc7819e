#include "client/remote/sha256.h"

#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>

struct sha256 sha256_of(const void *bytes, size_t size)
{
	/* If OpenSSL runs out of memory the digest stays zero, and matches nothing. */
	struct sha256 digest = { 0 };
	SHA256(size ? bytes : "", size, digest.bytes);
	return digest;
}

bool sha256_matches(const void *bytes, size_t size, const void *digest)
{
	struct sha256 own = sha256_of(bytes, size);
	return memcmp(own.bytes, digest, SHA256_BYTES) == 0;
}

struct sha256_hex sha256_hex(struct sha256 digest)
{
	struct sha256_hex hex;
	for (size_t i = 0; i < SHA256_BYTES; i++)
		snprintf(hex.text + 2 * i, 3, "%02x", digest.bytes[i]);
	return hex;
}
