#include "text/grammar/plain.h"

#include "base/memory.h"

enum {
    MAX_PROOF_STATES = 384,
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

static void add_successor(struct dfa *dfa, size_t first, dfa_state state) {
    for (size_t i = first; i < dfa->n_successors; i++) {
        if (dfa->successors[i] == state) {
            return;
        }
    }
    dfa->successors =
        memory_grow(dfa->successors, &dfa->successor_capacity, dfa->n_successors + 1, sizeof state);
    dfa->successors[dfa->n_successors++] = state;
}

/* Whether the state takes every way to finish a character. Lists, from successor `first` on, where
 * they lead. `finished` has, for each phase, the last state that was seen to. */
static bool finishes_all(struct dfa *dfa, dfa_state from, enum phase phase, size_t first,
                         dfa_state finished[N_PHASES]) {
    for (const struct move *move = MOVES[phase]; move->last; move++) {
        for (int byte = move->first; byte <= move->last; byte++) {
            dfa_state to = dfa_step(dfa, from, byte);
            if (to == finished[move->to]) {
                continue;
            }
            if (to == STATE_DEAD || !terms_charge(dfa->rules, MOVE_WORK)) {
                return false;
            }
            if (move->to == AT_START) {
                add_successor(dfa, first, to);
            } else if (!finishes_all(dfa, to, move->to, first, finished)) {
                return false;
            }
            finished[move->to] = to;
        }
    }
    return true;
}

static bool starts_none(struct dfa *dfa, dfa_state from) {
    for (const struct move *move = MOVES[AT_START]; move->last; move++) {
        for (int byte = move->first; byte <= move->last; byte++) {
            if (dfa_step(dfa, from, byte) != STATE_DEAD) {
                return false;
            }
        }
    }
    return true;
}

static enum plain_fate find_fate(struct dfa *dfa, dfa_state from) {
    if (dfa->states[from].plain_fate != PLAIN_UNKNOWN) {
        return dfa->states[from].plain_fate;
    }
    size_t first = dfa->n_successors;
    dfa_state finished[N_PHASES] = {STATE_UNKNOWN};
    enum plain_fate fate = PLAIN_TAKES_ALL;
    if (!finishes_all(dfa, from, AT_START, first, finished)) {
        dfa->n_successors = first;
        fate = starts_none(dfa, from) ? PLAIN_TAKES_NONE : PLAIN_TAKES_SOME;
    }
    if (dfa->rules->is_spent) {
        return PLAIN_TAKES_SOME;
    }
    dfa_journal_state(dfa, from);
    struct state_info *state = &dfa->states[from];
    state->plain_fate = fate;
    state->first_successor = first;
    state->n_successors = dfa->n_successors - first;
    return fate;
}

/* The states that plain texts lead to, by the length of the shortest that does. */
struct proof {
    dfa_state states[MAX_PROOF_STATES];
    size_t n_states;
    uint32_t first_visit; /* a state's visit is this plus that length */
    bool has_shortcut;    /* some state is also reached by a longer text */
};

/* False if there is no room. */
static bool add_successors(struct proof *proof, struct dfa *dfa, dfa_state from) {
    const struct state_info *state = &dfa->states[from];
    for (size_t i = 0; i < state->n_successors; i++) {
        dfa_state to = dfa->successors[state->first_successor + i];
        if (dfa->states[to].visit >= proof->first_visit) {
            proof->has_shortcut |= dfa->states[to].visit <= state->visit;
        } else if (proof->n_states == MAX_PROOF_STATES) {
            return false;
        } else {
            dfa->states[to].visit = state->visit + 1;
            proof->states[proof->n_states++] = to;
        }
    }
    return true;
}

int plain_reach(struct dfa *dfa, dfa_state from) {
    struct proof proof = {.states = {from}, .n_states = 1, .first_visit = dfa->n_visits + 1};
    dfa->n_visits += MAX_PLAIN_LENGTH + 1;
    dfa->states[from].visit = proof.first_visit;
    int64_t least_work = dfa_shortcut_floor(dfa, MAX_PROOF_WORK);
    if (dfa->rules->work_left < least_work) {
        return NOT_PLAIN;
    }
    size_t first = 0;
    for (int length = 0; length < MAX_PLAIN_LENGTH && first < proof.n_states; length++) {
        size_t stop = proof.n_states;
        enum plain_fate fate = find_fate(dfa, proof.states[first]);
        for (; first < stop; first++) {
            if (fate == PLAIN_TAKES_SOME || dfa->rules->work_left < least_work ||
                find_fate(dfa, proof.states[first]) != fate ||
                !add_successors(&proof, dfa, proof.states[first])) {
                return NOT_PLAIN;
            }
        }
        if (fate == PLAIN_TAKES_NONE) {
            return proof.has_shortcut ? NOT_PLAIN : length;
        }
    }
    return MAX_PLAIN_LENGTH;
}
