/* An annotation is a metric or a piece of metadata that a checkpoint got after it was saved. Its
 * value is among the others, in `metrics` or `meta`, and the checkpoint's `annotated` says when it
 * was set: {metrics: {NAME: microseconds}, meta: {NAME: microseconds}}. Of two copies of a
 * checkpoint, the one with the later time has the value that counts, so stores and a mirror come to
 * agree in whatever order they meet.
 *
 * These functions take any object with those three fields, and replace a field sooner than change
 * it, since it may be shared with another object. */
#pragma once

#include "proto/error.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

/* Sets the `metrics` and `meta` of `given`, as of now. */
int annotations_set(json_t *checkpoint, const json_t *given, struct error *err);

/* Takes over the annotations that `other` has later values for. */
int annotations_merge(json_t *checkpoint, const json_t *other, struct error *err);

/* Whether annotations_merge would change anything. */
bool annotations_lag(const json_t *checkpoint, const json_t *other);

/* The time of the latest, or 0. */
int64_t annotations_latest(const json_t *checkpoint);

/* Whether any was set at that very time. */
bool annotations_include(const json_t *checkpoint, int64_t time_us);
