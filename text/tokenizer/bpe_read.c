/* Builds the tables that bpe.c encodes with. */
#include "text/tokenizer/bpe.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/split/section.h"

static bool refuse_unsupported(const cJSON *model, struct error *error) {
    const char *type = "BPE"; /* the oldest files name no type */
    double dropout = 0;
    if (!cJSON_IsObject(model)) {
        return error_set(error, "it must be an object");
    }
    if (!json_string(json_get(model, "type"), &type, error) ||
        !json_double(json_get(model, "dropout"), 0, 1, &dropout, error)) {
        return false;
    }
    if (strcmp(type, "BPE") != 0) {
        return error_set(error, "the type \"%s\" is not supported, only BPE", type);
    }
    if (dropout > 0) {
        return error_set(error, "\"dropout\" is not supported");
    }
    static const char *const affix_keys[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(affix_keys); i++) {
        const char *affix = "";
        if (!json_string(json_get(model, affix_keys[i]), &affix, error)) {
            return false;
        }
        if (affix[0] != '\0') {
            return error_set(error, "\"%s\" is not supported", affix_keys[i]);
        }
    }
    return true;
}

/* Puts the halves of "a b" or ["a", "b"] in `joined`, with nothing between them. */
static bool read_halves(const cJSON *merge, struct buffer *joined, size_t *n_left,
                        struct error *error) {
    buffer_clear(joined);
    if (cJSON_IsArray(merge) && cJSON_GetArraySize(merge) == 2) {
        if (!json_text(merge->child, joined, error)) {
            return false;
        }
        *n_left = joined->length;
        return json_text(merge->child->next, joined, error);
    }
    char *space = NULL;
    if (cJSON_IsString(merge) && json_text(merge, joined, error)) {
        space = memchr(joined->data, ' ', joined->length);
    }
    if (!space) {
        return error_set(error, "it must be a pair of tokens");
    }
    *n_left = (size_t)(space - joined->data);
    memmove(space, space + 1, joined->length - *n_left);
    joined->length--;
    return true;
}

static bool find_token(const struct bpe *bpe, const char *spelling, size_t length, int32_t *id,
                       struct error *error) {
    *id = vocabulary_find(&bpe->vocabulary, spelling, length);
    return *id != NO_TOKEN ||
           error_set(error, "\"%.*s\" is not in the vocabulary", (int)length, spelling);
}

static bool add_merge(struct bpe *bpe, const cJSON *merge, int32_t rank, struct buffer *joined,
                      struct error *error) {
    size_t n_left = 0;
    int32_t left = NO_TOKEN;
    int32_t right = NO_TOKEN;
    if (!read_halves(merge, joined, &n_left, error) ||
        !find_token(bpe, joined->data, n_left, &left, error) ||
        !find_token(bpe, joined->data + n_left, joined->length - n_left, &right, error) ||
        !find_token(bpe, joined->data, joined->length, &bpe->merged_ids[rank], error)) {
        return error_prefix(error, "merges[%d]", rank);
    }
    pair_map_set(&bpe->ranks, left, right, rank);
    return true;
}

static bool read_merges(struct bpe *bpe, const cJSON *model, struct error *error) {
    const cJSON *merges = NULL;
    if (!section_array(model, "merges", &merges, error)) {
        return false;
    }
    size_t n_merges = (size_t)cJSON_GetArraySize(merges);
    pair_map_init(&bpe->ranks, n_merges);
    bpe->merged_ids = memory_new(n_merges, sizeof *bpe->merged_ids);

    struct buffer joined = {0};
    buffer_append_text(&joined, "");
    bool ok = true;
    int32_t rank = 0;
    for (const cJSON *merge = merges->child; ok && merge; merge = merge->next) {
        ok = add_merge(bpe, merge, rank++, &joined, error);
    }
    buffer_free(&joined);
    return ok;
}

static bool read_byte_ids(struct bpe *bpe, bool byte_fallback, struct error *error) {
    struct buffer spelling = {0};
    bool is_whole = true;
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        buffer_clear(&spelling);
        if (bpe->is_byte_level) {
            byte_level_spell(&(char){(char)byte}, 1, &spelling);
        } else {
            buffer_format(&spelling, "<0x%02X>", byte);
        }
        int32_t id = vocabulary_find(&bpe->vocabulary, spelling.data, spelling.length);
        bpe->byte_ids[byte] = bpe->is_byte_level || byte_fallback ? id : NO_TOKEN;
        is_whole = is_whole && id != NO_TOKEN;
    }
    buffer_free(&spelling);
    return is_whole || !bpe->is_byte_level || !byte_fallback ||
           error_set(error, "\"byte_fallback\" for a ByteLevel alphabet is not supported");
}

static bool read_model(struct bpe *bpe, const cJSON *model, struct error *error) {
    const char *unknown = NULL;
    bool byte_fallback = false;
    bpe->unknown_id = NO_TOKEN;
    if (!refuse_unsupported(model, error) ||
        !json_string(json_get(model, "unk_token"), &unknown, error) ||
        !json_bool(json_get(model, "fuse_unk"), &bpe->fuse_unknown, error) ||
        !json_bool(json_get(model, "byte_fallback"), &byte_fallback, error) ||
        !json_bool(json_get(model, "ignore_merges"), &bpe->ignore_merges, error) ||
        !vocabulary_read(&bpe->vocabulary, json_get(model, "vocab"), error) ||
        !read_merges(bpe, model, error) || !read_byte_ids(bpe, byte_fallback, error)) {
        return false;
    }
    /* With a token for every byte nothing is unknown, and files may name a token that they lack. */
    bool needs_unknown = false;
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        needs_unknown = needs_unknown || bpe->byte_ids[byte] == NO_TOKEN;
    }
    return !unknown || !needs_unknown ||
           find_token(bpe, unknown, strlen(unknown), &bpe->unknown_id, error) ||
           error_prefix(error, "unk_token");
}

bool bpe_read(struct bpe *bpe, const cJSON *root, bool is_byte_level, struct error *error) {
    bpe->is_byte_level = is_byte_level;
    return read_model(bpe, json_get(root, "model"), error) || error_prefix(error, "model");
}

void bpe_free(struct bpe *bpe) {
    vocabulary_free(&bpe->vocabulary);
    pair_map_free(&bpe->ranks);
    free(bpe->merged_ids);
}
