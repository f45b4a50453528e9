/* A set of byte values: a bitset of 256 bits, passed by value. */
#ifndef GANNET_TEXT_GRAMMAR_BYTE_SET_H
#define GANNET_TEXT_GRAMMAR_BYTE_SET_H

#include <stdbool.h>
#include <stdint.h>

enum {
    N_BYTES = 256,
    BYTE_SET_WORDS = N_BYTES / 64,
};

struct byte_set {
    uint64_t words[BYTE_SET_WORDS];
};

static inline struct byte_set byte_set_all(void) {
    return (struct byte_set){{UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX}};
}

static inline bool byte_set_has(const struct byte_set *set, unsigned byte) {
    return set->words[byte / 64] >> (byte % 64) & 1;
}

static inline void byte_set_add(struct byte_set *set, unsigned byte) {
    set->words[byte / 64] |= UINT64_C(1) << (byte % 64);
}

static inline void byte_set_unite(struct byte_set *set, const struct byte_set *other) {
    for (int i = 0; i < BYTE_SET_WORDS; i++) {
        set->words[i] |= other->words[i];
    }
}

/* Keeps the bytes that are in `other`, or else those that are not. */
static inline void byte_set_keep(struct byte_set *set, const struct byte_set *other, bool inside) {
    uint64_t flip = inside ? 0 : UINT64_MAX;
    for (int i = 0; i < BYTE_SET_WORDS; i++) {
        set->words[i] &= other->words[i] ^ flip;
    }
}

static inline int byte_set_count(const struct byte_set *set) {
    int count = 0;
    for (int i = 0; i < BYTE_SET_WORDS; i++) {
        count += __builtin_popcountll(set->words[i]);
    }
    return count;
}

/* N_BYTES if it is empty. */
static inline int byte_set_lowest(const struct byte_set *set) {
    for (int i = 0; i < BYTE_SET_WORDS; i++) {
        if (set->words[i]) {
            return i * 64 + __builtin_ctzll(set->words[i]);
        }
    }
    return N_BYTES;
}

#endif
