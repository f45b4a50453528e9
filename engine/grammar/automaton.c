#include "engine/grammar/automaton.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum {
    MAX_ROWS = 16384,
    ROW_WORK = 24,
};

static row_id add_row(struct automaton *automaton, term id) {
    if (automaton->n_rows == automaton->row_capacity) {
        automaton->rows = memory_grow(automaton->rows, &automaton->row_capacity,
                                      automaton->n_rows + 1, sizeof *automaton->rows);
        automaton->next =
            memory_resize(automaton->next, automaton->row_capacity, sizeof *automaton->next);
    }
    row_id row = automaton->n_rows++;
    automaton->rows[row] = (struct row){.id = id};
    memset(automaton->next[row], ROW_UNKNOWN, sizeof *automaton->next);
    automaton->rules->nodes[id].row = row;
    return row;
}

void automaton_clear(struct automaton *automaton) {
    for (size_t row = 0; row < automaton->n_rows; row++) {
        automaton->rules->nodes[automaton->rows[row].id].row = ROW_UNKNOWN;
    }
    automaton->n_rows = 0;
    automaton->n_successors = 0;
    automaton->n_visits = 0;
    while (automaton->n_rows <= ROW_DEAD) {
        add_row(automaton, TERM_NOTHING);
    }
}

void automaton_free(struct automaton *automaton) {
    free(automaton->rows);
    free(automaton->next);
    free(automaton->successors);
}

row_id automaton_row(struct automaton *automaton, term id) {
    struct rules *rules = automaton->rules;
    if (rules->nodes[id].row != ROW_UNKNOWN) {
        return rules->nodes[id].row;
    }
    rules->is_spent |= automaton->n_rows == MAX_ROWS;
    return terms_charge(rules, ROW_WORK) ? add_row(automaton, id) : ROW_DEAD;
}

row_id automaton_learn(struct automaton *automaton, row_id from, uint8_t byte) {
    struct rules *rules = automaton->rules;
    term id = automaton->rows[from].id;
    if (!byte_set_has(&rules->nodes[id].first, byte)) {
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
