/* The hash-consed store of terms behind rules.h, and the algorithms on it; private to this folder.
 * Equal terms have one id, so the Brzozowski derivatives of a term (what may follow a byte) can
 * serve as DFA states. A fork adds one sequence's derivatives to a compiled store that it shares.
 * Making a term may move the nodes. One thread at a time. */
#ifndef GANNET_TEXT_GRAMMAR_TERMS_H
#define GANNET_TEXT_GRAMMAR_TERMS_H

#include <stdatomic.h>

#include "base/error.h"
#include "base/memory.h"
#include "text/grammar/byte_set.h"
#include "text/grammar/term.h"

enum {
    DERIVED_LEVELS = 4 /* how far down a derivative's stacks are merged */
};

enum term_kind {
    KIND_CONSTANT, /* TERM_NOTHING or TERM_EMPTY */
    KIND_BYTE,     /* one byte of `first` */
    KIND_TOKEN,
    KIND_JOIN,     /* concatenation */
    KIND_EITHER,   /* alternation */
    KIND_REPEAT,   /* of `left` */
    KIND_BOTH,     /* intersection */
    KIND_EXCEPT,   /* difference */
    KIND_DECLARED, /* as `left` */
    KIND_ALIAS,    /* as `left`, which is a quicker form of what stood here */
    KIND_SET,      /* see sets.c */
    KIND_CAPTURE,  /* see sets.c */
    KIND_MULTIPLE, /* see multiples.c */
};

struct term_node {
    struct byte_set first; /* its FIRST set, or a superset */
    term left;             /* TERM_NOTHING where the kind has none, as is `right` */
    term right;
    union {
        int32_t min_count;
        int32_t token;
    };
    int32_t max_count;
    uint32_t visit;    /* the last traversal that came here */
    term visited_with; /* and what was to follow the term then */
    uint16_t distance; /* a guess at the length of its shortest text */
    uint8_t kind;
    bool may_be_empty : 1; /* nullable */
    bool may_start_with_token : 1;
    bool is_dead : 1;      /* known to match no text */
    bool is_open : 1;      /* reaches a declared term or a set */
    bool may_loop : 1;     /* if not, it has finitely many texts */
    bool is_capturing : 1; /* it lies within a key that a set must remember */
};

struct term_set {
    struct set_member *members;
    size_t n_members;
    term separator;
    term sure_start; /* of every member */
    int min_count;
    int max_count;
};

/* Whether an intersection or exception matches any text. */
enum emptiness {
    EMPTINESS_UNKNOWN,
    EMPTINESS_LIVE,
    EMPTINESS_DEAD,
};

/* What one store has learnt of a term, whose node it may share with other stores. */
struct term_note {
    uint16_t state; /* in the lazy DFA, or 0 */
    uint8_t emptiness;
};

struct term_pair {
    term head;
    term tail;
};

struct pair_stack {
    struct term_pair *pairs;
    size_t count;
    size_t capacity;
};

static inline void pair_push(struct pair_stack *stack, term head, term tail) {
    if (stack->count == stack->capacity) {
        stack->pairs =
            memory_grow(stack->pairs, &stack->capacity, stack->count + 1, sizeof *stack->pairs);
    }
    stack->pairs[stack->count++] = (struct term_pair){head, tail};
}

/* Ids below `n_shared` name the nodes of `base`, of which a fork writes only the visit marks. */
struct rules {
    struct rules *base; /* NULL unless this is a fork */
    struct term_node *shared_nodes;
    size_t n_shared;
    struct term_node *nodes; /* its own, each after its parts */
    struct term_note *notes; /* by id */
    size_t n_terms;          /* the shared ones too */
    size_t node_capacity;
    size_t max_terms;
    term *slots; /* a hash table of its own nodes; TERM_NOTHING marks a free slot */
    size_t n_slots;
    int32_t *tokens; /* those that rules_token was given */
    size_t n_tokens;
    size_t token_capacity;
    struct term_set *sets; /* which a fork shares, as it does the tokens */
    size_t n_sets;
    size_t set_capacity;

    const atomic_bool *is_cancelled; /* or NULL */
    size_t n_front_end_steps;
    int64_t work_left; /* in steps of some nanoseconds */
    /* A limit was passed: terms made since then are wrong, and nothing may be learnt from them. */
    bool is_spent;
    bool intersects_declared;

    uint32_t n_visits;
    int derive_depth;
    term captured; /* the key so far, while a matcher advances; else TERM_NOTHING */
    struct pair_stack pending;
    struct pair_stack found;

    bool has_checkpoints;      /* so changes here and in the caches above are journaled */
    struct pair_stack decided; /* the journal: heads whose emptiness has become known */
};

struct terms_checkpoint {
    size_t n_terms;
    size_t n_slots;
    size_t n_decided;
    int64_t work_left;
};

static inline struct term_node *terms_node(const struct rules *rules, term id) {
    size_t n_shared = rules->n_shared;
    return (size_t)id < n_shared ? &rules->shared_nodes[id] : &rules->nodes[id - n_shared];
}

/* A mark that no node has. Forks count together, since they mark the same nodes. */
static inline uint32_t terms_new_visit(struct rules *rules) {
    uint32_t *n_visits = rules->base ? &rules->base->n_visits : &rules->n_visits;
    *n_visits += 1 + (*n_visits == UINT32_MAX);
    return *n_visits;
}

static inline bool terms_are_cancelled(const struct rules *rules) {
    return rules->is_cancelled && atomic_load_explicit(rules->is_cancelled, memory_order_relaxed);
}

/* False once a limit has been passed. */
static inline bool terms_charge(struct rules *rules, int64_t work) {
    rules->work_left -= work;
    rules->is_spent |= rules->work_left < 0;
    return !rules->is_spent;
}

/* The term of this kind, with these parts and counts. */
term terms_intern(struct rules *rules, struct term_node shape);
term terms_byte(struct rules *rules, struct byte_set bytes);
/* Works out what a node knows of its texts from what its parts know. */
void terms_summarize(struct rules *rules, term id);

struct rules *terms_new(void);
void terms_free(struct rules *rules);
/* A store that starts with all of `base`, which must outlive it and get no more terms. */
struct rules *terms_fork(struct rules *base, size_t max_own_terms);
/* Frees a fork's own terms that no root reaches, and renumbers the rest and the roots. No term may
 * have a DFA state. */
void terms_compact(struct rules *rules, term *roots, size_t n_roots);
struct terms_checkpoint terms_checkpoint(const struct rules *rules);
/* Leaves even the hash table's layout as it was, because probes count as work. */
void terms_roll_back(struct rules *rules, const struct terms_checkpoint *checkpoint);
size_t terms_count_bytes(const struct rules *rules);

/* Completes what open terms know, once all are defined. */
bool terms_settle(struct rules *rules, struct error *error);

/* Pops the found pairs from `first` on, and gives the alternation of their tails. Alternatives with
 * the same head are merged, to a depth of `n_levels`. */
term terms_choose(struct rules *rules, size_t first, int n_levels);
/* Turns wide alternations, such as a long enum, into tries, so that a byte meets only the
 * alternatives that start with it. If this spends the rules it has only stopped early. */
void terms_factor(struct rules *rules, term start);

/* A symbol is a byte, or N_BYTES plus a special token's id. Gives what may follow the symbol in
 * the texts of `from`, which is TERM_NOTHING if there are none. For a byte, narrows `alike` to
 * bytes that give the same. */
term terms_derive(struct rules *rules, term from, int symbol, struct byte_set *alike);
/* The same for an intersection or exception, but the result is yet to pass terms_prune. */
term terms_derive_sides(struct rules *rules, term from, int symbol, struct byte_set *alike);

/* What a set or a capture stands for, one member deep. Only to be derived at once: an exception at
 * its start is yet to pass terms_prune. */
term terms_expand_set(struct rules *rules, term state);
term terms_expand_capture(struct rules *rules, term capture);
void terms_summarize_multiple(struct term_node *node);
/* By one of its FIRST bytes. */
term terms_derive_multiple(struct rules *rules, term from, int byte, struct byte_set *alike);

struct symbols {
    struct byte_set bytes;
    size_t n_tokens; /* the first so many of the rules' */
};

typedef term derive_function(struct rules *rules, term from, int symbol, struct byte_set *alike);

/* Those that the term's texts start with, and maybe more. */
struct symbols terms_first_symbols(const struct rules *rules, term id);
/* Derives by one untried symbol, and strikes it and those like it. False if there is none. */
bool terms_try_symbol(struct rules *rules, term from, derive_function *derive,
                      struct symbols *untried, term *next);

/* An intersection or exception that is yet to pass terms_prune. */
term terms_combine(struct rules *rules, enum term_kind kind, term left, term right);
/* The term itself, or TERM_NOTHING if it matches no text. */
term terms_prune(struct rules *rules, term combined);

#endif
