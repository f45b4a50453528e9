/* Prompt lookup (n-gram) decoding: proposes what followed the longest earlier copy of a sequence's
 * last 2 to 6 tokens. It keeps each sequence's acceptance rate by length of match, also while its
 * tokens are not used. */
#ifndef GANNET_ENGINE_DECODE_LOOKUP_H
#define GANNET_ENGINE_DECODE_LOOKUP_H

#include "engine/decode/proposer.h"

struct proposer *lookup_open(void);

#endif
