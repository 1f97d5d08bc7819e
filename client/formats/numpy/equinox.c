/* Equinox writes a model's leaves as npy files end to end, which are read as any such values are.
 * Its manual puts a line of JSON with the hyperparameters in front of them. This reads that line.
 */
#include "client/formats/json_tree.h"
#include "client/formats/reader.h"
#include "client/formats/stream.h"

#define LINE_END "}\n\x93NUMPY"

static enum match recognize(const struct probe *probe)
{
	if (probe->head[0] != '{')
		return MATCH_NO;
	if (memmem(probe->head, probe->head_bytes, LINE_END, strlen(LINE_END)))
		return MATCH_YES;

	/* The line may be longer than the probe. */
	return name_ends_with(probe->name, ".eqx") && probe->head_bytes == PROBE_BYTES ? MATCH_YES
										       : MATCH_NO;
}

static struct node *read_line(struct scan *scan, const struct storage *from, uint64_t *size)
{
	struct stream in;
	uint64_t tail = 0;

	/* The line ends where the first array's magic begins, a byte that no JSON has there. */
	stream_open(&in, scan, from);
	while ((tail & 0xffff) != ('\n' << 8 | 0x93)) {
		const uint8_t *byte = stream_take(&in, 1);

		if (!byte)
			return NULL;
		if (in.position > TEXT_BYTES_MAX)
			return scan_refuse(scan, FAULT_TOO_LARGE,
					   "its first line is longer than 1 MiB");
		tail = tail << 8 | *byte;
	}
	*size = in.position - 1;

	struct storage line = storage_slice(from, 0, *size);
	json_t *json = json_tree_parse(scan, &line);
	struct node *node = json ? json_tree_build(scan, json) : NULL;
	json_decref(json);
	return node;
}

const struct reader equinox_reader = { "equinox", "Equinox", .recognize = recognize,
				       .read_value = read_line };
