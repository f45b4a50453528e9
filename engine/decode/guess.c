#include "engine/decode/guess.h"

#include <math.h>
#include <sys/param.h>

#include "engine/schedule/sequence.h"

enum {
    DRAFT_RATE = 0,
    SHORTEST_MATCH = 2,
};

static const struct guess_record NEW_RECORD = {
    .hit_rates = {0.7F, 0, 0.15F, 0.3F, 0.45F, 0.6F, 0.8F}};
static const float LEARNING_RATE = 1.0F / 8;
/* A draft that has fallen out of use is tried again after some tens of tokens. */
static const float FORGETTING_RATE = 1.0F / 64;
/* However cheap a row is, a long context makes it dearer. */
static const float LEAST_CHANCE = 0.12F;

struct guess_record guess_record_new(void) {
    return NEW_RECORD;
}

static void move_towards(float *rate, float target, float share) {
    *rate += (target - *rate) * share;
}

/* ---- Lookup ---- */

/* Finds the longest earlier copy of the last tokens, and of equal ones the latest. */
static void find_match(struct guess_record *record, const int32_t *tokens, int n_tokens) {
    const int32_t *last = tokens + n_tokens - 1;
    for (int end = n_tokens - 2; end > 0 && record->n_matched < GUESS_LONGEST_MATCH; end--) {
        if (tokens[end] != *last) {
            continue;
        }
        int length = 1;
        while (length < MIN(GUESS_LONGEST_MATCH, end + 1) &&
               tokens[end - length] == last[-length]) {
            length++;
        }
        if (length >= SHORTEST_MATCH && length > record->n_matched) {
            record->n_matched = length;
            record->source = end + 1;
        }
    }
}

static void follow_text(struct guess_record *record, const int32_t *tokens, int n_tokens) {
    if (record->n_seen == n_tokens) {
        return;
    }
    for (int i = record->n_seen; i < n_tokens && record->n_matched > 0; i++) {
        bool is_hit = tokens[i] == tokens[record->source++];
        move_towards(&record->hit_rates[record->n_matched], is_hit, LEARNING_RATE);
        record->n_matched = is_hit ? MIN(record->n_matched + 1, GUESS_LONGEST_MATCH) : 0;
    }
    record->n_seen = n_tokens;
    find_match(record, tokens, n_tokens);
}

/* ---- Choosing ---- */

/* The chance that a guess is right if the `n_before` ahead of it are. */
static float hit_rate(const struct guesser *guesser, const struct guess_record *record,
                      int n_before) {
    if (guesser->draft != NULL) {
        return record->hit_rates[DRAFT_RATE];
    }
    int n_matched = MIN(record->n_matched + n_before, GUESS_LONGEST_MATCH);
    return record->n_matched > 0 ? record->hit_rates[n_matched] : 0;
}

float guess_weigh(const struct guesser *guesser, struct sequence *sequence, int n_running) {
    struct guess_record *record = &sequence->guess;
    if (guesser->draft == NULL) {
        follow_text(record, sequence->tokens, sequence->n_tokens);
    } else if (record->hit_rates[DRAFT_RATE] < NEW_RECORD.hit_rates[DRAFT_RATE]) {
        move_towards(&record->hit_rates[DRAFT_RATE], NEW_RECORD.hit_rates[DRAFT_RATE],
                     FORGETTING_RATE);
    }
    /* A row gains a token for one sequence, and delays them all. */
    float rows_cost = (float)n_running * guesser->row_cost;
    float cost = fmaxf(rows_cost / (1 + rows_cost), LEAST_CHANCE) + guesser->draft_cost;
    int max_count = MIN(guesser->max_guesses, sequence_count_guessable(sequence));
    float chance = 1;
    float gain = 0;
    for (record->count = 0; record->count < max_count; record->count++) {
        chance *= hit_rate(guesser, record, record->count);
        if (chance <= cost) {
            break;
        }
        gain += chance - cost;
    }
    return gain;
}

void guess_write(const struct guesser *guesser, const struct step *step) {
    for (int i = 0; i < step->n_spans; i++) {
        struct guess_record *record = &step->spans[i].sequence->guess;
        record->was_asked = record->count > 0;
    }
    if (guesser->draft != NULL) {
        guesser->draft(guesser->context, step);
    }
    for (int i = 0; i < step->n_spans; i++) {
        struct sequence *sequence = step->spans[i].sequence;
        struct guess_record *record = &sequence->guess;
        int32_t *guesses = sequence->tokens + sequence->n_tokens;
        /* A copy that runs into its own guesses repeats them, as the text would. */
        for (int j = 0; j < record->count && guesser->draft == NULL; j++) {
            guesses[j] = sequence->tokens[record->source + j];
        }
        if (sequence->guide != NULL) {
            record->count = guide_count_allowed(sequence->guide, guesses, record->count);
        }
        /* No check will count this miss. */
        if (record->was_asked && record->count == 0) {
            guess_learn(guesser, sequence, false);
        }
    }
}

void guess_learn(const struct guesser *guesser, struct sequence *sequence, bool was_right) {
    if (guesser->draft != NULL) {
        move_towards(&sequence->guess.hit_rates[DRAFT_RATE], was_right, LEARNING_RATE);
    }
}
