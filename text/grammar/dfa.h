/* A lazy DFA over bytes. Each state is a term and each transition a Brzozowski derivative, computed
 * at its first use and then stored in a table of [states][256]. It is a cache: clearing it loses
 * only time. An undo journal serves speculation. One thread at a time. */
#ifndef GANNET_TEXT_GRAMMAR_DFA_H
#define GANNET_TEXT_GRAMMAR_DFA_H

#include "text/grammar/terms.h"

typedef uint16_t dfa_state;

enum {
    STATE_UNKNOWN,
    STATE_DEAD, /* of TERM_NOTHING, and of every term once the rules are spent */
};

/* How a state fares with the characters of plain.h. */
enum plain_fate {
    PLAIN_UNKNOWN,
    PLAIN_TAKES_ALL,
    PLAIN_TAKES_NONE,
    PLAIN_TAKES_SOME,
};

struct state_info {
    term id;
    uint32_t visit;
    dfa_state compared_with;
    uint32_t first_successor; /* the states that plain characters lead to, if it takes all */
    uint16_t n_successors;
    uint8_t plain_fate;
    uint64_t epoch; /* in which it was made or last journaled */
};

struct saved_state {
    dfa_state index;
    struct state_info state;
    dfa_state next[N_BYTES];
};

struct dfa {
    struct rules *rules;
    struct state_info *states;
    dfa_state (*next)[N_BYTES];
    size_t n_states;
    size_t state_capacity;
    dfa_state *successors;
    size_t n_successors;
    size_t successor_capacity;
    uint32_t n_visits;
    uint64_t epoch; /* each checkpoint begins one */
    struct saved_state *journal;
    size_t n_saved;
    size_t journal_capacity;
};

struct dfa_checkpoint {
    size_t n_states;
    size_t n_successors;
    size_t n_saved;
};

/* Readies one that is zeroed but for its rules, or forgets all states. */
void dfa_clear(struct dfa *dfa);
void dfa_free(struct dfa *dfa);
size_t dfa_count_bytes(const struct dfa *dfa);

struct dfa_checkpoint dfa_checkpoint(struct dfa *dfa);
/* Comes before the terms are rolled back. */
void dfa_roll_back(struct dfa *dfa, const struct dfa_checkpoint *checkpoint);
void dfa_drop_journal(struct dfa *dfa);
/* Comes before any change to a state but to its visit marks. */
void dfa_journal_state(struct dfa *dfa, dfa_state state);

/* These may move the states. */
dfa_state dfa_state_of(struct dfa *dfa, term id);
dfa_state dfa_learn(struct dfa *dfa, dfa_state from, uint8_t byte);

static inline dfa_state dfa_step(struct dfa *dfa, dfa_state from, uint8_t byte) {
    dfa_state to = dfa->next[from][byte];
    return to == STATE_UNKNOWN ? dfa_learn(dfa, from, byte) : to;
}

/* The `work_left` at which a shortcut gives up: after `max_work`, or sooner if it would use the
 * part of the allowance that is kept for the walk. Else shortcuts that keep failing would use it
 * all. */
int64_t dfa_shortcut_floor(const struct dfa *dfa, int64_t max_work);

/* A length, at most `max_bytes`, up to which the two states take the same bytes. It is less than
 * the truth where that would take long to find. */
int dfa_agreement(struct dfa *dfa, dfa_state one, dfa_state other, int max_bytes);

#endif
