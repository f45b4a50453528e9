#include "text/tokenizer/decoder.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/tokenizer/byte_level.h"
#include "text/unicode/characters.h"

static bool enter_stage(struct decoder *decoder, enum decoder_stage stage, struct error *error) {
    if (stage <= decoder->stage) {
        return error_set(error, "it is not supported after the steps before it");
    }
    decoder->stage = stage;
    return true;
}

static bool read_replace(void *target, const cJSON *step, struct error *error) {
    struct decoder *decoder = target;
    return enter_stage(decoder, STAGE_REPLACE, error) &&
           section_replacement(step, &decoder->replacement, error);
}

static bool read_metaspace(void *target, const cJSON *step, struct error *error) {
    struct decoder *decoder = target;
    struct metaspace metaspace = {0};
    if (!enter_stage(decoder, STAGE_REPLACE, error) ||
        !section_metaspace(step, &metaspace, error)) {
        return false;
    }
    decoder->replacement = (struct replacement){metaspace.mark, {" "}};
    decoder->first_drops_pattern = metaspace.scheme != PREPEND_NEVER;
    return true;
}

static bool read_byte_level(void *target, const cJSON *step, struct error *error) {
    struct decoder *decoder = target;
    (void)step;
    decoder->is_byte_level = true;
    return enter_stage(decoder, STAGE_BYTES, error);
}

static bool read_byte_fallback(void *target, const cJSON *step, struct error *error) {
    struct decoder *decoder = target;
    (void)step;
    decoder->byte_fallback = true;
    return enter_stage(decoder, STAGE_BYTES, error);
}

static bool read_fuse(void *target, const cJSON *step, struct error *error) {
    (void)step;
    return enter_stage(target, STAGE_FUSE, error);
}

static bool read_strip(void *target, const cJSON *step, struct error *error) {
    struct decoder *decoder = target;
    int n_from_end = 0;
    if (decoder->stage != STAGE_FUSE) {
        return error_set(error, "it is supported only just after Fuse");
    }
    decoder->stage = STAGE_STRIP;
    if (!section_character(step, "content", &decoder->stripped, error) ||
        !json_int(json_get(step, "start"), 0, INT_MAX, &decoder->n_stripped, error) ||
        !json_int(json_get(step, "stop"), 0, INT_MAX, &n_from_end, error)) {
        return false;
    }
    return n_from_end == 0 || error_set(error, "a \"stop\" other than 0 is not supported");
}

static bool is_byte_token(struct piece spelling) {
    const char *text = spelling.data;
    return spelling.length == strlen("<0xAB>") && memcmp(text, "<0x", 3) == 0 &&
           isxdigit((unsigned char)text[3]) && isxdigit((unsigned char)text[4]) && text[5] == '>';
}

/* Runs the steps that work on one token, with `content` in the place of the pattern. */
static struct decoded_bytes store_bytes(struct decoder *decoder, struct piece spelling,
                                        const char *content, struct piece_buffer *scratch) {
    struct buffer *out = &decoder->bytes;
    size_t offset = out->length;
    if (decoder->replacement.pattern.text[0] != '\0') {
        piece_buffer_clear(scratch);
        piece_buffer_replace(scratch, spelling, decoder->replacement.pattern.text, content);
        spelling = piece_buffer_view(scratch);
    }
    if (decoder->byte_fallback && is_byte_token(spelling)) {
        uint8_t byte = (uint8_t)strtoul(spelling.data + 1, NULL, 16);
        buffer_append(out, &byte, 1);
    } else if (!decoder->is_byte_level || !byte_level_read(spelling.data, spelling.length, out)) {
        buffer_append(out, spelling.data, spelling.length);
    }
    return (struct decoded_bytes){(uint32_t)offset, (uint32_t)(out->length - offset)};
}

static void store_token(struct decoder *decoder, int32_t id, const char *text, size_t length,
                        struct piece_buffer *scratch) {
    struct piece spelling = {.data = text, .length = length};
    struct decoded_token *token = &decoder->tokens[id];
    token->inside = store_bytes(decoder, spelling, decoder->replacement.content.text, scratch);
    token->first =
        decoder->first_drops_pattern ? store_bytes(decoder, spelling, "", scratch) : token->inside;
    token->is_known = true;
    token->is_fallback_byte = decoder->byte_fallback && is_byte_token(spelling);
}

static int count_ids(const struct vocabulary *vocabulary, const struct added_tokens *added) {
    int32_t largest = 0;
    for (size_t i = 0; i < vocabulary->n_entries; i++) {
        largest = vocabulary->entries[i].id > largest ? vocabulary->entries[i].id : largest;
    }
    for (size_t i = 0; i < added->n_tokens; i++) {
        largest = added->tokens[i].id > largest ? added->tokens[i].id : largest;
    }
    return largest + 1;
}

static void build_table(struct decoder *decoder, const struct vocabulary *vocabulary,
                        const struct added_tokens *added) {
    struct piece_buffer scratch = {0};
    decoder->n_ids = count_ids(vocabulary, added);
    decoder->tokens = memory_new((size_t)decoder->n_ids, sizeof *decoder->tokens);
    buffer_append_text(&decoder->bytes, "");
    for (size_t i = 0; i < vocabulary->n_entries; i++) {
        const struct vocabulary_entry *entry = &vocabulary->entries[i];
        store_token(decoder, entry->id, vocabulary->spellings.data + entry->offset, entry->length,
                    &scratch);
    }
    for (size_t i = 0; i < added->n_tokens; i++) {
        const struct added_token *token = &added->tokens[i];
        /* A plain token gives back what it matched, a space that the normalizer adds included. */
        const struct buffer *spelling = token->is_special ? &token->content : &token->pattern;
        store_token(decoder, token->id, spelling->data, spelling->length, &scratch);
        decoder->tokens[token->id].is_special = token->is_special;
    }
    piece_buffer_free(&scratch);
}

bool decoder_read(struct decoder *decoder, const cJSON *root, const struct vocabulary *vocabulary,
                  const struct added_tokens *added, struct error *error) {
    static const struct section_step_type types[] = {
        {"Replace", read_replace},
        {"Metaspace", read_metaspace},
        {"ByteLevel", read_byte_level},
        {"ByteFallback", read_byte_fallback},
        {"Fuse", read_fuse},
        {"Strip", read_strip},
    };
    static const struct section section = {"decoder", "decoders", types, COUNT_OF(types)};
    if (!json_get(root, section.key)) {
        return error_set(error, "\"decoder\" is missing");
    }
    if (!section_read(&section, root, decoder, error)) {
        return false;
    }
    build_table(decoder, vocabulary, added);
    return true;
}

void decoder_free(struct decoder *decoder) {
    buffer_free(&decoder->bytes);
    free(decoder->tokens);
}

const struct decoded_token *decoder_find(const struct decoder *decoder, int32_t id) {
    bool is_known = id >= 0 && id < decoder->n_ids && decoder->tokens[id].is_known;
    return is_known ? &decoder->tokens[id] : NULL;
}

/* As in `tokenizers`, a run of fallback bytes is text as a whole, or else U+FFFD for each. */
static void end_byte_run(struct buffer *run, struct buffer *text) {
    if (run->length == 0) {
        return;
    }
    if (characters_valid_length(run->data, run->length) == run->length) {
        buffer_append(text, run->data, run->length);
    } else {
        for (size_t i = 0; i < run->length; i++) {
            buffer_append_text(text, REPLACEMENT_CHARACTER);
        }
    }
    buffer_clear(run);
}

void decoder_run(const struct decoder *decoder, const int32_t *ids, size_t n_ids, bool skip_special,
                 struct buffer *out) {
    struct buffer text = {0};
    struct buffer run = {0};
    bool is_first = true;
    buffer_append_text(&text, "");
    for (size_t i = 0; i < n_ids; i++) {
        const struct decoded_token *token = decoder_find(decoder, ids[i]);
        if (!token || (skip_special && token->is_special)) {
            continue;
        }
        if (!token->is_fallback_byte) {
            end_byte_run(&run, &text);
        }
        struct decoded_bytes bytes = is_first ? token->first : token->inside;
        buffer_append(token->is_fallback_byte ? &run : &text, decoder->bytes.data + bytes.offset,
                      bytes.length);
        is_first = false;
    }
    end_byte_run(&run, &text);

    const char *stripped = decoder->stripped.text;
    size_t start = 0;
    for (int i = 0; i < decoder->n_stripped; i++) {
        if (strncmp(text.data + start, stripped, strlen(stripped)) != 0) {
            break;
        }
        start += strlen(stripped);
    }
    characters_mend(text.data + start, text.length - start, true, out);
    buffer_free(&text);
    buffer_free(&run);
}
