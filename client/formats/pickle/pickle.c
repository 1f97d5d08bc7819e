/* A plain pickle, as pickle.dump writes it. */
#include "client/formats/pickle/pickle_tree.h"
#include "client/formats/reader.h"

static enum match recognize(const struct probe *probe)
{
	if (probe->head[0] != 0x80 || probe->head[1] < 2 || probe->head[1] > 5)
		return MATCH_NO;

	/* Two bytes are a weak sign. What follows is a frame, a dict, a list, a tuple or a class.
	 */
	return probe->head[2] && strchr("\x95}](c", probe->head[2]) ? MATCH_YES : MATCH_MAYBE;
}

static struct node *read_pickle(struct scan *scan, const struct storage *from, uint64_t *size)
{
	return pickle_tree_read(scan, from, NULL, size);
}

const struct reader pickle_reader = { "pickle", "pickle", .recognize = recognize,
				      .read_value = read_pickle };
