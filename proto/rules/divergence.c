#include "proto/rules/divergence.h"

#include <string.h>
#include <strings.h>

/* Whether a word of the list is one of the text's, which are parted by `separators`. Digits at the
 * end of a word do not count, so "w1" is "w". */
static bool has_word(const char *text, const char *separators, const char *const *list)
{
	for (; *text; text += strspn(text, separators)) {
		size_t whole = strcspn(text, separators), size = whole;
		while (size > 0 && text[size - 1] >= '0' && text[size - 1] <= '9')
			size--;
		for (const char *const *word = list; *word; word++)
			if (strlen(*word) == size && strncasecmp(text, *word, size) == 0)
				return true;
		text += whole;
	}
	return false;
}

bool key_names_weights(const char *key)
{
	/* All that lies under one of these is trained. */
	static const char *const subtrees[] = {
		"params",
		"parameters",
		"weights",
		"optimizer",
		"optimizers",
		"optim",
		"opt",
		"opt_state",
		"optimizer_states",
		"mu",
		"nu",
		"ema",
		"optimizer_state_dict",
		"batch_stats",
		NULL,
	};
	/* These count as a word of the tensor's own name, as in "in_proj_weight" or "exp_avg_sq".
	 */
	static const char *const names[] = {
		"weight", "bias", "kernel",   "embedding", "gamma", "beta",
		"w",	  "b",	  "momentum", "exp",	   "lora",  NULL,
	};
	const char *dot = strrchr(key, '.');
	return has_word(key, "./", subtrees) || has_word(dot ? dot + 1 : key, "_/", names);
}
