/* Unicode normalization form C that keeps alignments. utf8proc supplies the tables; its own
 * normalizer loses positions, and sorts a run of marks in quadratic time. Any thread. */
#ifndef GANNET_TEXT_TOKENIZER_SPLIT_NFC_H
#define GANNET_TEXT_TOKENIZER_SPLIT_NFC_H

#include "text/tokenizer/split/piece.h"

/* Appends the piece in NFC. */
void nfc_normalize(struct piece piece, struct piece_buffer *out);

#endif
