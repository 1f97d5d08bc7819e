/* What the readers of one safetensors file and of DCP's shards in that format share. */
#pragma once

#include "client/formats/scan.h"

/* Reads a file as a dict of tensors, with the header's "__metadata__" as a note. */
int safetensors_read(struct scan *scan, uint32_t file, struct node **root);

/* Reports a file that was read by itself, although it holds one rank's slices of its tensors. */
int dcp_safetensors_check_alone(struct scan *scan, uint32_t file, const struct node *root);
