#include "text/grammar/dfa.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum {
    MAX_STATES = 16384,
    STATE_WORK = 24,
    MAX_COMPARED_PAIRS = 512,
    MAX_COMPARING_WORK = 30000,
    RESERVED_WORK = 600000,
};

static dfa_state add_state(struct dfa *dfa, term id) {
    if (dfa->n_states == dfa->state_capacity) {
        dfa->states =
            memory_grow(dfa->states, &dfa->state_capacity, dfa->n_states + 1, sizeof *dfa->states);
        dfa->next = memory_resize(dfa->next, dfa->state_capacity, sizeof *dfa->next);
    }
    dfa_state state = dfa->n_states++;
    dfa->states[state] = (struct state_info){.id = id, .epoch = dfa->epoch};
    memset(dfa->next[state], STATE_UNKNOWN, sizeof *dfa->next);
    dfa->rules->notes[id].state = state;
    return state;
}

static void forget_states(struct dfa *dfa, size_t n_kept) {
    while (dfa->n_states > n_kept) {
        dfa->rules->notes[dfa->states[--dfa->n_states].id].state = STATE_UNKNOWN;
    }
}

void dfa_clear(struct dfa *dfa) {
    forget_states(dfa, 0);
    struct dfa old = *dfa;
    *dfa = (struct dfa){.rules = old.rules};
    dfa_free(&old);
    while (dfa->n_states <= STATE_DEAD) {
        add_state(dfa, TERM_NOTHING);
    }
}

void dfa_free(struct dfa *dfa) {
    free(dfa->states);
    free(dfa->next);
    free(dfa->successors);
    free(dfa->journal);
}

size_t dfa_count_bytes(const struct dfa *dfa) {
    return dfa->state_capacity * (sizeof *dfa->states + sizeof *dfa->next) +
           dfa->successor_capacity * sizeof *dfa->successors +
           dfa->journal_capacity * sizeof *dfa->journal;
}

struct dfa_checkpoint dfa_checkpoint(struct dfa *dfa) {
    dfa->epoch++;
    return (struct dfa_checkpoint){dfa->n_states, dfa->n_successors, dfa->n_saved};
}

void dfa_journal_state(struct dfa *dfa, dfa_state state) {
    if (!dfa->rules->has_checkpoints || dfa->states[state].epoch == dfa->epoch) {
        return;
    }
    dfa->journal =
        memory_grow(dfa->journal, &dfa->journal_capacity, dfa->n_saved + 1, sizeof *dfa->journal);
    struct saved_state *saved = &dfa->journal[dfa->n_saved++];
    saved->index = state;
    saved->state = dfa->states[state];
    memcpy(saved->next, dfa->next[state], sizeof saved->next);
    dfa->states[state].epoch = dfa->epoch;
}

void dfa_roll_back(struct dfa *dfa, const struct dfa_checkpoint *checkpoint) {
    while (dfa->n_saved > checkpoint->n_saved) {
        const struct saved_state *saved = &dfa->journal[--dfa->n_saved];
        dfa->states[saved->index] = saved->state;
        memcpy(dfa->next[saved->index], saved->next, sizeof saved->next);
    }
    forget_states(dfa, checkpoint->n_states);
    dfa->n_successors = checkpoint->n_successors;
}

void dfa_drop_journal(struct dfa *dfa) {
    free(dfa->journal);
    dfa->journal = NULL;
    dfa->n_saved = 0;
    dfa->journal_capacity = 0;
}

dfa_state dfa_state_of(struct dfa *dfa, term id) {
    struct rules *rules = dfa->rules;
    if (rules->notes[id].state != STATE_UNKNOWN) {
        return rules->notes[id].state;
    }
    rules->is_spent |= dfa->n_states == MAX_STATES;
    return terms_charge(rules, STATE_WORK) ? add_state(dfa, id) : STATE_DEAD;
}

dfa_state dfa_learn(struct dfa *dfa, dfa_state from, uint8_t byte) {
    struct rules *rules = dfa->rules;
    term id = dfa->states[from].id;
    dfa_journal_state(dfa, from);
    if (!byte_set_has(&terms_node(rules, id)->first, byte)) {
        dfa->next[from][byte] = STATE_DEAD;
        return STATE_DEAD;
    }
    struct byte_set alike = byte_set_all();
    dfa_state to = dfa_state_of(dfa, terms_derive(rules, id, byte, &alike));
    if (rules->is_spent) {
        return STATE_DEAD;
    }
    for (int i = 0; i < BYTE_SET_WORDS; i++) {
        for (uint64_t bits = alike.words[i]; bits; bits &= bits - 1) {
            dfa->next[from][i * 64 + __builtin_ctzll(bits)] = to;
        }
    }
    return to;
}

int64_t dfa_shortcut_floor(const struct dfa *dfa, int64_t max_work) {
    int64_t floor = dfa->rules->work_left - max_work;
    return floor > RESERVED_WORK ? floor : RESERVED_WORK;
}

struct comparison {
    dfa_state pairs[MAX_COMPARED_PAIRS][2];
    int n_pairs;
    uint32_t visit;
};

/* False if the pair differs in its next byte, or there is no room for the pairs that follow it. */
static bool compare_next(struct dfa *dfa, struct comparison *comparison, int index) {
    for (int byte = 0; byte < N_BYTES; byte++) {
        dfa_state one = dfa_step(dfa, comparison->pairs[index][0], byte);
        dfa_state other = dfa_step(dfa, comparison->pairs[index][1], byte);
        struct state_info *state = &dfa->states[one];
        if (one == other || (state->visit == comparison->visit && state->compared_with == other)) {
            continue;
        }
        if (one == STATE_DEAD || other == STATE_DEAD || comparison->n_pairs == MAX_COMPARED_PAIRS) {
            return false;
        }
        state->visit = comparison->visit;
        state->compared_with = other;
        comparison->pairs[comparison->n_pairs][0] = one;
        comparison->pairs[comparison->n_pairs++][1] = other;
    }
    return true;
}

int dfa_agreement(struct dfa *dfa, dfa_state one, dfa_state other, int max_bytes) {
    struct comparison comparison = {{{one, other}}, 1, ++dfa->n_visits};
    int64_t least_work = dfa_shortcut_floor(dfa, MAX_COMPARING_WORK);
    int index = 0;
    for (int n_bytes = 0; n_bytes < max_bytes; n_bytes++) {
        for (int stop = comparison.n_pairs; index < stop; index++) {
            if (dfa->rules->work_left < least_work || !compare_next(dfa, &comparison, index)) {
                return n_bytes;
            }
        }
    }
    return max_bytes;
}
