/* A seeded run of a core on the fake device, for tests/sim. sim.c opens and closes it,
 * sim_arrivals.c makes its requests, and sim_checks.c checks its books and its answers. */
#ifndef GANNET_TESTS_SUPPORT_SIM_H
#define GANNET_TESTS_SUPPORT_SIM_H

#include "tests/support/trial.h"

enum {
    N_TRIALS = 32,
    MAX_FULL_PAGES = 24,
    N_ADAPTERS = 4,
};

enum feature {
    CACHE = 1 << 0,
    LOOKUP = 1 << 1,
    DRAFT = 1 << 2, /* in place of lookup */
    BEAMS = 1 << 3,
    GRAMMARS = 1 << 4,
    PENALTIES = 1 << 5,
    SCORES = 1 << 6,
    WINDOWS = 1 << 7,
    STATES = 1 << 8,
    ADAPTERS = 1 << 9,
    ALL_FEATURES = (1 << 10) - 1,
};

/* What a run may come across. */
enum sight {
    PREEMPTION,
    DISPLACEMENT,
    TRIMMED_PAGE,
    FORK,
    ACCEPTED_DRAFT,
    REJECTED_DRAFT,
    HIT,
    HIT_ON_ANSWER,
    EVICTION,
    LATE_MASK,
    WHOLE_SEARCH,
    LENGTH_END,
    STOP_END,
    GRAMMAR_END,
    CANCEL,
    BAD_LOGITS,
    HELD_STATE,
    JOURNAL,
    DEFERRED_WRITE,
    ADAPTER_WAIT,
    N_SIGHTS,
};

struct lexicon;

struct sim {
    int features;
    uint64_t state;
    const struct lexicon *lexicon;
    uint64_t *sights; /* [N_SIGHTS] */
    struct model *model;
    struct model *draft_model;
    struct core *core;
    struct core *draft_core;
    struct adapter *adapters[N_ADAPTERS];
    int windows[FAKE_LAYERS];
    struct trial trials[N_TRIALS];
    int n_added;
    bool has_had_turn[N_TRIALS]; /* it has ended, and had its chance of a next turn */
    /* For a next turn: what it finds cached if nothing is evicted, and where the answer began. */
    int n_findable[N_TRIALS];
    int first_generated[N_TRIALS];
};

extern struct sim sim;

/* The run's next number in [0, bound). */
int sim_pick(int bound);
/* Makes the models, which may be changed until the cores are opened. */
void sim_begin(int features, uint64_t seed, const struct lexicon *lexicon, uint64_t *sights);
void sim_open_cores(enum fake_timing timing, const struct engine_options *options);
void sim_end(void);

/* Adds next turns and, while at most `most_waiting` wait, perhaps new requests. */
void sim_add_arrivals(int most_waiting);
/* After any step. */
void sim_check_accounts(const struct core *core, bool may_cache);
/* Once every request has ended. */
void sim_check_answers(void);

#endif
