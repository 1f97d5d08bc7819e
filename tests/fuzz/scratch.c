#include "tests/fuzz/scratch.h"
#include "daemon/log.h"
#include "tests/unit/require.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <unistd.h>

static char folder[PATH_MAX];

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	(void)status, (void)kind, (void)place;
	return remove(path);
}

static void remove_folder(void)
{
	nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_path(const char *name)
{
	static char path[PATH_MAX];

	if (!*folder) {
		const char *parent = getenv("TMPDIR");

		(void)snprintf(folder, sizeof(folder), "%s/fuzz-XXXXXX", parent ? parent : "/tmp");
		REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
		log_open(LOG_CRIT);
	}
	(void)snprintf(path, sizeof(path), "%s/%s", folder, name);
	return path;
}

void scratch_write(const char *name, const void *bytes, size_t size)
{
	int fd = open(scratch_path(name), O_WRONLY | O_CREAT | O_TRUNC, 0600);

	REQUIRE(fd >= 0 && write(fd, bytes, size) == (ssize_t)size);
	close(fd);
}

struct store *scratch_store(void)
{
	static struct store store;
	struct error err;

	if (!store.path)
		REQUIRE_THAT(store_open(&store, scratch_path("store"),
					(struct store_options){ .allow_network = true }, &err) == 0,
			     "%s", err.message);

	/* An earlier input may have claimed a newer format. */
	free(atomic_exchange(&store.halt_reason, NULL));
	return &store;
}

void scratch_store_put(struct store_key key, const struct buffer *bytes)
{
	struct store *store = scratch_store();
	struct draft draft;
	struct error err;

	REQUIRE(draft_open(store, &draft, &err) == 0);
	REQUIRE(fs_write(draft.fd, bytes->data, bytes->size, 0) == 0);
	REQUIRE(draft_publish(store, &draft, key, &err) == 0);
}

void scratch_store_get(struct store_key key, struct buffer *out)
{
	struct error err;
	struct fs_status status;
	int fd = store_open_file(scratch_store(), key, &err);

	REQUIRE(fd >= 0 && fs_stat(fd, "", &status) == 0);
	REQUIRE(fs_read(fd, buffer_extend(out, status.size_bytes), status.size_bytes, 0) ==
		(ssize_t)status.size_bytes);
	fs_close(fd);
}
