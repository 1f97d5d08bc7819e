/* Tells from a tensor's key whether training changes it by gradients. NaN or infinity in such a
 * tensor means that training has diverged, whereas a buffer or a mask may hold them by design. */
#pragma once

#include <stdbool.h>

/* Whether the dotted key is what frameworks and people call weights, their running statistics, or
 * optimizer state. */
bool key_names_weights(const char *key);
