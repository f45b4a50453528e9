#include "tests/support/random_lexicon.h"

#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/support/trial.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/tokenizer.h"

static const char *const PIECES[] = {"a",  "b",  "c",    "a",      "b",         "c", " ",
                                     "é",  "€",  "😀",    "\"",     "[",         "]", "n",
                                     "\\", "\n", "\x7f", "\u2028", "\U000F0000"};

static void draw_token(uint64_t *seed, struct buffer *bytes) {
    bool is_long = trial_random(seed, 8) == 0;
    for (int n = 2 + trial_random(seed, is_long ? 60 : 5); n > 0; n--) {
        buffer_append_text(bytes, PIECES[trial_random(seed, is_long ? 9 : COUNT_OF(PIECES))]);
    }
    bytes->length -= trial_random(seed, 8) == 0;
    buffer_consume(bytes, bytes->length > 2 && trial_random(seed, 8) == 0);
}

struct lexicon *random_lexicon_new(void) {
    uint64_t seed = 0;
    struct error error;
    struct buffer json = {0};
    buffer_append_text(&json, "{\"added_tokens\":[{\"content\":\"<s>\",\"special\":true}],"
                              "\"decoder\":{\"type\":\"ByteLevel\"},"
                              "\"model\":{\"type\":\"BPE\",\"merges\":[],\"vocab\":{\"<s>\":256");
    for (int id = 0; id < N_TOKENS;) {
        struct buffer bytes = {0};
        struct buffer spelling = {0};
        struct buffer key = {0};
        if (id < SPECIAL) {
            buffer_append(&bytes, &(uint8_t){id}, 1);
        } else {
            draw_token(&seed, &bytes);
        }
        byte_level_spell(bytes.data, bytes.length, &spelling);
        buffer_append_text(&key, ",");
        json_write_string(&key, spelling.data, spelling.length);
        if (!strstr(json.data, key.data)) {
            buffer_format(&json, "%s:%d", key.data, id);
            id += id + 1 == SPECIAL ? 2 : 1;
        }
        buffer_free(&bytes);
        buffer_free(&spelling);
        buffer_free(&key);
    }
    buffer_append_text(&json, "}}}");
    struct tokenizer *tokenizer = tokenizer_from_bytes(json.data, json.length, &error);
    REQUIRE(tokenizer != NULL);
    struct lexicon *lexicon = lexicon_new(tokenizer, VOCABULARY);
    tokenizer_close(tokenizer);
    buffer_free(&json);
    return lexicon;
}
