#include "text/grammar/lexicon.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/grammar/plain.h"
#include "text/grammar/token_trie.h"
#include "text/tokenizer/tokenizer.h"

enum {
    FEW_WORDS = 24
};

struct word {
    const uint8_t *bytes;
    uint32_t n_bytes;
    int32_t token;
};

static void copy_tokens(struct lexicon *lexicon, const struct tokenizer *tokenizer) {
    struct buffer bytes = {0};
    buffer_append_text(&bytes, "");
    for (int32_t id = 0; id < lexicon->vocabulary; id++) {
        size_t n_bytes = 0;
        const char *text = tokenizer_bytes(tokenizer, id, &n_bytes);
        lexicon->is_special[id] = n_bytes > 0 && tokenizer_is_special(tokenizer, id);
        if (n_bytes > 0 && n_bytes <= MAX_TOKEN_BYTES && !lexicon->is_special[id]) {
            buffer_append(&bytes, text, n_bytes);
            if ((int)n_bytes > lexicon->longest_bytes) {
                lexicon->longest_bytes = n_bytes;
            }
        }
        lexicon->starts[id + 1] = bytes.length;
    }
    lexicon->bytes = (uint8_t *)bytes.data;
}

static uint32_t shared_bytes(const struct word *a, const struct word *b, uint32_t known) {
    while (known < a->n_bytes && known < b->n_bytes && a->bytes[known] == b->bytes[known]) {
        known++;
    }
    return known;
}

/* 0 past the end, so that a word sorts before those that it starts. */
static int sort_key(const struct word *word, uint32_t depth) {
    return depth < word->n_bytes ? word->bytes[depth] + 1 : 0;
}

static void sort_few(struct word *words, size_t n_words, uint32_t depth) {
    for (size_t i = 1; i < n_words; i++) {
        struct word word = words[i];
        size_t at = i;
        for (; at > 0; at--) {
            uint32_t n_shared = shared_bytes(&words[at - 1], &word, depth);
            if (sort_key(&words[at - 1], n_shared) <= sort_key(&word, n_shared)) {
                break;
            }
            words[at] = words[at - 1];
        }
        words[at] = word;
    }
}

/* A radix sort of words that share `depth` bytes. */
static void sort_words(struct word *words, struct word *spare, size_t n_words, uint32_t depth) {
    if (n_words <= FEW_WORDS) {
        sort_few(words, n_words, depth);
        return;
    }
    uint32_t places[N_BYTES + 2] = {0};
    for (size_t i = 0; i < n_words; i++) {
        places[sort_key(&words[i], depth) + 1]++;
    }
    for (int key = 0; key <= N_BYTES; key++) {
        places[key + 1] += places[key];
    }
    for (size_t i = 0; i < n_words; i++) {
        spare[places[sort_key(&words[i], depth)]++] = words[i];
    }
    memcpy(words, spare, n_words * sizeof *words);
    for (int key = 0; key < N_BYTES; key++) {
        sort_words(words + places[key], spare, places[key + 1] - places[key], depth + 1);
    }
}

/* The words are in order. */
static struct trie build_trie(const struct word *words, size_t n_words) {
    struct trie trie = {0};
    size_t capacity = 0;
    uint32_t path[MAX_TOKEN_BYTES] = {0};
    uint32_t depth = 0;
    for (size_t i = 0; i < n_words; i++) {
        uint32_t n_shared = i > 0 ? shared_bytes(&words[i - 1], &words[i], 0) : 0;
        uint32_t n_bytes = words[i].n_bytes;
        while (depth > 0 && (depth > n_shared || depth == n_bytes)) {
            trie.nodes[path[--depth]].after = trie.n_nodes;
        }
        trie.nodes =
            memory_grow(trie.nodes, &capacity, trie.n_nodes + n_bytes + 1, sizeof *trie.nodes);
        for (; depth < n_bytes; depth++) {
            path[depth] = trie.n_nodes;
            trie.nodes[trie.n_nodes++] = (struct trie_node){
                .token = words[i].token,
                .depth = depth,
                .byte = words[i].bytes[depth],
                .is_token = depth + 1 == n_bytes,
            };
        }
        uint8_t longest = n_bytes < UINT8_MAX ? n_bytes : UINT8_MAX;
        for (uint32_t at = depth; at > 0 && trie.nodes[path[at - 1]].longest_bytes < longest;
             at--) {
            trie.nodes[path[at - 1]].longest_bytes = longest;
        }
    }
    while (depth > 0) {
        trie.nodes[path[--depth]].after = trie.n_nodes;
    }
    trie.nodes = memory_resize(trie.nodes, trie.n_nodes + 1, sizeof *trie.nodes);
    return trie;
}

static void include_shorter(uint32_t *masks, size_t max_length, size_t mask_words) {
    for (size_t i = 0; i < max_length * mask_words; i++) {
        masks[i + mask_words] |= masks[i];
    }
}

static void fill_short_masks(struct lexicon *lexicon, const struct word *words, size_t n_words) {
    size_t mask_words = lexicon->mask_words;
    lexicon->short_masks = memory_new((MAX_SHORT_BYTES + 1) * mask_words, sizeof(uint32_t));
    for (size_t i = 0; i < n_words; i++) {
        if (words[i].n_bytes <= MAX_SHORT_BYTES) {
            mask_allow(lexicon->short_masks + words[i].n_bytes * mask_words, words[i].token);
        }
    }
    include_shorter(lexicon->short_masks, MAX_SHORT_BYTES, mask_words);
}

/* Fills the plain masks, and returns how many words are left, still in order. */
static size_t take_plain_words(struct lexicon *lexicon, struct word *words, size_t n_words) {
    size_t n_left = 0;
    for (size_t i = 0; i < n_words; i++) {
        int length = plain_length(words[i].bytes, words[i].n_bytes);
        if (length == NOT_PLAIN) {
            words[n_left++] = words[i];
        } else {
            mask_allow(lexicon->plain_masks + length * lexicon->mask_words, words[i].token);
        }
    }
    include_shorter(lexicon->plain_masks, MAX_PLAIN_LENGTH, lexicon->mask_words);
    return n_left;
}

struct lexicon *lexicon_new(const struct tokenizer *tokenizer, int vocabulary) {
    struct lexicon *lexicon = memory_new(1, sizeof *lexicon);
    lexicon->vocabulary = vocabulary;
    lexicon->mask_words = (vocabulary + 31) / 32;
    lexicon->starts = memory_new(vocabulary + 1, sizeof *lexicon->starts);
    lexicon->is_special = memory_new(vocabulary, sizeof *lexicon->is_special);
    lexicon->plain_masks =
        memory_new((MAX_PLAIN_LENGTH + 1) * lexicon->mask_words, sizeof *lexicon->plain_masks);
    copy_tokens(lexicon, tokenizer);

    struct word *words = memory_resize(NULL, 2 * (size_t)vocabulary, sizeof *words);
    size_t n_words = 0;
    for (int32_t id = 0; id < vocabulary; id++) {
        uint32_t n_bytes = lexicon->starts[id + 1] - lexicon->starts[id];
        if (n_bytes > 0) {
            words[n_words++] = (struct word){lexicon->bytes + lexicon->starts[id], n_bytes, id};
        }
    }
    fill_short_masks(lexicon, words, n_words);
    sort_words(words, words + vocabulary, n_words, 0);
    lexicon->all = build_trie(words, n_words);
    lexicon->not_plain = build_trie(words, take_plain_words(lexicon, words, n_words));
    free(words);
    return lexicon;
}

void lexicon_free(struct lexicon *lexicon) {
    if (!lexicon) {
        return;
    }
    free(lexicon->bytes);
    free(lexicon->starts);
    free(lexicon->is_special);
    free(lexicon->all.nodes);
    free(lexicon->not_plain.nodes);
    free(lexicon->plain_masks);
    free(lexicon->short_masks);
    free(lexicon);
}
