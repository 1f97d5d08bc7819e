/* The fork handlers, and the descriptors that they close in a child. */
#include "client/lib/core/process.h"

#include "proto/buffer.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/random.h>
#include <unistd.h>

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static uint64_t generation; /* written only while a child has one thread */
static struct buffer kept;  /* of int */
static struct uuid own_token;

static void before_fork(void)
{
	pthread_mutex_lock(&mutex);
}

static void in_child(void)
{
	for (size_t i = 0; i < BUFFER_COUNT(&kept, int); i++)
		close(BUFFER_ITEMS(&kept, int)[i]);
	kept.size = 0;
	own_token.text[0] = '\0';
	generation++;
	pthread_mutex_unlock(&mutex);
}

static void watch_forks(void)
{
	pthread_atfork(before_fork, process_unlock, in_child);
}

uint64_t process_generation(void)
{
	pthread_once(&once, watch_forks);
	return generation;
}

void process_lock(void)
{
	pthread_once(&once, watch_forks);
	pthread_mutex_lock(&mutex);
}

void process_unlock(void)
{
	pthread_mutex_unlock(&mutex);
}

int process_keep(int fd)
{
	if (fd < 0)
		return -errno;

	/* In a program that closed its stdout, a stray printf would land in our descriptor. */
	if (fd <= STDERR_FILENO) {
		int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
		int rc = -errno;
		close(fd);
		if (moved < 0)
			return rc;
		fd = moved;
	}

	buffer_put(&kept, &fd, sizeof(fd));
	if (kept.failed) {
		kept.failed = false;
		close(fd);
		return -ENOMEM;
	}
	return fd;
}

void process_close(int fd)
{
	if (fd < 0)
		return;
	process_lock();
	int *fds = BUFFER_ITEMS(&kept, int);
	size_t count = BUFFER_COUNT(&kept, int);
	for (size_t i = 0; i < count; i++) {
		if (fds[i] == fd) {
			fds[i] = fds[count - 1];
			kept.size -= sizeof(fd);
			break;
		}
	}
	close(fd);
	process_unlock();
}

int uuid_random(struct uuid *uuid)
{
	uint16_t words[8];
	while (getrandom(words, sizeof(words), 0) < 0)
		if (errno != EINTR)
			return -errno;
	snprintf(uuid->text, sizeof(uuid->text), "%04x%04x-%04x-4%03x-%04x-%04x%04x%04x", words[0],
		 words[1], words[2], words[3] & 0xfff, (words[4] & 0x3fff) | 0x8000, words[5],
		 words[6], words[7]);
	return 0;
}

int process_token(struct uuid *token)
{
	process_lock();
	int rc = own_token.text[0] ? 0 : uuid_random(&own_token);
	*token = own_token;
	process_unlock();
	return rc;
}
