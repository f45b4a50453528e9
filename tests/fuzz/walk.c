#include "tests/fuzz/walk.h"

#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/harness.h"

enum {
    WORD_BITS = 32,
    N_WALKS = 2,
    MAX_STEPS = 32,
    N_PROBES = 4,
};

/* Without a leaning to these, a walk would seldom leave its first string. */
static const char CLOSERS[] = "\"]},";

const struct tokenizer *walk_tokenizer(void) {
    static struct tokenizer *tokenizer;
    if (tokenizer == NULL) {
        tokenizer = tiny_tokenizer_open();
    }
    return tokenizer;
}

const struct lexicon *walk_lexicon(void) {
    static struct lexicon *lexicon;
    if (lexicon == NULL) {
        lexicon = lexicon_new(walk_tokenizer(), TINY_SIZE);
    }
    return lexicon;
}

static bool allows(const uint32_t *mask, int32_t token) {
    return mask[token / WORD_BITS] >> token % WORD_BITS & 1;
}

static int32_t pick(const uint32_t *mask, unsigned *seed) {
    int32_t closer = (unsigned char)CLOSERS[rand_r(seed) % strlen(CLOSERS)];
    if (allows(mask, closer)) {
        return closer;
    }
    int32_t allowed[TINY_SIZE];
    int n_allowed = 0;
    for (int32_t word = 0; word * WORD_BITS < TINY_SIZE; word++) {
        for (uint32_t bits = mask[word]; bits != 0; bits &= bits - 1) {
            int32_t token = word * WORD_BITS + __builtin_ctz(bits);
            REQUIRE(token < TINY_SIZE);
            allowed[n_allowed++] = token;
        }
    }
    return n_allowed > 0 ? allowed[rand_r(seed) % n_allowed] : -1;
}

int32_t walk_step(struct matcher *matcher, unsigned *seed) {
    uint32_t mask[(TINY_SIZE + WORD_BITS - 1) / WORD_BITS];
    if (matcher_is_complete(*matcher)) {
        REQUIRE(matcher_may_end(*matcher));
        return -1;
    }
    if (!matcher_fill_mask(*matcher, mask)) {
        return -1;
    }
    matcher_compact(matcher);
    int32_t token = pick(mask, seed);
    REQUIRE(token >= 0 || matcher_may_end(*matcher));
    struct matcher before = *matcher;
    REQUIRE(token < 0 || matcher_advance(matcher, token));
    for (int i = 0; i < N_PROBES; i++) {
        struct matcher probe = before;
        int32_t other = rand_r(seed) % TINY_SIZE;
        REQUIRE(allows(mask, other) || !matcher_advance(&probe, other));
    }
    return token;
}

static void walk(struct grammar *grammar, unsigned *seed,
                 void (*check)(const char *text, size_t n_bytes)) {
    struct matcher matcher = matcher_start(grammar);
    struct buffer text = {0};
    int32_t token;
    for (int step = 0; step < MAX_STEPS && (token = walk_step(&matcher, seed)) >= 0; step++) {
        size_t n_bytes;
        const char *bytes = tokenizer_bytes(walk_tokenizer(), token, &n_bytes);
        buffer_append(&text, bytes, n_bytes);
        if (matcher_may_end(matcher)) {
            check(text.data, text.length);
        }
    }
    buffer_free(&text);
}

void walk_rules(struct rules *rules, term start, unsigned seed,
                void (*check)(const char *text, size_t n_bytes)) {
    struct error error = {0};
    struct grammar *grammar = grammar_new(rules, start, walk_lexicon(), &error);
    if (grammar == NULL) {
        fuzz_check_error(&error);
        return;
    }
    for (int i = 0; i < N_WALKS; i++) {
        walk(grammar, &seed, check);
    }
    grammar_release(grammar);
}
