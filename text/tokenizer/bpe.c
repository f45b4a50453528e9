/* A word is a linked list of symbols, and a heap holds its possible merges. A merge leaves stale
 * entries in the heap; they are known by a rank that their symbol no longer has. */
#include "text/tokenizer/bpe.h"

#include <stdlib.h>

#include "base/memory.h"
#include "text/tokenizer/byte_level.h"
#include "text/unicode/characters.h"

enum {
    NO_SYMBOL = -1
};

static void heap_push(struct bpe_word *word, uint64_t entry) {
    if (word->n_heap == word->heap_capacity) {
        word->heap =
            memory_grow(word->heap, &word->heap_capacity, word->n_heap + 1, sizeof *word->heap);
    }
    size_t at = word->n_heap++;
    while (at > 0 && word->heap[(at - 1) / 2] > entry) {
        word->heap[at] = word->heap[(at - 1) / 2];
        at = (at - 1) / 2;
    }
    word->heap[at] = entry;
}

static uint64_t heap_pop(struct bpe_word *word) {
    uint64_t *heap = word->heap;
    uint64_t least = heap[0];
    size_t count = --word->n_heap;
    uint64_t moved = heap[count];
    size_t at = 0;
    for (size_t child = 1; child < count; child = 2 * at + 1) {
        child += heap[child + 1] < heap[child]; /* at worst it is `moved`, just past the end */
        if (moved <= heap[child]) {
            break;
        }
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = moved;
    return least;
}

static void add_symbol(struct bpe_word *word, int32_t id, size_t start) {
    if (word->n_symbols == word->symbol_capacity) {
        word->symbols = memory_grow(word->symbols, &word->symbol_capacity, word->n_symbols + 1,
                                    sizeof *word->symbols);
    }
    int32_t index = (int32_t)word->n_symbols++;
    word->symbols[index] =
        (struct bpe_symbol){id, (uint32_t)start, index - 1, index + 1, PAIR_ABSENT};
}

/* Spells text[start, stop) with a token a byte, if there is one for each. */
static bool add_bytes(const struct bpe *bpe, const char *text, size_t start, size_t stop,
                      struct bpe_word *word) {
    for (size_t at = start; at < stop; at++) {
        if (bpe->byte_ids[(uint8_t)text[at]] == NO_TOKEN) {
            return false;
        }
    }
    for (size_t at = start; at < stop; at++) {
        add_symbol(word, bpe->byte_ids[(uint8_t)text[at]], at);
    }
    return true;
}

static void add_alphabet(const struct bpe *bpe, const char *text, size_t n_bytes,
                         struct bpe_word *word) {
    bool after_unknown = false;
    for (size_t at = 0; at < n_bytes;) {
        size_t stop = bpe->is_byte_level ? at + 1 : character_stop(text, at);
        int32_t id = bpe->is_byte_level ? bpe->byte_ids[(uint8_t)text[at]]
                                        : vocabulary_find(&bpe->vocabulary, text + at, stop - at);
        bool is_unknown = false;
        if (id != NO_TOKEN) {
            add_symbol(word, id, at);
        } else {
            is_unknown = !add_bytes(bpe, text, at, stop, word);
        }
        if (is_unknown && bpe->unknown_id != NO_TOKEN && !(after_unknown && bpe->fuse_unknown)) {
            add_symbol(word, bpe->unknown_id, at);
        }
        after_unknown = is_unknown;
        at = stop;
    }
}

static void offer_merge(const struct bpe *bpe, struct bpe_word *word, int32_t index) {
    struct bpe_symbol *symbol = &word->symbols[index];
    symbol->rank = symbol->next == NO_SYMBOL
                       ? PAIR_ABSENT
                       : pair_map_get(&bpe->ranks, symbol->id, word->symbols[symbol->next].id);
    if (symbol->rank != PAIR_ABSENT) {
        heap_push(word, (uint64_t)symbol->rank << 32 | (uint32_t)index);
    }
}

static void merge_all(const struct bpe *bpe, struct bpe_word *word) {
    struct bpe_symbol *symbols = word->symbols;
    symbols[word->n_symbols - 1].next = NO_SYMBOL;
    for (size_t i = 0; i < word->n_symbols; i++) {
        offer_merge(bpe, word, (int32_t)i);
    }
    while (word->n_heap > 0) {
        uint64_t entry = heap_pop(word);
        int32_t index = (int32_t)(entry & UINT32_MAX);
        struct bpe_symbol *left = &symbols[index];
        if (left->rank != (int32_t)(entry >> 32)) {
            continue;
        }
        struct bpe_symbol *right = &symbols[left->next];
        right->rank = PAIR_ABSENT;
        left->id = bpe->merged_ids[left->rank];
        left->next = right->next;
        if (left->next != NO_SYMBOL) {
            symbols[left->next].previous = index;
        }
        if (left->previous != NO_SYMBOL) {
            offer_merge(bpe, word, left->previous);
        }
        offer_merge(bpe, word, index);
    }
    word->n_symbols = 0;
    for (int32_t index = 0; index != NO_SYMBOL; index = symbols[index].next) {
        symbols[word->n_symbols++] = symbols[index];
    }
}

static int32_t find_whole(const struct bpe *bpe, const char *text, size_t n_bytes,
                          struct buffer *spelling) {
    if (!bpe->is_byte_level) {
        return vocabulary_find(&bpe->vocabulary, text, n_bytes);
    }
    buffer_clear(spelling);
    byte_level_spell(text, n_bytes, spelling);
    return vocabulary_find(&bpe->vocabulary, spelling->data, spelling->length);
}

void bpe_encode(const struct bpe *bpe, const char *text, size_t n_bytes, struct bpe_word *word) {
    word->n_symbols = 0;
    int32_t whole = bpe->ignore_merges ? find_whole(bpe, text, n_bytes, &word->spelling) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        add_symbol(word, whole, 0);
        return;
    }
    add_alphabet(bpe, text, n_bytes, word);
    if (word->n_symbols > 1) {
        merge_all(bpe, word);
    }
}

void bpe_word_free(struct bpe_word *word) {
    free(word->symbols);
    free(word->heap);
    buffer_free(&word->spelling);
}
