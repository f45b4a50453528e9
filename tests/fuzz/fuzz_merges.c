/* An input's parts are merges.txt, vocab.json, tokenizer_config.json, added_tokens.json,
 * special_tokens_map.json and a text to encode. Every id must be one that the tokenizer has. */
#include "base/folder.h"
#include "tests/fuzz/harness.h"

void fuzz_input(struct text_view input) {
    fuzz_write_file(FILE_MERGES, fuzz_next_part(&input));
    fuzz_write_file(FILE_VOCABULARY, fuzz_next_part(&input));
    fuzz_write_file(FILE_TOKENIZER_CONFIG, fuzz_next_part(&input));
    fuzz_write_file(FILE_ADDED_TOKENS, fuzz_next_part(&input));
    fuzz_write_file(FILE_SPECIAL_TOKENS, fuzz_next_part(&input));
    struct error error = {0};
    struct tokenizer *tokenizer = tokenizer_open(fuzz_folder(), &error);
    if (tokenizer == NULL) {
        fuzz_check_error(&error);
        return;
    }
    REQUIRE(tokenizer_eos(tokenizer) < tokenizer_size(tokenizer));
    struct encode_options options = {.add_special_tokens = true};
    struct encoding encoding;
    if (tokenizer_encode(tokenizer, input.data, input.length, options, &encoding, &error)) {
        for (size_t i = 0; i < encoding.n_tokens; i++) {
            REQUIRE(encoding.ids[i] >= 0 && encoding.ids[i] < tokenizer_size(tokenizer));
        }
        encoding_free(&encoding);
    } else {
        fuzz_check_error(&error);
    }
    tokenizer_close(tokenizer);
}
