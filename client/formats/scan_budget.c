/* Keeps the memory and the work of a pass in proportion to its files, since compression, references
 * and stated counts let a few bytes stand for any number of values.
 *
 * Each document has a share, by the size of its own files. Beyond that it draws on a reserve that
 * all have in common. So a bad file gains nothing from lying beside large ones, and cannot take
 * what they need. */
#include "client/formats/scan.h"

#include <sys/param.h>

#define MEMORY_RESERVE_BYTES (128 * MIB)
#define MEMORY_PER_BYTE 128 /* a pickled list of None needs nearly this much */
#define WORK_RESERVE_STEPS (32 * MIB)
#define WORK_PER_BYTE 32
#define INFLATION_RESERVE_BYTES (256 * MIB)
#define INFLATION_PER_BYTE 100

/* Past this every budget is beyond the fixed limits, and below it no sum overflows. */
#define COUNTED_BYTES_MAX TIB

static uint64_t size_of_files(const struct scan *scan, uint32_t first, uint32_t end)
{
	uint64_t total = 0;

	for (uint32_t file = first; file < end; file++)
		total += MIN(scan->files->files[file].size_bytes, COUNTED_BYTES_MAX - total);
	return total;
}

static uint64_t memory_used(const struct scan *scan)
{
	const struct arena *arena = scan->arena;

	/* The lists are copied into the reading at the end. */
	return arena->total_bytes - (arena->capacity - arena->used) + scan->held_bytes +
	       2 * (scan->blobs.size + scan->storages.size + scan->checksums.size);
}

static void budget_turn(struct budget *budget, uint64_t used, uint64_t share)
{
	uint64_t spent = used - budget->start, of_share = MIN(spent, budget->share);

	budget->shares_left -= of_share;
	budget->reserve -= MIN(spent - of_share, budget->reserve);
	budget->start = used;
	budget->share = MIN(share, budget->shares_left);
}

static uint64_t budget_left(const struct budget *budget, uint64_t used)
{
	uint64_t end = budget->start + budget->share + budget->reserve;

	return end - MIN(used, end);
}

void scan_budget_open(struct scan *scan)
{
	uint64_t size = size_of_files(scan, 0, scan->files->count);

	scan->memory = (struct budget){ .reserve = MEMORY_RESERVE_BYTES,
					.shares_left = MEMORY_PER_BYTE * size };
	scan->work = (struct budget){ .reserve = WORK_RESERVE_STEPS,
				      .shares_left = WORK_PER_BYTE * size };
	scan->inflation = (struct budget){ .reserve = INFLATION_RESERVE_BYTES,
					   .shares_left = INFLATION_PER_BYTE * size };
}

void scan_budget_turn(struct scan *scan, uint32_t first, uint32_t end)
{
	if (scan->archive_depth > 0)
		return;
	scan->input_bytes = size_of_files(scan, first, end);
	budget_turn(&scan->memory, memory_used(scan), MEMORY_PER_BYTE * scan->input_bytes);
	budget_turn(&scan->work, scan->steps, WORK_PER_BYTE * scan->input_bytes);
	budget_turn(&scan->inflation, scan->inflated_bytes, INFLATION_PER_BYTE * scan->input_bytes);
}

void scan_grant(struct scan *scan, uint64_t bytes)
{
	scan->memory.share += bytes;
	scan->memory.shares_left += bytes;
}

uint64_t scan_room(const struct scan *scan)
{
	return budget_left(&scan->memory, memory_used(scan));
}

int scan_afford(struct scan *scan, uint64_t bytes)
{
	if (bytes < scan_room(scan))
		return 0;
	return scan_fail(scan, FAULT_TOO_LARGE,
			 "its %ju bytes stand for values that need more memory than %d times that "
			 "and %ju MiB",
			 (uintmax_t)scan->input_bytes, MEMORY_PER_BYTE,
			 (uintmax_t)(MEMORY_RESERVE_BYTES / MIB));
}

int scan_hold(struct scan *scan, uint64_t bytes, uint64_t *held)
{
	int rc = scan_afford(scan, bytes);

	if (rc == 0) {
		scan->held_bytes += bytes;
		*held += bytes;
	}
	return rc;
}

void scan_release(struct scan *scan, uint64_t held)
{
	scan->held_bytes -= held;
}

int scan_work(struct scan *scan, uint64_t steps)
{
	if (steps > budget_left(&scan->work, scan->steps))
		return scan_fail(
			scan, FAULT_TOO_LARGE,
			"its %ju bytes ask for more than %d steps of work each, and %ju more",
			(uintmax_t)scan->input_bytes, WORK_PER_BYTE, (uintmax_t)WORK_RESERVE_STEPS);
	scan->steps += steps;
	return 0;
}

uint64_t scan_inflation_room(const struct scan *scan)
{
	return budget_left(&scan->inflation, scan->inflated_bytes);
}

/* A refusal spends the room too, or each bomb in a folder would be decoded that far. */
int scan_inflate(struct scan *scan, uint64_t bytes)
{
	uint64_t room = scan_inflation_room(scan);

	scan->inflated_bytes += MIN(bytes, room);
	if (bytes <= room)
		return 0;
	return scan_fail(
		scan, FAULT_TOO_LARGE,
		"its %ju bytes decompress to more than %d times that and %ju MiB, so unpack "
		"it first if you trust it",
		(uintmax_t)scan->input_bytes, INFLATION_PER_BYTE,
		(uintmax_t)(INFLATION_RESERVE_BYTES / MIB));
}
