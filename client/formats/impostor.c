/* Says what a file really is, such as an LFS pointer or a web page, when it is named like a
 * checkpoint but no reader takes it. */
#include "client/formats/reader.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <strings.h>

bool name_promises_checkpoint(const char *name)
{
	static const char *const endings[] = {
		".safetensors", ".pt",	    ".pth", ".ckpt",  ".pth.tar", ".npy",
		".npz",		".msgpack", ".pkl", ".bson",  ".pickle",  ".gguf",
		".eqx",		".nemo",    ".pt2", ".keras", ".joblib",
	};
	/* ".bin" alone promises nothing: token files and raw dumps use it too. */
	static const char *const bin_words[] = { "pytorch_model", "adapter_model", "training_args",
						 "optimizer.", "scheduler." };

	/* macOS puts a "._NAME" of attributes beside each file that it copies. */
	if (strncmp(name, "._", 2) == 0)
		return false;
	for (size_t i = 0; i < sizeof(endings) / sizeof(endings[0]); i++)
		if (name_ends_with(name, endings[i]))
			return true;
	if (name_ends_with(name, ".gz")) {
		char inner[NAME_MAX + 1];

		(void)snprintf(inner, sizeof(inner), "%.*s", (int)(strlen(name) - strlen(".gz")),
			       name);
		return name_promises_checkpoint(inner);
	}
	for (size_t i = 0; i < sizeof(bin_words) / sizeof(bin_words[0]); i++)
		if (name_ends_with(name, ".bin") && strstr(name, bin_words[i]))
			return true;
	return false;
}

static bool is_web_page(const struct probe *probe)
{
	static const char *const openings[] = { "<!doctype html", "<html", "<head", "<body",
						"<?xml" };
	const char *text = (const char *)probe->head;

	text += strspn(text, "\xef\xbb\xbf \t\r\n");
	for (size_t i = 0; i < sizeof(openings) / sizeof(openings[0]); i++)
		if (strncasecmp(text, openings[i], strlen(openings[i])) == 0)
			return true;
	return false;
}

static bool is_zeros(const struct probe *probe)
{
	for (size_t i = 0; i < probe->head_bytes; i++)
		if (probe->head[i] != 0)
			return false;
	return true;
}

static int describe_lfs_pointer(struct scan *scan, const struct probe *probe)
{
	const char *size = strstr((const char *)probe->head, "\nsize ");

	return scan_fail(scan, FAULT_LFS_POINTER,
			 "this is a Git LFS pointer, not the %ju bytes that it stands for",
			 size ? strtoumax(size + strlen("\nsize "), NULL, 10) : 0);
}

int impostor_check(struct scan *scan, const struct probe *probe)
{
	bool promised = name_promises_checkpoint(probe->name);
	bool is_json = name_ends_with(probe->name, ".json");

	if (probe_starts_with(probe, "version https://git-lfs"))
		return describe_lfs_pointer(scan, probe);
	if ((promised || is_json || name_ends_with(probe->name, ".bin")) && is_web_page(probe))
		return scan_fail(scan, FAULT_HTML,
				 "this is an HTML or XML page, probably a server's error message");
	if (name_ends_with(probe->name, ".distcp"))
		return scan_fail(
			scan, FAULT_MISSING_FILE,
			"this is one file of a PyTorch DCP checkpoint, which can be read only "
			"as a whole folder with its .metadata");
	if (!promised && !is_json)
		return 0;
	if (probe->size_bytes == 0)
		return scan_fail(scan, FAULT_TRUNCATED, "the file is empty");
	if (is_zeros(probe))
		return scan_fail(scan, FAULT_DAMAGED,
				 "the file begins with nothing but zeros, as when a machine goes "
				 "down before a save reaches its disk");
	if (!promised)
		return 0;
	if (probe_foreign(probe))
		return 0;
	if (probe->size_bytes < 16)
		return scan_fail(scan, FAULT_TRUNCATED, "the file has only %ju bytes",
				 (uintmax_t)probe->size_bytes);
	return scan_fail(scan, FAULT_DAMAGED,
			 "it is named as a checkpoint, but begins with %02x %02x %02x %02x, as no "
			 "known format does",
			 probe->head[0], probe->head[1], probe->head[2], probe->head[3]);
}
