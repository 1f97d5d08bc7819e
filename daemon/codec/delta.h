/* CODEC_DELTA. Private to the codec; codec.h declares the encoder. */
#pragma once

#include "daemon/codec/codec.h"

/* False if the input is damaged. */
bool delta_decode(struct codec *codec, const struct codec_input *input, uint8_t *plain,
		  size_t size);
