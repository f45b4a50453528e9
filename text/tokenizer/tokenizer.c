/* The pipeline of `tokenizers`: split out the added tokens, normalize the rest, split out the
 * normalized added tokens, pre-tokenize what is left into words, and run BPE on each word. The
 * file's "truncation" and "padding" are left to the caller, as transformers leaves them. */
#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/folder.h"
#include "base/memory.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/files/vocab_merges.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/split/pre_tokenizer.h"
#include "text/unicode/characters.h"

struct tokenizer {
    struct added_tokens added;
    struct normalizer normalizer;
    struct pre_tokenizer pre_tokenizer;
    struct bpe bpe;
    struct post_processor post_processor;
    struct decoder decoder;
    bool *is_added; /* by id */
    int32_t eos_id;
};

static void mark_added(struct tokenizer *tokenizer) {
    tokenizer->is_added = memory_new((size_t)tokenizer->decoder.n_ids, sizeof(bool));
    for (size_t i = 0; i < tokenizer->added.n_tokens; i++) {
        tokenizer->is_added[tokenizer->added.tokens[i].id] = true;
    }
}

/* The id of the token with a role such as "eos_token", or NO_TOKEN. Each is an added token. */
static int32_t find_special(const struct tokenizer *tokenizer,
                            const struct tokenizer_config *config, const char *role) {
    struct buffer text = {0};
    struct error ignored;
    REQUIRE(json_text(tokenizer_config_token(config, role), &text, &ignored));
    int32_t id = NO_TOKEN;
    for (size_t i = 0; id == NO_TOKEN && i < tokenizer->added.n_tokens; i++) {
        const struct added_token *token = &tokenizer->added.tokens[i];
        if (token->content.length == text.length &&
            memcmp(token->content.data, text.data, text.length) == 0) {
            id = token->id;
        }
    }
    buffer_free(&text);
    return id;
}

static bool read_sections(struct tokenizer *tokenizer, cJSON *root,
                          const struct tokenizer_config *config, struct error *error) {
    const struct vocabulary *vocabulary = &tokenizer->bpe.vocabulary;
    return normalizer_read(&tokenizer->normalizer, root, error) &&
           pre_tokenizer_read(&tokenizer->pre_tokenizer, root, error) &&
           bpe_read(&tokenizer->bpe, root, tokenizer->pre_tokenizer.is_byte_level, error) &&
           tokenizer_config_add_tokens(config, root, vocabulary, error) &&
           added_tokens_read(&tokenizer->added, root, vocabulary, &tokenizer->normalizer, error) &&
           decoder_read(&tokenizer->decoder, root, vocabulary, &tokenizer->added, error) &&
           post_processor_read(&tokenizer->post_processor, root, tokenizer->decoder.n_ids, error);
}

static bool read_tokenizer_json(struct tokenizer *tokenizer, const char *folder,
                                const struct tokenizer_config *config, struct error *error) {
    char *path = memory_format("%s/" FILE_TOKENIZER, folder);
    cJSON *root = json_read_file(path, error);
    bool ok =
        root && (read_sections(tokenizer, root, config, error) || error_prefix(error, "%s", path));
    cJSON_Delete(root);
    free(path);
    return ok;
}

/* This layout has no post-processor, only the flags "add_bos_token" and "add_eos_token". */
static bool read_vocab_merges(struct tokenizer *tokenizer, const char *folder,
                              struct tokenizer_config *config, struct error *error) {
    cJSON *root = vocab_merges_convert(folder, config, error);
    bool ok = root && (read_sections(tokenizer, root, config, error) ||
                       error_prefix(error, "%s: " FILE_VOCABULARY " and " FILE_MERGES, folder));
    cJSON_Delete(root);
    if (ok) {
        bool adds_bos = cJSON_IsTrue(json_get(config->settings, "add_bos_token"));
        bool adds_eos = cJSON_IsTrue(json_get(config->settings, "add_eos_token"));
        post_processor_surround(&tokenizer->post_processor,
                                adds_bos ? find_special(tokenizer, config, "bos_token") : NO_TOKEN,
                                adds_eos ? find_special(tokenizer, config, "eos_token") : NO_TOKEN);
    }
    return ok;
}

static bool read_folder(struct tokenizer *tokenizer, const char *folder,
                        struct tokenizer_config *config, struct error *error) {
    if (folder_has(folder, FILE_TOKENIZER)) {
        return read_tokenizer_json(tokenizer, folder, config, error);
    }
    if (folder_has(folder, FILE_VOCABULARY)) {
        return read_vocab_merges(tokenizer, folder, config, error);
    }
    return error_set(error,
                     "%s/" FILE_TOKENIZER ": No such file, and no " FILE_VOCABULARY
                     "; transformers' save_pretrained converts other tokenizers, such as "
                     "tokenizer.model",
                     folder);
}

struct tokenizer *tokenizer_open(const char *folder, struct error *error) {
    struct tokenizer *tokenizer = memory_new(1, sizeof *tokenizer);
    struct tokenizer_config config;
    if (tokenizer_config_read(folder, &config, error) &&
        read_folder(tokenizer, folder, &config, error)) {
        mark_added(tokenizer);
        tokenizer->eos_id = find_special(tokenizer, &config, "eos_token");
    } else {
        tokenizer_close(tokenizer);
        tokenizer = NULL;
    }
    tokenizer_config_free(&config);
    return tokenizer;
}

void tokenizer_close(struct tokenizer *tokenizer) {
    if (!tokenizer) {
        return;
    }
    added_tokens_free(&tokenizer->added);
    pre_tokenizer_free(&tokenizer->pre_tokenizer);
    bpe_free(&tokenizer->bpe);
    decoder_free(&tokenizer->decoder);
    free(tokenizer->is_added);
    free(tokenizer);
}

int tokenizer_size(const struct tokenizer *tokenizer) {
    return tokenizer->decoder.n_ids;
}

int32_t tokenizer_eos(const struct tokenizer *tokenizer) {
    return tokenizer->eos_id;
}

bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t id) {
    const struct decoded_token *token = decoder_find(&tokenizer->decoder, id);
    return token && token->is_special;
}

const char *tokenizer_bytes(const struct tokenizer *tokenizer, int32_t id, size_t *n_bytes) {
    const struct decoded_token *token = decoder_find(&tokenizer->decoder, id);
    *n_bytes = token ? token->inside.length : 0;
    return token ? tokenizer->decoder.bytes.data + token->inside.offset : "";
}

void tokenizer_decode(const struct tokenizer *tokenizer, const int32_t *ids, size_t n_ids,
                      bool skip_special, struct buffer *out) {
    decoder_run(&tokenizer->decoder, ids, n_ids, skip_special, out);
}

/* One call of tokenizer_encode. */
struct encoder {
    const struct tokenizer *tokenizer;
    const char *text;
    struct encode_options options;
    struct encoding encoding;
    size_t capacity;
    struct piece_buffer normalized[2];
    struct splitter splitter;
    struct bpe_word word;
};

static struct token_range untrimmed_range(const struct encoder *encoder, struct piece source) {
    return (struct token_range){
        (uint32_t)character_start(encoder->text, piece_origin(source, 0)),
        (uint32_t)character_stop(encoder->text, piece_origin(source, source.length - 1)),
    };
}

static struct token_range range_of(const struct encoder *encoder, struct piece source) {
    if (source.length == 0) {
        return (struct token_range){0, 0};
    }
    return post_processor_trim(&encoder->tokenizer->post_processor, encoder->text,
                               untrimmed_range(encoder, source));
}

static bool allows_added(void *context, int32_t id, struct piece source) {
    const struct encoder *encoder = context;
    struct added_filter filter = encoder->options.filter;
    return !filter.allows || filter.allows(filter.context, id, untrimmed_range(encoder, source));
}

static void add_token(struct encoder *encoder, int32_t id, struct piece source) {
    struct encoding *encoding = &encoder->encoding;
    size_t index = encoding->n_tokens++;
    if (index == encoder->capacity) {
        encoding->ids =
            memory_grow(encoding->ids, &encoder->capacity, index + 1, sizeof *encoding->ids);
        if (encoder->options.with_ranges) {
            encoding->ranges =
                memory_resize(encoding->ranges, encoder->capacity, sizeof *encoding->ranges);
        }
    }
    encoding->ids[index] = id;
    if (encoder->options.with_ranges) {
        encoding->ranges[index] = range_of(encoder, source);
    }
}

static void add_unmerged(struct encoder *encoder, struct piece piece) {
    struct bpe_word word = {0};
    const struct bpe *bpe = &encoder->tokenizer->bpe;
    for (size_t start = 0, stop; start < piece.length; start = stop) {
        stop = bpe->is_byte_level ? start + 1 : character_stop(piece.data, start);
        bpe_encode(bpe, piece.data + start, stop - start, &word);
        for (size_t i = 0; i < word.n_symbols; i++) {
            add_token(encoder, word.symbols[i].id, piece_slice(piece, start, stop));
        }
    }
    bpe_word_free(&word);
}

/* An added token may be in the vocabulary too, where merges could rebuild one that was refused. */
static void add_merged(struct encoder *encoder, int32_t id, struct piece source) {
    const struct tokenizer *tokenizer = encoder->tokenizer;
    if (encoder->options.filter.allows && tokenizer->is_added[id] &&
        id != tokenizer->bpe.unknown_id && !allows_added(encoder, id, source)) {
        add_unmerged(encoder, source);
    } else {
        add_token(encoder, id, source);
    }
}

static bool add_word(void *context, struct piece piece, struct error *error) {
    struct encoder *encoder = context;
    const atomic_bool *cancel = encoder->options.cancel;
    if (cancel && atomic_load_explicit(cancel, memory_order_relaxed)) {
        return error_set(error, "tokenizing was cancelled");
    }
    struct bpe_word *word = &encoder->word;
    bpe_encode(&encoder->tokenizer->bpe, piece.data, piece.length, word);
    for (size_t i = 0; i < word->n_symbols; i++) {
        size_t stop = i + 1 < word->n_symbols ? word->symbols[i + 1].start : piece.length;
        add_merged(encoder, word->symbols[i].id, piece_slice(piece, word->symbols[i].start, stop));
    }
    return true;
}

/* Adds the trie's tokens, and has `add_between` add the text around them. */
static bool add_around(struct encoder *encoder, const struct added_trie *trie, struct piece piece,
                       bool (*add_between)(struct encoder *, struct piece, struct error *),
                       struct error *error) {
    struct added_scan scan = {
        .trie = trie, .piece = piece, .allows = allows_added, .context = encoder};
    struct added_match match;
    while (added_scan_next(&scan, &match)) {
        if (!add_between(encoder, match.before, error)) {
            return false;
        }
        if (match.id != NO_TOKEN) {
            add_token(encoder, match.id, match.token);
        }
    }
    return true;
}

static bool add_normalized_text(struct encoder *encoder, struct piece piece, struct error *error) {
    return splitter_run(&encoder->splitter, piece, error);
}

static bool add_raw_text(struct encoder *encoder, struct piece piece, struct error *error) {
    const struct tokenizer *tokenizer = encoder->tokenizer;
    piece = normalizer_apply(&tokenizer->normalizer, piece, encoder->normalized);
    return add_around(encoder, &tokenizer->added.normalized, piece, add_normalized_text, error);
}

static void add_template_ids(struct encoder *encoder, int start, int stop) {
    for (int i = start; encoder->options.add_special_tokens && i < stop; i++) {
        add_token(encoder, encoder->tokenizer->post_processor.ids[i], (struct piece){0});
    }
}

bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t n_bytes,
                      struct encode_options options, struct encoding *encoding,
                      struct error *error) {
    *encoding = (struct encoding){0};
    if (n_bytes > TOKENIZER_MAX_TEXT_BYTES) {
        return error_set(error, "the text has %zu bytes, and the tokenizer takes at most %d",
                         n_bytes, TOKENIZER_MAX_TEXT_BYTES);
    }
    size_t n_valid = characters_valid_length(text, n_bytes);
    if (n_valid < n_bytes) {
        return error_set(error, "the text is not valid UTF-8 at byte %zu", n_valid);
    }
    struct encoder encoder = {.tokenizer = tokenizer, .text = text, .options = options};
    encoder.splitter = (struct splitter){
        .pre_tokenizer = &tokenizer->pre_tokenizer, .on_word = add_word, .context = &encoder};
    const struct post_processor *processor = &tokenizer->post_processor;
    struct piece whole = {.data = text, .length = n_bytes};

    add_template_ids(&encoder, 0, processor->n_ids_before);
    bool ok =
        n_bytes == 0 || add_around(&encoder, &tokenizer->added.raw, whole, add_raw_text, error);
    add_template_ids(&encoder, processor->n_ids_before, processor->n_ids);

    piece_buffer_free(&encoder.normalized[0]);
    piece_buffer_free(&encoder.normalized[1]);
    splitter_free(&encoder.splitter);
    bpe_word_free(&encoder.word);
    *encoding = encoder.encoding;
    if (!ok) {
        encoding_free(encoding);
    }
    return ok;
}

void encoding_free(struct encoding *encoding) {
    free(encoding->ids);
    free(encoding->ranges);
    *encoding = (struct encoding){0};
}
