#include "text/tokenizer/added_tokens.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "text/unicode/characters.h"

enum {
    /* The search costs at most this many steps for each byte of text. */
    MAX_TOKEN_BYTES = 256,
    NEXT_LINE = 0x85,
    ZERO_WIDTH_NON_JOINER = 0x200C,
    ZERO_WIDTH_JOINER = 0x200D,
};

static bool read_token(struct added_token *token, const cJSON *json,
                       const struct normalizer *normalizer, struct error *error) {
    if (!json_text(json_get(json, "content"), &token->content, error) ||
        !json_bool(json_get(json, "special"), &token->is_special, error)) {
        return false;
    }
    token->is_normalized = !token->is_special;
    if (!json_bool(json_get(json, "normalized"), &token->is_normalized, error) ||
        !json_bool(json_get(json, "single_word"), &token->single_word, error) ||
        !json_bool(json_get(json, "lstrip"), &token->strip_left, error) ||
        !json_bool(json_get(json, "rstrip"), &token->strip_right, error)) {
        return false;
    }
    if (token->content.length == 0 || token->content.length > MAX_TOKEN_BYTES) {
        return error_set(error, "\"content\" must have 1 to %d bytes", MAX_TOKEN_BYTES);
    }
    struct piece_buffer buffers[2] = {0};
    struct piece pattern = {.data = token->content.data, .length = token->content.length};
    if (token->is_normalized) {
        pattern = normalizer_apply(normalizer, pattern, buffers);
    }
    buffer_append(&token->pattern, pattern.data, pattern.length);
    piece_buffer_free(&buffers[0]);
    piece_buffer_free(&buffers[1]);
    return pattern.length > 0 || error_set(error, "the normalizer leaves nothing of it");
}

static void trie_init(struct added_trie *trie, size_t max_edges) {
    pair_map_init(&trie->edges, max_edges);
    trie->token_at = (const struct added_token **)memory_new(max_edges + 1, sizeof(void *));
    trie->n_nodes = 1;
}

/* The place for the token with this pattern. */
static const struct added_token **trie_insert(struct added_trie *trie,
                                              const struct buffer *pattern) {
    int32_t node = 0;
    for (size_t i = 0; i < pattern->length; i++) {
        uint8_t byte = (uint8_t)pattern->data[i];
        if (pair_map_get(&trie->edges, node, byte) == PAIR_ABSENT) {
            pair_map_set(&trie->edges, node, byte, trie->n_nodes++);
        }
        node = pair_map_get(&trie->edges, node, byte);
    }
    trie->can_start[(uint8_t)pattern->data[0]] = true;
    return &trie->token_at[node];
}

/* As `tokenizers` does, this counts ids on from the vocabulary, whatever ids the file states. */
static bool index_tokens(struct added_tokens *added, const struct vocabulary *vocabulary,
                         struct error *error) {
    size_t n_bytes[2] = {0, 0};
    for (size_t i = 0; i < added->n_tokens; i++) {
        n_bytes[added->tokens[i].is_normalized] += added->tokens[i].pattern.length;
    }
    trie_init(&added->raw, n_bytes[false]);
    trie_init(&added->normalized, n_bytes[true]);

    int32_t next_id = (int32_t)vocabulary->n_entries;
    for (size_t i = 0; i < added->n_tokens; i++) {
        struct added_token *token = &added->tokens[i];
        const struct added_token **place =
            trie_insert(token->is_normalized ? &added->normalized : &added->raw, &token->pattern);
        if (*place) {
            return error_set(error, "added_tokens: \"%s\" is listed twice", token->content.data);
        }
        *place = token;
        token->id = vocabulary_find(vocabulary, token->content.data, token->content.length);
        if (token->id == NO_TOKEN) {
            token->id = next_id;
        }
        if (token->id >= next_id) {
            next_id = token->id + 1;
        }
    }
    return true;
}

bool added_tokens_read(struct added_tokens *added, const cJSON *root,
                       const struct vocabulary *vocabulary, const struct normalizer *normalizer,
                       struct error *error) {
    const cJSON *list = NULL;
    if (json_get(root, "added_tokens") && !section_array(root, "added_tokens", &list, error)) {
        return false;
    }
    added->tokens = memory_new((size_t)cJSON_GetArraySize(list), sizeof *added->tokens);
    for (const cJSON *json = list ? list->child : NULL; json; json = json->next) {
        size_t index = added->n_tokens++;
        if (!read_token(&added->tokens[index], json, normalizer, error)) {
            return error_prefix(error, "added_tokens[%zu]", index);
        }
    }
    return index_tokens(added, vocabulary, error);
}

static void trie_free(struct added_trie *trie) {
    pair_map_free(&trie->edges);
    free((void *)trie->token_at);
}

void added_tokens_free(struct added_tokens *added) {
    for (size_t i = 0; i < added->n_tokens; i++) {
        buffer_free(&added->tokens[i].content);
        buffer_free(&added->tokens[i].pattern);
    }
    free(added->tokens);
    trie_free(&added->raw);
    trie_free(&added->normalized);
}

static bool is_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == NEXT_LINE ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Unicode's \w: letters, enclosed ones too, marks, digits, connectors and joiners. */
static bool is_word(int32_t code) {
    const utf8proc_property_t *property = utf8proc_get_property(code);
    int category = property->category;
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || code == ZERO_WIDTH_NON_JOINER ||
           code == ZERO_WIDTH_JOINER || utf8proc_tolower(code) != utf8proc_toupper(code);
}

static const struct added_token *longest_at(const struct added_scan *scan, size_t start) {
    const struct added_token *longest = NULL;
    int32_t node = 0;
    for (size_t at = start; at < scan->piece.length; at++) {
        node = pair_map_get(&scan->trie->edges, node, (uint8_t)scan->piece.data[at]);
        if (node == PAIR_ABSENT) {
            break;
        }
        const struct added_token *token = scan->trie->token_at[node];
        if (token &&
            scan->allows(scan->context, token->id, piece_slice(scan->piece, start, at + 1))) {
            longest = token;
        }
    }
    return longest;
}

static bool touches_word(struct piece piece, size_t start, size_t stop) {
    return (start > 0 && is_word(character_at(piece.data, start - 1))) ||
           (stop < piece.length && is_word(character_at(piece.data, stop)));
}

static size_t strip_left(const struct added_scan *scan, size_t start) {
    const char *text = scan->piece.data;
    while (start > scan->given && is_space(character_at(text, start - 1))) {
        start = character_start(text, start - 1);
    }
    return start > scan->given ? start : scan->given;
}

/* Tokens are still looked for in stripped spaces, so the run is measured only once. */
static size_t strip_right(struct added_scan *scan, size_t stop) {
    const char *text = scan->piece.data;
    stop = stop > scan->space_end ? stop : scan->space_end;
    while (stop < scan->piece.length && is_space(character_at(text, stop))) {
        stop = character_stop(text, stop);
    }
    scan->space_end = stop;
    return stop;
}

bool added_scan_next(struct added_scan *scan, struct added_match *match) {
    struct piece piece = scan->piece;
    while (scan->searched < piece.length) {
        size_t start = scan->searched++;
        const struct added_token *token =
            scan->trie->can_start[(uint8_t)piece.data[start]] ? longest_at(scan, start) : NULL;
        if (!token) {
            continue;
        }
        size_t stop = start + token->pattern.length;
        scan->searched = stop;
        if (token->single_word && touches_word(piece, start, stop)) {
            continue;
        }
        start = token->strip_left ? strip_left(scan, start) : start;
        stop = token->strip_right ? strip_right(scan, stop) : stop;
        if (start >= stop) {
            continue;
        }
        match->before = piece_slice(piece, scan->given < start ? scan->given : start, start);
        match->token = piece_slice(piece, start, stop);
        match->id = token->id;
        scan->given = stop;
        return true;
    }
    if (scan->is_done) {
        return false;
    }
    scan->is_done = true;
    match->before = piece_slice(piece, scan->given, piece.length);
    match->id = NO_TOKEN;
    return true;
}
