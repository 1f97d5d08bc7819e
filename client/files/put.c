/* A put lists the files, parses them to find their tensors, and reads them straight into the
 * memory that it shares with the daemon. It lists them again before the save is confirmed, so if
 * a file changes meanwhile, nothing is stored. */
#include "client/files/put.h"

#include "client/files/inventory_reader.h"
#include "client/files/recipe.h"
#include "client/files/step_name.h"
#include "client/lib/core/lineage.h"
#include "client/lib/save/save.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* The kernel stamps files with a clock that ticks at least this often. */
#define STAMP_TICK_S 0.011

struct put {
	struct put_hooks hooks;
	struct stamp store;
	struct inventory_options inventory_options;
	struct inventory inventory;
	struct inventory_reader reader;
	struct file_set files;
	struct recipes recipes;
	ckpt_lineage *lineage; /* or NULL */
};

__attribute__((format(printf, 2, 3))) static void put_warn(const struct put *put,
							   const char *format, ...)
{
	char message[2048];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);
	if (put->hooks.warn)
		put->hooks.warn(put->hooks.context, message);
}

/* A folder may hold the store, which must not be put into itself. */
static int store_leave_out(struct put *put, ckpt_client *client, const char *path,
			   struct deadline deadline, struct error *err)
{
	struct stat folder, store;
	if (stat(path, &folder) < 0 || !S_ISDIR(folder.st_mode))
		return 0;
	json_t *status;
	int rc = client_call(client, json_pack("{s:s}", "op", "status"), deadline, &status, err);
	if (rc < 0)
		return rc;
	const char *store_path = json_string_value(json_object_get(status, "store"));
	bool visible = store_path && stat(store_path, &store) == 0;
	json_decref(status);
	if (!visible)
		return 0;
	if (store.st_dev == folder.st_dev && store.st_ino == folder.st_ino)
		return error_set(err, ERROR_INVALID,
				 "%s is the store itself; put a checkpoint's folder", path);
	put->store = stamp_of(&store);
	put->inventory_options.left_out = &put->store;
	return 0;
}

/* Waits until the kernel's clock has ticked since the files last changed. A further write within
 * the same tick would leave a file's timestamps as they are, and so go unnoticed. */
static void stamps_settle(const struct inventory *inventory)
{
	double now_s = clock_wall_s(), wait_s = 0;
	for (uint32_t i = 0; i < inventory->count; i++) {
		struct timespec changed = inventory->stamps[i].changed;
		double age_s = now_s - ((double)changed.tv_sec + (double)changed.tv_nsec / 1e9);
		if (age_s >= 0)
			wait_s = MAX(wait_s, STAMP_TICK_S - age_s);
	}
	if (wait_s > 0)
		poll(NULL, 0, (int)(wait_s * 1000) + 1);
}

static int put_plan(struct put *put, const char *path, struct error *err)
{
	int rc = inventory_open(&put->inventory, path, put->inventory_options, err);
	if (rc < 0)
		return rc;
	stamps_settle(&put->inventory);
	inventory_reader_open(&put->reader, &put->inventory);
	put->files = inventory_reader_files(&put->reader);
	put->files.raw_only = true;

	struct reading reading = { 0 };
	rc = formats_read(&put->files, &reading, err);
	if (rc == 0)
		rc = recipes_make(&put->files, &reading, &put->recipes, err);
	if (rc == 0) {
		const struct inventory *inventory = &put->inventory;
		if (inventory->left_out)
			put_warn(put, "%s is the store, and is left out",
				 inventory_path(inventory, inventory->left_out).text);
		if (inventory->count == 0)
			put_warn(put, "%s is empty, so this checkpoint holds nothing",
				 inventory->path);
		for (uint32_t i = 0; i < reading.problem_count; i++)
			put_warn(put, "%s", reading.problems[i].message);
	}
	reading_free(&reading);
	return rc;
}

/* Adds the age of the files, by which the daemon tells an import of old checkpoints from a
 * rollback. Only a trainer gives a lineage, and only then is the run's origin checked. */
static int put_describe_lineage(const struct put *put, ckpt_client *client,
				const struct ckpt_save_options *options, json_t *description,
				struct error *err)
{
	const struct inventory *inventory = &put->inventory;
	double newest_s = inventory->count ? 0 : clock_wall_s();
	for (uint32_t i = 0; i < inventory->count; i++) {
		struct timespec modified = inventory->stamps[i].modified;
		if (inventory->files[i].kind == FILE_REGULAR)
			newest_s = MAX(newest_s,
				       (double)modified.tv_sec + (double)modified.tv_nsec / 1e9);
	}
	json_t *fields =
		json_pack("{s:{s:f,s:b}}", "continues", "files_time",
			  put->hooks.is_history ? 0 : newest_s, "restart", options->restart);
	int rc = json_object_update_new(description, fields) < 0 ? error_memory(err) : 0;
	return rc == 0 && put->lineage
		       ? lineage_describe(client, put->lineage, options, description, err)
		       : rc;
}

static int put_fill(void *context, uint64_t offset, uint8_t *out, uint64_t size, struct error *err)
{
	struct put *put = context;
	return recipes_read(&put->recipes, &put->files, offset, out, size, err);
}

static int put_confirm(void *context, struct error *err)
{
	struct put *put = context;
	return inventory_confirm(&put->inventory, put->inventory_options, err);
}

static int put_send(struct put *put, ckpt_client *client, const json_t *description,
		    struct deadline deadline, json_t **result, struct error *err)
{
	struct save_input input = {
		.layout = &put->recipes.layout,
		.fill = put_fill,
		.confirm = put_confirm,
		.context = put,
		.one_shot = true,
		.progress = put->hooks.progress,
		.lineage = put->lineage,
	};
	ckpt_save *save;
	int rc = save_start(client, description, &input, deadline, &save, err);
	if (rc < 0)
		return rc;
	json_t *reply = json_deep_copy(save_result(save));
	ckpt_save_free(save);
	if (!reply)
		return error_memory(err);
	*result = reply;
	return 0;
}

int put_path(ckpt_client *client, const char *run, int64_t step, const char *path,
	     const struct ckpt_save_options *options, const struct put_hooks *hooks,
	     json_t **result, struct error *err)
{
	struct ckpt_save_options own;
	int rc = api_options(options, &own, sizeof(own), err);
	if (rc < 0)
		return rc;
	struct deadline deadline = client_deadline(client, own.timeout_ms);
	struct put put = { .inventory_options.strict = true, .lineage = own.lineage };
	if (hooks)
		put.hooks = *hooks;

	json_t *description = NULL;
	int64_t named = step == CKPT_NEXT_STEP ? step_from_path(path) : -1;
	rc = save_describe(run, named < 0 ? step : named, options, &description, err);
	if (rc == 0)
		rc = store_leave_out(&put, client, path, deadline, err);
	if (rc == 0)
		rc = put_plan(&put, path, err);
	if (rc == 0)
		rc = put_describe_lineage(&put, client, &own, description, err);
	if (rc == 0)
		rc = put_send(&put, client, description, deadline, result, err);
	recipes_free(&put.recipes);
	inventory_reader_close(&put.reader);
	inventory_close(&put.inventory);
	json_decref(description);
	return rc;
}

int ckpt_put(ckpt_client *client, const char *run, int64_t step, const char *path,
	     const struct ckpt_save_options *options, int64_t *id)
{
	struct error *err = api_error();
	if (!client || !run || !path)
		return error_set(err, ERROR_INVALID, "ckpt_put: a client, run or path is NULL");
	json_t *result;
	int rc = put_path(client, run, step, path, options, NULL, &result, err);
	if (rc < 0)
		return rc;
	if (id)
		*id = json_integer_value(
			json_object_get(json_object_get(result, "checkpoint"), "id"));
	json_decref(result);
	return 0;
}
