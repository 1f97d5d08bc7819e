/* Annotates a checkpoint wherever it is. The store's copy is changed through the daemon, and the
 * run's agent then brings the mirror's into line. A checkpoint that only the mirror has is changed
 * there. */
#pragma once

#include "client/lib/read/source.h"

/* Takes the metrics and the metadata of `options`, and gives the checkpoint's description. Of
 * `ref`, only the run, `which` and the owner count. */
int annotate_checkpoint(ckpt_client *client, const struct source_ref *ref,
			const struct ckpt_save_options *options, json_t **checkpoint,
			struct error *err);
