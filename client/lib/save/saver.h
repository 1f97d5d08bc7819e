/* A client's saves in flight. It has two slots, so that a trainer can stage one step while the
 * daemon writes the last, and no more, so that the queue is bounded. */
#pragma once

#include "client/lib/save/save_handle.h"

struct saver;

/* `inherited` is the saver of a parent process, or NULL. */
struct saver *saver_new(ckpt_client *client, struct saver *inherited);
bool saver_is_inherited(const struct saver *saver);

/* Stops watching: the daemon goes on, and each open save ends with -ECANCELED. */
void saver_free(struct saver *saver);

/* Stages the save, then watches it from another thread, which holds a reference to it. */
int saver_submit(struct saver *saver, ckpt_save *save, const struct save_input *input,
		 struct deadline deadline, struct error *err);

int saver_warm(struct saver *saver, const struct save_input *input, struct deadline deadline,
	       struct error *err);

/* Waits for the saves of `run`, or of all runs if that is NULL. Reports none of their failures. */
int saver_settle(struct saver *saver, const char *run, struct deadline deadline, struct error *err);

/* As save_highest_open_id. */
int64_t saver_highest_open_id(struct saver *saver, const char *run);

/* Gives the oldest failure of a save that no caller has been told of, and then forgets it. */
int saver_report(struct saver *saver, struct error *err);

/* The client's saver in this process. NULL if memory runs out. */
struct saver *client_saver(ckpt_client *client);

/* Records how the prune after a durable save went. Only saves made without the saver need this. */
void saver_note_result(struct saver *saver, const ckpt_save *save);

/* The failure of the last such prune, as often as it is asked for. */
int saver_report_prune(struct saver *saver, struct error *err);
