#include "text/tokenizer/detokenizer.h"

#include "text/unicode/characters.h"

static struct text_view view(const struct buffer *buffer) {
    return (struct text_view){buffer->length > 0 ? buffer->data : "", buffer->length};
}

struct detokenized detokenizer_push(struct detokenizer *detokenizer, int32_t id, bool is_skipped,
                                    bool is_last) {
    size_t n_bytes = 0;
    const char *bytes = tokenizer_bytes(detokenizer->tokenizer, id, &n_bytes);
    struct buffer *unfinished = &detokenizer->unfinished;
    buffer_clear(&detokenizer->text);
    buffer_clear(&detokenizer->skipped);
    buffer_append(unfinished, bytes, is_skipped ? 0 : n_bytes);
    buffer_consume(unfinished, characters_mend(unfinished->data, unfinished->length, is_last,
                                               &detokenizer->text));
    if (is_skipped) {
        characters_mend(bytes, n_bytes, true, &detokenizer->skipped);
    }
    return (struct detokenized){view(&detokenizer->text), view(&detokenizer->skipped)};
}

void detokenizer_free(struct detokenizer *detokenizer) {
    buffer_free(&detokenizer->unfinished);
    buffer_free(&detokenizer->text);
    buffer_free(&detokenizer->skipped);
}
