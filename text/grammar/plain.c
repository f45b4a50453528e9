#include "text/grammar/plain.h"

#include "base/memory.h"

enum {
    MAX_PROOF_ROWS = 384,
    MOVE_WORK = 8,
    MAX_PROOF_WORK = 120000,
};

/* Where in a character the next byte falls. */
enum phase {
    AT_START,
    ONE_LEFT,
    TWO_LEFT,
    AFTER_E0,
    AFTER_E2,
    AFTER_E2_80,
    AFTER_ED,
    AFTER_F0,
    N_PHASES,
};

enum {
    MAX_MOVES = 11
};

/* By phase. A `last` of 0 ends each list. */
static const struct move {
    uint8_t first;
    uint8_t last;
    uint8_t to;
} MOVES[N_PHASES][MAX_MOVES + 1] = {
    [AT_START] = {{']', '~', AT_START},
                  {'#', '[', AT_START},
                  {' ', '!', AT_START},
                  {0xC2, 0xDF, ONE_LEFT},
                  {0xE3, 0xEC, TWO_LEFT},
                  {0xE0, 0xE0, AFTER_E0},
                  {0xE1, 0xE1, TWO_LEFT},
                  {0xE2, 0xE2, AFTER_E2},
                  {0xED, 0xED, AFTER_ED},
                  {0xEE, 0xEF, TWO_LEFT},
                  {0xF0, 0xF0, AFTER_F0}},
    [ONE_LEFT] = {{0x80, 0xBF, AT_START}},
    [TWO_LEFT] = {{0x80, 0xBF, ONE_LEFT}},
    [AFTER_E0] = {{0xA0, 0xBF, ONE_LEFT}},
    [AFTER_E2] = {{0x80, 0x80, AFTER_E2_80}, {0x81, 0xBF, ONE_LEFT}},
    [AFTER_E2_80] = {{0x80, 0xA7, AT_START}, {0xAA, 0xBF, AT_START}},
    [AFTER_ED] = {{0x80, 0x9F, ONE_LEFT}},
    [AFTER_F0] = {{0x90, 0xBF, TWO_LEFT}},
};

int plain_length(const uint8_t *bytes, size_t n_bytes) {
    int length = 0;
    enum phase phase = AT_START;
    for (size_t i = 0; i < n_bytes; i++) {
        const struct move *move = MOVES[phase];
        while (move->last && (bytes[i] < move->first || bytes[i] > move->last)) {
            move++;
        }
        length += phase == AT_START;
        if (!move->last || length > MAX_PLAIN_LENGTH) {
            return NOT_PLAIN;
        }
        phase = move->to;
    }
    return length;
}

static void add_successor(struct automaton *automaton, size_t first, row_id row) {
    for (size_t i = first; i < automaton->n_successors; i++) {
        if (automaton->successors[i] == row) {
            return;
        }
    }
    automaton->successors = memory_grow(automaton->successors, &automaton->successor_capacity,
                                        automaton->n_successors + 1, sizeof row);
    automaton->successors[automaton->n_successors++] = row;
}

/* Whether the row takes every way to finish a character. Lists, from successor `first` on, where
 * they lead. `finished` has, for each phase, the last row that was seen to. */
static bool finishes_all(struct automaton *automaton, row_id from, enum phase phase, size_t first,
                         row_id finished[N_PHASES]) {
    for (const struct move *move = MOVES[phase]; move->last; move++) {
        for (int byte = move->first; byte <= move->last; byte++) {
            row_id to = automaton_step(automaton, from, byte);
            if (to == finished[move->to]) {
                continue;
            }
            if (to == ROW_DEAD || !terms_charge(automaton->rules, MOVE_WORK)) {
                return false;
            }
            if (move->to == AT_START) {
                add_successor(automaton, first, to);
            } else if (!finishes_all(automaton, to, move->to, first, finished)) {
                return false;
            }
            finished[move->to] = to;
        }
    }
    return true;
}

static bool starts_none(struct automaton *automaton, row_id from) {
    for (const struct move *move = MOVES[AT_START]; move->last; move++) {
        for (int byte = move->first; byte <= move->last; byte++) {
            if (automaton_step(automaton, from, byte) != ROW_DEAD) {
                return false;
            }
        }
    }
    return true;
}

static enum plain_fate find_fate(struct automaton *automaton, row_id from) {
    if (automaton->rows[from].plain_fate != PLAIN_UNKNOWN) {
        return automaton->rows[from].plain_fate;
    }
    size_t first = automaton->n_successors;
    row_id finished[N_PHASES] = {ROW_UNKNOWN};
    enum plain_fate fate = PLAIN_TAKES_ALL;
    if (!finishes_all(automaton, from, AT_START, first, finished)) {
        automaton->n_successors = first;
        fate = starts_none(automaton, from) ? PLAIN_TAKES_NONE : PLAIN_TAKES_SOME;
    }
    if (automaton->rules->is_spent) {
        return PLAIN_TAKES_SOME;
    }
    automaton_journal_row(automaton, from);
    struct row *row = &automaton->rows[from];
    row->plain_fate = fate;
    row->first_successor = first;
    row->n_successors = automaton->n_successors - first;
    return fate;
}

/* The rows that plain texts lead to, by the length of the shortest that does. */
struct proof {
    row_id rows[MAX_PROOF_ROWS];
    size_t n_rows;
    uint32_t first_visit; /* a row's visit is this plus that length */
    bool has_shortcut;    /* some row is also reached by a longer text */
};

/* False if there is no room. */
static bool add_successors(struct proof *proof, struct automaton *automaton, row_id from) {
    const struct row *row = &automaton->rows[from];
    for (size_t i = 0; i < row->n_successors; i++) {
        row_id to = automaton->successors[row->first_successor + i];
        if (automaton->rows[to].visit >= proof->first_visit) {
            proof->has_shortcut |= automaton->rows[to].visit <= row->visit;
        } else if (proof->n_rows == MAX_PROOF_ROWS) {
            return false;
        } else {
            automaton->rows[to].visit = row->visit + 1;
            proof->rows[proof->n_rows++] = to;
        }
    }
    return true;
}

int plain_reach(struct automaton *automaton, row_id from) {
    struct proof proof = {.rows = {from}, .n_rows = 1, .first_visit = automaton->n_visits + 1};
    automaton->n_visits += MAX_PLAIN_LENGTH + 1;
    automaton->rows[from].visit = proof.first_visit;
    int64_t least_work = automaton_shortcut_floor(automaton, MAX_PROOF_WORK);
    if (automaton->rules->work_left < least_work) {
        return NOT_PLAIN;
    }
    size_t first = 0;
    for (int length = 0; length < MAX_PLAIN_LENGTH && first < proof.n_rows; length++) {
        size_t stop = proof.n_rows;
        enum plain_fate fate = find_fate(automaton, proof.rows[first]);
        for (; first < stop; first++) {
            if (fate == PLAIN_TAKES_SOME || automaton->rules->work_left < least_work ||
                find_fate(automaton, proof.rows[first]) != fate ||
                !add_successors(&proof, automaton, proof.rows[first])) {
                return NOT_PLAIN;
            }
        }
        if (fate == PLAIN_TAKES_NONE) {
            return proof.has_shortcut ? NOT_PLAIN : length;
        }
    }
    return MAX_PLAIN_LENGTH;
}
