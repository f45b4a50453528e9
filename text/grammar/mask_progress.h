/* Where a paused walk of the token trie resumes, so that one token mask can be built over several
 * engine steps. */
#ifndef GANNET_TEXT_GRAMMAR_MASK_PROGRESS_H
#define GANNET_TEXT_GRAMMAR_MASK_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

#include "text/grammar/term.h"

/* A zeroed one has not begun. */
struct mask_progress {
    bool is_paused;
    bool is_plain;   /* the plain tokens are done, so the walk is over the others */
    int known_bytes; /* tokens up to this length were copied from another mask */
    term id;
    uint32_t next_node;
    uint32_t n_steps;
};

#endif
