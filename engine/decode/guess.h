/* Speculation: how many tokens a sequence should guess, and which. Guesses are checked against the
 * draws that would have been made anyway, so nothing here can change an answer, only its speed.
 * The scheduler's thread calls it. */
#ifndef GANNET_ENGINE_DECODE_GUESS_H
#define GANNET_ENGINE_DECODE_GUESS_H

#include "engine/schedule/step.h"

enum {
    /* From this many running sequences on, a step has no room to spare. */
    GUESS_MAX_RUNNING = 64,
    GUESS_LONGEST_MATCH = 6,
};

/* What a sequence's past says about its guesses. */
struct guess_record {
    int count;      /* the guesses wanted for the step being planned */
    bool was_asked; /* for any, before the draft or the grammar lowered the count */
    /* The last `n_matched` of the first `n_seen` tokens also stand just before `source`. */
    int n_seen;
    int source;
    int n_matched;
    /* The running share of right guesses after a match of each length. Lookup keeps score even
     * while it makes no guess. A draft model has only the first. */
    float hit_rates[GUESS_LONGEST_MATCH + 1];
};

/* A zeroed one never guesses. Costs are in steps of one row. */
struct guesser {
    int max_guesses;
    float row_cost;  /* of one more row in a step */
    float step_cost; /* of a step that guesses at all, which nothing can be launched behind */
    /* Optional, in place of lookup. It writes each span's `guess.count` guesses after its
     * sequence's tokens, or lowers that count. */
    void (*draft)(void *context, const struct step *step);
    void *context;
    float draft_cost; /* of each guess */
};

struct guess_record guess_record_new(void);

/* Sets a sequence's count, and returns the tokens that this should gain, less their cost. */
float guess_weigh(const struct guesser *guesser, struct sequence *sequence, int n_running);
/* Writes the guesses of the step's sequences after their tokens. It may lower their counts. */
void guess_write(const struct guesser *guesser, const struct step *step);
void guess_learn(const struct guesser *guesser, struct sequence *sequence, bool was_right);

#endif
