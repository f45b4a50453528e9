#include "text/tokenizer/draft_tokenizer.h"

#include <string.h>
#include <sys/param.h>

#include "base/json.h"

enum {
    MAX_SHOWN_BYTES = 48
};

static bool agree(const struct tokenizer *own, const struct tokenizer *draft, int32_t id) {
    size_t n_own = 0;
    size_t n_draft = 0;
    const char *own_bytes = tokenizer_bytes(own, id, &n_own);
    const char *draft_bytes = tokenizer_bytes(draft, id, &n_draft);
    if (n_own == 0 || n_draft == 0) {
        return n_own == n_draft || tokenizer_is_special(n_own > 0 ? own : draft, id);
    }
    return n_own == n_draft && memcmp(own_bytes, draft_bytes, n_own) == 0;
}

static void show_token(const struct tokenizer *tokenizer, int32_t id, struct buffer *out) {
    size_t n_bytes = 0;
    const char *bytes = tokenizer_bytes(tokenizer, id, &n_bytes);
    if (n_bytes == 0) {
        buffer_append_text(out, "missing");
    } else {
        json_write_string(out, bytes, MIN(n_bytes, MAX_SHOWN_BYTES));
    }
}

bool draft_tokenizer_check(const struct tokenizer *own, const char *draft_folder,
                           struct error *error) {
    struct tokenizer *draft = tokenizer_open(draft_folder, error);
    if (draft == NULL) {
        return false;
    }
    int32_t size = MAX(tokenizer_size(own), tokenizer_size(draft));
    int32_t id = 0;
    while (id < size && agree(own, draft, id)) {
        id++;
    }
    if (id < size) {
        struct buffer difference = {0};
        show_token(own, id, &difference);
        buffer_append_text(&difference, " in the model's and ");
        show_token(draft, id, &difference);
        error_set(error, "the tokenizers differ: token %d is %s in the draft's", id,
                  difference.data);
        buffer_free(&difference);
    }
    tokenizer_close(draft);
    return id == size;
}
