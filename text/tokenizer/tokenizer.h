/* A BPE tokenizer: text to the ids that Hugging Face `tokenizers` gives, and ids back to bytes.
 * Read-only once open, so any number of threads may use one tokenizer at a time. */
#ifndef GANNET_TEXT_TOKENIZER_TOKENIZER_H
#define GANNET_TEXT_TOKENIZER_TOKENIZER_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"
#include "text/tokenizer/token_range.h"

enum {
    TOKENIZER_MAX_TEXT_BYTES = 64 << 20
};

struct tokenizer;

struct encoding {
    int32_t *ids;
    struct token_range *ranges; /* NULL unless asked for */
    size_t n_tokens;
};

/* Protects ranges of a text: asked whether the bytes in `range` may become the added token `id`.
 * Where it says no, they are encoded as ordinary text. */
struct added_filter {
    bool (*allows)(void *context, int32_t id, struct token_range range); /* NULL allows all */
    void *context;
};

struct encode_options {
    bool add_special_tokens; /* what the post-processor adds, BOS for one */
    bool with_ranges;
    struct added_filter filter;
    const atomic_bool *cancel; /* optional; once it is set, the call fails at the next word */
};

/* Reads the folder's tokenizer.json, or else its vocab.json and merges.txt, and the added tokens of
 * the files beside them. A part that is not supported is refused by name. */
struct tokenizer *tokenizer_open(const char *folder, struct error *error);
void tokenizer_close(struct tokenizer *tokenizer);

/* One more than the largest id. A model's vocabulary may be larger. */
int tokenizer_size(const struct tokenizer *tokenizer);
/* The id of the "eos_token" of tokenizer_config.json, or -1. */
int32_t tokenizer_eos(const struct tokenizer *tokenizer);
bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t id);
/* The bytes that a token stands for in mid-text, maybe not UTF-8; none for an unknown id. */
const char *tokenizer_bytes(const struct tokenizer *tokenizer, int32_t id, size_t *n_bytes);

/* `text` is UTF-8 and may hold NULs. On success the caller frees the encoding. */
bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t n_bytes,
                      struct encode_options options, struct encoding *encoding,
                      struct error *error);
void encoding_free(struct encoding *encoding);

/* Appends, as valid UTF-8, the text of ids that begin a text, such as a prompt: the space that a
 * SentencePiece tokenizer puts before the first word is dropped. Unknown ids are skipped. */
void tokenizer_decode(const struct tokenizer *tokenizer, const int32_t *ids, size_t n_ids,
                      bool skip_special, struct buffer *out);

#endif
