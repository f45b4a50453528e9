/* The "decoder" section of tokenizer.json: detokenization. Its steps run once for each id at load,
 * so decoding is a table lookup. Read-only once read. */
#ifndef GANNET_TEXT_TOKENIZER_DECODER_H
#define GANNET_TEXT_TOKENIZER_DECODER_H

#include "text/tokenizer/added_tokens.h"

struct decoded_bytes {
    uint32_t offset; /* in the decoder's `bytes` */
    uint32_t length;
};

struct decoded_token {
    struct decoded_bytes inside; /* in mid-text */
    struct decoded_bytes first;  /* as a text's first token */
    bool is_known;
    bool is_special;
    bool is_fallback_byte;
};

/* Steps are supported in this order alone, each at most once. */
enum decoder_stage {
    STAGE_NONE,
    STAGE_REPLACE, /* or Metaspace */
    STAGE_BYTES,   /* ByteFallback or ByteLevel */
    STAGE_FUSE,
    STAGE_STRIP,
};

struct decoder {
    struct buffer bytes;
    struct decoded_token *tokens; /* by id */
    int n_ids;

    enum decoder_stage stage; /* of the last step */
    struct replacement replacement;
    bool first_drops_pattern; /* the first token has nothing in the pattern's place */
    bool is_byte_level;
    bool byte_fallback;
    struct short_string stripped; /* from the start of a text, up to `n_stripped` times */
    int n_stripped;
};

/* Takes a zeroed struct, which must be freed even after a failure. */
bool decoder_read(struct decoder *decoder, const cJSON *root, const struct vocabulary *vocabulary,
                  const struct added_tokens *added, struct error *error);
void decoder_free(struct decoder *decoder);

/* NULL for an unknown id. */
const struct decoded_token *decoder_find(const struct decoder *decoder, int32_t id);
/* As tokenizer_decode. */
void decoder_run(const struct decoder *decoder, const int32_t *ids, size_t n_ids, bool skip_special,
                 struct buffer *out);

#endif
