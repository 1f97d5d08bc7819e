/* All that ckpt prints. Formats and their arguments are escaped alike, so no name can drive the
 * terminal, and a format holds no newline of its own. A failed write is remembered, and fails the
 * command at its end. */
#pragma once

#include "proto/error.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

/* Shown only on a terminal, and not under NO_COLOR. */
enum style {
	STYLE_PLAIN,
	STYLE_BOLD,
	STYLE_DIM,
	STYLE_RED,
	STYLE_GREEN,
	STYLE_YELLOW,
	STYLE_CYAN,
};

/* These print part of a line, the rest of a line with its end, and only the end. */
void print(enum style style, const char *format, ...) __attribute__((format(printf, 2, 3)));
void print_line(const char *format, ...) __attribute__((format(printf, 1, 2)));
void print_newline(void);

/* Takes `json`; NULL is taken for a failed json_pack. Ends the line. */
int print_json(json_t *json, struct error *err);

/* Likewise on one line, for a stream of values. */
int print_json_line(json_t *json, struct error *err);

/* Writes bytes unescaped, so it is only for data sent to a pipe, or for ckpt's own text. */
int print_bytes(const void *bytes, size_t size, struct error *err);

/* Part of a line that a program will read: exact, but escaped if stdout is a terminal. */
void print_exact(const char *text, size_t size);

/* A line on stderr, after "ckpt: ". */
void print_diagnostic(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* 0 if `stream` is no terminal. */
size_t terminal_columns(FILE *stream);

/* Flushes stdout, and reports the first write that failed. */
int output_finish(struct error *err);
