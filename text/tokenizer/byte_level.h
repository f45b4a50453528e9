/* The alphabet of byte-level BPE (GPT-2's bytes_to_unicode), in which a vocabulary spells each of
 * the 256 bytes as one printable character. Any thread. */
#ifndef GANNET_TEXT_TOKENIZER_BYTE_LEVEL_H
#define GANNET_TEXT_TOKENIZER_BYTE_LEVEL_H

#include <stdbool.h>

#include "base/buffer.h"

void byte_level_spell(const char *bytes, size_t n_bytes, struct buffer *out);
/* Appends the bytes that valid UTF-8 spells; false, appending nothing, if it leaves the alphabet.
 */
bool byte_level_read(const char *spelling, size_t length, struct buffer *out);

#endif
