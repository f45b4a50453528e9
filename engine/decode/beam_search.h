/* Beam search's ranking, as transformers does it with its defaults. A round ranks every beam's
 * continuations by their FP32 sums of logprobs. Those of the first n_beams that end become
 * hypotheses, and the first n_beams that do not end are the next beams, so the top n_beams +
 * n_stop_tokens of each beam suffice. It runs no model. One thread at a time. */
#ifndef GANNET_ENGINE_DECODE_BEAM_SEARCH_H
#define GANNET_ENGINE_DECODE_BEAM_SEARCH_H

#include <stddef.h>

#include "engine/decode/request.h"

_Static_assert(REQUEST_MAX_BEAMS + REQUEST_MAX_STOP_TOKENS <= MAX_TOP_LOGPROBS,
               "a beam ranks enough tokens to go on even if the stop tokens lead");

/* A beam's last token, and which beam of the round before it continues. */
struct beam {
    struct token_logprob last;
    int parent;
    float sum; /* of all its logprobs */
};

struct hypothesis {
    struct beam end;
    int n_tokens;
    enum finish finish;
};

struct beam_search {
    const struct request *request;
    int round;          /* how many tokens each live beam has */
    struct beam *trail; /* [round + 1][n_beams]; round 0 has one beam, which is empty */
    size_t trail_capacity;
    int n_live;
    int n_top;
    struct token_logprob top[REQUEST_MAX_BEAMS]
                            [MAX_TOP_LOGPROBS]; /* each live beam's n_top, best first */

    struct hypothesis best;
    float scores[REQUEST_MAX_BEAMS]; /* of the best hypotheses, descending */
    int n_scores;
};

/* The request outlives the search. */
void beam_search_init(struct beam_search *search, const struct request *request, int vocabulary);
void beam_search_free(struct beam_search *search);

/* Turns `top` into hypotheses and the next round's beams. False once the search is over; `best`
 * then holds unless n_scores is 0. */
bool beam_search_advance(struct beam_search *search);
struct beam beam_search_live(const struct beam_search *search, int index);
/* The beam that one of `n_tokens` continues. */
struct beam beam_search_parent(const struct beam_search *search, struct beam beam, int n_tokens);

#endif
