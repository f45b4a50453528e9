/* Remembers derivatives as a table with a row for each term met and a column for each byte, filled
 * as they are asked for. It is a cache: clearing it loses only time. One thread at a time. */
#ifndef GANNET_TEXT_GRAMMAR_DFA_H
#define GANNET_TEXT_GRAMMAR_DFA_H

#include "text/grammar/terms.h"

typedef uint16_t row_id;

enum {
    ROW_UNKNOWN,
    ROW_DEAD, /* of TERM_NOTHING, and of every term once the rules are spent */
};

/* How a row fares with the characters of plain.h. */
enum plain_fate {
    PLAIN_UNKNOWN,
    PLAIN_TAKES_ALL,
    PLAIN_TAKES_NONE,
    PLAIN_TAKES_SOME,
};

struct row {
    term id;
    uint32_t visit;
    row_id compared_with;
    uint32_t first_successor; /* the rows that plain characters lead to, if it takes all */
    uint16_t n_successors;
    uint8_t plain_fate;
    uint64_t epoch; /* in which it was made or last journaled */
};

struct saved_row {
    row_id index;
    struct row row;
    row_id next[N_BYTES];
};

struct automaton {
    struct rules *rules;
    struct row *rows;
    row_id (*next)[N_BYTES];
    size_t n_rows;
    size_t row_capacity;
    row_id *successors;
    size_t n_successors;
    size_t successor_capacity;
    uint32_t n_visits;
    uint64_t epoch; /* each checkpoint begins one */
    struct saved_row *journal;
    size_t n_saved;
    size_t journal_capacity;
};

struct automaton_checkpoint {
    size_t n_rows;
    size_t n_successors;
    size_t n_saved;
};

/* Readies one that is zeroed but for its rules, or forgets all rows. */
void automaton_clear(struct automaton *automaton);
void automaton_free(struct automaton *automaton);
size_t automaton_count_bytes(const struct automaton *automaton);

struct automaton_checkpoint automaton_checkpoint(struct automaton *automaton);
/* Comes before the terms are rolled back. */
void automaton_roll_back(struct automaton *automaton,
                         const struct automaton_checkpoint *checkpoint);
void automaton_drop_journal(struct automaton *automaton);
/* Comes before any change to a row but to its visit marks. */
void automaton_journal_row(struct automaton *automaton, row_id row);

/* These may move the rows. */
row_id automaton_row(struct automaton *automaton, term id);
row_id automaton_learn(struct automaton *automaton, row_id from, uint8_t byte);

static inline row_id automaton_step(struct automaton *automaton, row_id from, uint8_t byte) {
    row_id to = automaton->next[from][byte];
    return to == ROW_UNKNOWN ? automaton_learn(automaton, from, byte) : to;
}

/* The `work_left` at which a shortcut gives up: after `max_work`, or sooner if it would use the
 * part of the allowance that is kept for the walk. Else shortcuts that keep failing would use it
 * all. */
int64_t automaton_shortcut_floor(const struct automaton *automaton, int64_t max_work);

/* A length, at most `max_bytes`, up to which the two rows take the same bytes. It is less than the
 * truth where that would take long to find. */
int automaton_agreement(struct automaton *automaton, row_id one, row_id other, int max_bytes);

#endif
