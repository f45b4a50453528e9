#include "text/grammar/dfa.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum {
    MAX_ROWS = 16384,
    ROW_WORK = 24,
    MAX_COMPARED_PAIRS = 512,
    MAX_COMPARING_WORK = 30000,
    RESERVED_WORK = 600000,
};

static row_id add_row(struct automaton *automaton, term id) {
    if (automaton->n_rows == automaton->row_capacity) {
        automaton->rows = memory_grow(automaton->rows, &automaton->row_capacity,
                                      automaton->n_rows + 1, sizeof *automaton->rows);
        automaton->next =
            memory_resize(automaton->next, automaton->row_capacity, sizeof *automaton->next);
    }
    row_id row = automaton->n_rows++;
    automaton->rows[row] = (struct row){.id = id, .epoch = automaton->epoch};
    memset(automaton->next[row], ROW_UNKNOWN, sizeof *automaton->next);
    automaton->rules->notes[id].row = row;
    return row;
}

static void forget_rows(struct automaton *automaton, size_t n_kept) {
    while (automaton->n_rows > n_kept) {
        automaton->rules->notes[automaton->rows[--automaton->n_rows].id].row = ROW_UNKNOWN;
    }
}

void automaton_clear(struct automaton *automaton) {
    forget_rows(automaton, 0);
    automaton_free(automaton);
    *automaton = (struct automaton){.rules = automaton->rules};
    while (automaton->n_rows <= ROW_DEAD) {
        add_row(automaton, TERM_NOTHING);
    }
}

void automaton_free(struct automaton *automaton) {
    free(automaton->rows);
    free(automaton->next);
    free(automaton->successors);
    free(automaton->journal);
}

size_t automaton_count_bytes(const struct automaton *automaton) {
    return automaton->row_capacity * (sizeof *automaton->rows + sizeof *automaton->next) +
           automaton->successor_capacity * sizeof *automaton->successors +
           automaton->journal_capacity * sizeof *automaton->journal;
}

struct automaton_checkpoint automaton_checkpoint(struct automaton *automaton) {
    automaton->epoch++;
    return (struct automaton_checkpoint){automaton->n_rows, automaton->n_successors,
                                         automaton->n_saved};
}

void automaton_journal_row(struct automaton *automaton, row_id row) {
    if (!automaton->rules->has_checkpoints || automaton->rows[row].epoch == automaton->epoch) {
        return;
    }
    automaton->journal = memory_grow(automaton->journal, &automaton->journal_capacity,
                                     automaton->n_saved + 1, sizeof *automaton->journal);
    struct saved_row *saved = &automaton->journal[automaton->n_saved++];
    saved->index = row;
    saved->row = automaton->rows[row];
    memcpy(saved->next, automaton->next[row], sizeof saved->next);
    automaton->rows[row].epoch = automaton->epoch;
}

void automaton_roll_back(struct automaton *automaton,
                         const struct automaton_checkpoint *checkpoint) {
    while (automaton->n_saved > checkpoint->n_saved) {
        const struct saved_row *saved = &automaton->journal[--automaton->n_saved];
        automaton->rows[saved->index] = saved->row;
        memcpy(automaton->next[saved->index], saved->next, sizeof saved->next);
    }
    forget_rows(automaton, checkpoint->n_rows);
    automaton->n_successors = checkpoint->n_successors;
}

void automaton_drop_journal(struct automaton *automaton) {
    free(automaton->journal);
    automaton->journal = NULL;
    automaton->n_saved = 0;
    automaton->journal_capacity = 0;
}

row_id automaton_row(struct automaton *automaton, term id) {
    struct rules *rules = automaton->rules;
    if (rules->notes[id].row != ROW_UNKNOWN) {
        return rules->notes[id].row;
    }
    rules->is_spent |= automaton->n_rows == MAX_ROWS;
    return terms_charge(rules, ROW_WORK) ? add_row(automaton, id) : ROW_DEAD;
}

row_id automaton_learn(struct automaton *automaton, row_id from, uint8_t byte) {
    struct rules *rules = automaton->rules;
    term id = automaton->rows[from].id;
    automaton_journal_row(automaton, from);
    if (!byte_set_has(&terms_node(rules, id)->first, byte)) {
        automaton->next[from][byte] = ROW_DEAD;
        return ROW_DEAD;
    }
    struct byte_set alike = byte_set_all();
    row_id to = automaton_row(automaton, terms_derive(rules, id, byte, &alike));
    if (rules->is_spent) {
        return ROW_DEAD;
    }
    for (int i = 0; i < BYTE_SET_WORDS; i++) {
        for (uint64_t bits = alike.words[i]; bits; bits &= bits - 1) {
            automaton->next[from][i * 64 + __builtin_ctzll(bits)] = to;
        }
    }
    return to;
}

int64_t automaton_shortcut_floor(const struct automaton *automaton, int64_t max_work) {
    int64_t floor = automaton->rules->work_left - max_work;
    return floor > RESERVED_WORK ? floor : RESERVED_WORK;
}

struct comparison {
    row_id pairs[MAX_COMPARED_PAIRS][2];
    int n_pairs;
    uint32_t visit;
};

/* False if the pair differs in its next byte, or there is no room for the pairs that follow it. */
static bool compare_next(struct automaton *automaton, struct comparison *comparison, int index) {
    for (int byte = 0; byte < N_BYTES; byte++) {
        row_id one = automaton_step(automaton, comparison->pairs[index][0], byte);
        row_id other = automaton_step(automaton, comparison->pairs[index][1], byte);
        struct row *row = &automaton->rows[one];
        if (one == other || (row->visit == comparison->visit && row->compared_with == other)) {
            continue;
        }
        if (one == ROW_DEAD || other == ROW_DEAD || comparison->n_pairs == MAX_COMPARED_PAIRS) {
            return false;
        }
        row->visit = comparison->visit;
        row->compared_with = other;
        comparison->pairs[comparison->n_pairs][0] = one;
        comparison->pairs[comparison->n_pairs++][1] = other;
    }
    return true;
}

int automaton_agreement(struct automaton *automaton, row_id one, row_id other, int max_bytes) {
    struct comparison comparison = {{{one, other}}, 1, ++automaton->n_visits};
    int64_t least_work = automaton_shortcut_floor(automaton, MAX_COMPARING_WORK);
    int index = 0;
    for (int n_bytes = 0; n_bytes < max_bytes; n_bytes++) {
        for (int stop = comparison.n_pairs; index < stop; index++) {
            if (automaton->rules->work_left < least_work ||
                !compare_next(automaton, &comparison, index)) {
                return n_bytes;
            }
        }
    }
    return max_bytes;
}
