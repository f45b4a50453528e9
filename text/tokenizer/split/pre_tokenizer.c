#include "text/tokenizer/split/pre_tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/tokenizer/byte_level.h"
#include "text/unicode/characters.h"

enum {
    /* PCRE2's default would fail on a run of ten million spaces, which a pattern backs out of. */
    MAX_MATCH_STEPS = 1 << 30,
    DEFAULT_FIXED_LENGTH = 5,
};

/* What ByteLevel splits by. The file does not spell it out. */
#define GPT2_PATTERN                                                                               \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* As the inside of a class: ASCII's punctuation, symbols included, and Unicode's. */
#define PUNCTUATION "!-/:-@\\[-`\\{-~\\p{P}"
/* Whitespace is matched by Rust's regex crate, whose \w has the two joiners too. */
#define RUST_WORD PATTERN_WORD_CHARACTERS "\\x{200C}\\x{200D}"

static struct split_step *add_step(struct pre_tokenizer *pre_tokenizer) {
    if (pre_tokenizer->is_byte_level && pre_tokenizer->first_spelled_step == 0) {
        pre_tokenizer->first_spelled_step = pre_tokenizer->n_steps;
    }
    return &pre_tokenizer->steps[pre_tokenizer->n_steps++];
}

/* For steps that insert text, which would have to be in ByteLevel's alphabet. */
static bool check_before_byte_level(const struct pre_tokenizer *pre_tokenizer,
                                    struct error *error) {
    return !pre_tokenizer->is_byte_level || error_set(error, "it is not supported after ByteLevel");
}

static bool set_pattern(struct split_step *step, const char *source, bool is_literal,
                        struct error *error) {
    step->pattern = pattern_compile(source, is_literal, error);
    return step->pattern != NULL;
}

static bool read_behavior(struct split_step *step, const char *name, struct error *error) {
    static const char *const names[] = {
        [SPLIT_ISOLATED] = "Isolated",
        [SPLIT_REMOVED] = "Removed",
        [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
        [SPLIT_CONTIGUOUS] = "Contiguous",
    };
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcmp(name, names[i]) == 0) {
            step->behavior = (enum split_behavior)i;
            return true;
        }
    }
    return error_set(error, "the behavior \"%s\" is not supported", name);
}

/* Adds a step whose words are the pattern's matches, and that drops the rest. */
static bool keep_matches(struct pre_tokenizer *pre_tokenizer, const char *pattern,
                         struct error *error) {
    struct split_step *step = add_step(pre_tokenizer);
    step->behavior = SPLIT_REMOVED;
    step->invert = true;
    return set_pattern(step, pattern, false, error);
}

static bool read_bert(void *target, const cJSON *json, struct error *error) {
    (void)json;
    return keep_matches(target, "[" PUNCTUATION "]|[^\\s" PUNCTUATION "]+", error);
}

static bool read_byte_level(void *target, const cJSON *json, struct error *error) {
    struct pre_tokenizer *pre_tokenizer = target;
    if (!check_before_byte_level(pre_tokenizer, error)) {
        return false;
    }
    struct split_step *step = add_step(pre_tokenizer);
    bool use_regex = true;
    pre_tokenizer->is_byte_level = true;
    return json_bool(json_get(json, "add_prefix_space"), &step->add_prefix_space, error) &&
           json_bool(json_get(json, "use_regex"), &use_regex, error) &&
           (!use_regex || set_pattern(step, GPT2_PATTERN, false, error));
}

static bool read_delimiter(void *target, const cJSON *json, struct error *error) {
    struct split_step *step = add_step(target);
    struct short_string delimiter;
    step->behavior = SPLIT_REMOVED;
    return section_character(json, "delimiter", &delimiter, error) &&
           set_pattern(step, delimiter.text, true, error);
}

static bool read_digits(void *target, const cJSON *json, struct error *error) {
    bool individual = false;
    return json_bool(json_get(json, "individual_digits"), &individual, error) &&
           set_pattern(add_step(target), individual ? "\\p{N}" : "\\p{N}+", false, error);
}

static bool read_fixed_length(void *target, const cJSON *json, struct error *error) {
    int length = DEFAULT_FIXED_LENGTH;
    if (!json_int(json_get(json, "length"), 1, UINT16_MAX, &length, error)) {
        return false;
    }
    char *pattern = memory_format("[\\x{0}-\\x{10FFFF}]{1,%d}", length);
    bool ok = keep_matches(target, pattern, error);
    free(pattern);
    return ok;
}

static bool read_metaspace(void *target, const cJSON *json, struct error *error) {
    return check_before_byte_level(target, error) &&
           section_metaspace(json, &add_step(target)->metaspace, error);
}

static bool read_punctuation(void *target, const cJSON *json, struct error *error) {
    struct split_step *step = add_step(target);
    const char *behavior = "Isolated";
    return json_string(json_get(json, "behavior"), &behavior, error) &&
           read_behavior(step, behavior, error) &&
           set_pattern(step, "[" PUNCTUATION "]", false, error);
}

static bool read_split(void *target, const cJSON *json, struct error *error) {
    struct split_step *step = add_step(target);
    const cJSON *pattern = json_get(json, "pattern");
    bool is_literal = json_get(pattern, "String") != NULL;
    const char *source = "";
    const char *behavior = "";
    return section_string(pattern, is_literal ? "String" : "Regex", &source, error) &&
           section_string(json, "behavior", &behavior, error) &&
           read_behavior(step, behavior, error) &&
           json_bool(json_get(json, "invert"), &step->invert, error) &&
           set_pattern(step, source, is_literal, error);
}

static bool read_whitespace(void *target, const cJSON *json, struct error *error) {
    (void)json;
    return keep_matches(target, "[" RUST_WORD "]+|[^\\s" RUST_WORD "]+", error);
}

static bool read_whitespace_split(void *target, const cJSON *json, struct error *error) {
    (void)json;
    return keep_matches(target, "\\S+", error);
}

bool pre_tokenizer_read(struct pre_tokenizer *pre_tokenizer, const cJSON *root,
                        struct error *error) {
    static const struct section_step_type types[] = {
        {"BertPreTokenizer", read_bert},        {"ByteLevel", read_byte_level},
        {"CharDelimiterSplit", read_delimiter}, {"Digits", read_digits},
        {"FixedLength", read_fixed_length},     {"Metaspace", read_metaspace},
        {"Punctuation", read_punctuation},      {"Split", read_split},
        {"Whitespace", read_whitespace},        {"WhitespaceSplit", read_whitespace_split},
    };
    static const struct section section = {"pre_tokenizer", "pretokenizers", types,
                                           COUNT_OF(types)};
    pre_tokenizer->limits = pcre2_match_context_create(NULL);
    REQUIRE(pre_tokenizer->limits);
    pcre2_set_match_limit(pre_tokenizer->limits, MAX_MATCH_STEPS);
    return section_read(&section, root, pre_tokenizer, error);
}

void pre_tokenizer_free(struct pre_tokenizer *pre_tokenizer) {
    for (int i = 0; i < pre_tokenizer->n_steps; i++) {
        pcre2_code_free(pre_tokenizer->steps[i].pattern);
    }
    pcre2_match_context_free(pre_tokenizer->limits);
}

/* Each step hands its pieces to the next, and steps are few. */
static bool run_step(struct splitter *splitter, int index, struct piece piece, struct error *error);

/* One piece being split. It is a row of spans, each a match or the text between two; the behavior
 * says which neighbours join into one word. */
struct split {
    struct splitter *splitter;
    int index;
    struct piece piece;
    size_t word_start;
    size_t word_stop;
    bool was_match; /* the last span */
};

static bool joins(enum split_behavior behavior, bool was_match, bool is_match) {
    switch (behavior) {
    case SPLIT_MERGED_WITH_PREVIOUS:
        return !was_match && is_match;
    case SPLIT_MERGED_WITH_NEXT:
        return was_match && !is_match;
    case SPLIT_CONTIGUOUS:
        return was_match == is_match;
    default:
        return false;
    }
}

static bool end_word(struct split *split, struct error *error) {
    struct piece word = piece_slice(split->piece, split->word_start, split->word_stop);
    split->word_start = split->word_stop;
    return word.length == 0 || run_step(split->splitter, split->index + 1, word, error);
}

static inline bool add_span(struct split *split, size_t stop, bool is_match, struct error *error) {
    const struct split_step *step = &split->splitter->pre_tokenizer->steps[split->index];
    is_match = is_match != step->invert;
    if (!joins(step->behavior, split->was_match, is_match) && !end_word(split, error)) {
        return false;
    }
    split->word_stop = stop;
    split->was_match = is_match;
    if (step->behavior == SPLIT_REMOVED && is_match) {
        split->word_start = stop;
    }
    return true;
}

/* Empty matches are found as Oniguruma's iterator finds them: never where the last match ended. */
static bool split_at_pattern(struct splitter *splitter, int index, struct piece piece,
                             struct error *error) {
    const struct split_step *step = &splitter->pre_tokenizer->steps[index];
    if (!splitter->match) {
        splitter->match = pcre2_match_data_create(1, NULL);
        REQUIRE(splitter->match);
    }
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(splitter->match);
    struct split split = {.splitter = splitter, .index = index, .piece = piece};
    size_t last_stop = SIZE_MAX;
    for (size_t at = 0; last_stop != piece.length;) {
        /* Checking the UTF-8 again on every call would take quadratic time. */
        int status =
            pcre2_match(step->pattern, (PCRE2_SPTR)piece.data, piece.length, at, PCRE2_NO_UTF_CHECK,
                        splitter->match, splitter->pre_tokenizer->limits);
        if (status == PCRE2_ERROR_NOMATCH) {
            return add_span(&split, piece.length, false, error) && end_word(&split, error);
        }
        if (status < 0) {
            return pattern_error(status, error);
        }
        size_t start = found[0]; /* later steps use the same match data */
        size_t stop = found[1];
        if (stop == last_stop) {
            at = character_stop(piece.data, at);
            continue;
        }
        if ((start > split.word_stop && !add_span(&split, start, false, error)) ||
            !add_span(&split, stop, true, error)) {
            return false;
        }
        at = last_stop = stop;
    }
    return end_word(&split, error);
}

static struct piece spell(struct piece word, struct piece_buffer *out) {
    struct buffer character = {0};
    piece_buffer_clear(out);
    for (size_t at = 0; at < word.length; at++) {
        buffer_clear(&character);
        byte_level_spell(word.data + at, 1, &character);
        piece_buffer_insert(out, character.data, character.length, piece_origin(word, at));
    }
    buffer_free(&character);
    return piece_buffer_view(out);
}

/* The bytes may begin or end in mid-character, which byte-level BPE does not mind. */
static struct piece unspell(struct piece word, struct piece_buffer *out) {
    struct buffer byte = {0};
    piece_buffer_clear(out);
    for (size_t at = 0; at < word.length; at = character_stop(word.data, at)) {
        buffer_clear(&byte);
        REQUIRE(byte_level_read(word.data + at, character_stop(word.data, at) - at, &byte));
        piece_buffer_insert(out, byte.data, byte.length, piece_origin(word, at));
    }
    buffer_free(&byte);
    return piece_buffer_view(out);
}

static bool has_mark_at(struct piece piece, size_t at, const char *mark) {
    return piece.data[at] == mark[0] && piece.length - at >= strlen(mark) &&
           memcmp(piece.data + at, mark, strlen(mark)) == 0;
}

static bool run_metaspace(struct splitter *splitter, int index, struct piece piece,
                          struct error *error) {
    const struct metaspace *metaspace = &splitter->pre_tokenizer->steps[index].metaspace;
    const char *mark = metaspace->mark.text;
    struct piece_buffer *scratch = &splitter->buffers[index];
    bool wants_mark = metaspace->scheme == PREPEND_ALWAYS ||
                      (metaspace->scheme == PREPEND_FIRST && piece_origin(piece, 0) == 0);
    piece_buffer_clear(scratch);
    if (wants_mark && piece.data[0] != ' ' && !has_mark_at(piece, 0, mark)) {
        piece_buffer_insert(scratch, mark, strlen(mark), piece_origin(piece, 0));
    }
    piece_buffer_replace(scratch, piece, " ", mark);
    piece = piece_buffer_view(scratch);

    size_t start = 0;
    for (size_t at = 1; metaspace->split && at < piece.length; at++) {
        if (has_mark_at(piece, at, mark)) {
            if (!run_step(splitter, index + 1, piece_slice(piece, start, at), error)) {
                return false;
            }
            start = at;
        }
    }
    return run_step(splitter, index + 1, piece_slice(piece, start, piece.length), error);
}

static bool run_step(struct splitter *splitter, int index, struct piece piece,
                     struct error *error) {
    if (piece.length == 0) {
        return true;
    }
    int first_spelled = splitter->pre_tokenizer->first_spelled_step;
    if (index == splitter->pre_tokenizer->n_steps) {
        piece = first_spelled > 0 ? unspell(piece, &splitter->unspelled) : piece;
        return splitter->on_word(splitter->context, piece, error);
    }
    if (index > 0 && index == first_spelled) {
        piece = spell(piece, &splitter->spelled);
    }
    const struct split_step *step = &splitter->pre_tokenizer->steps[index];
    if (step->metaspace.mark.text[0] != '\0') {
        return run_metaspace(splitter, index, piece, error);
    }
    if (step->add_prefix_space && piece.data[0] != ' ') {
        struct piece_buffer *scratch = &splitter->buffers[index];
        piece_buffer_clear(scratch);
        piece_buffer_insert(scratch, " ", 1, piece_origin(piece, 0));
        piece_buffer_copy(scratch, piece);
        piece = piece_buffer_view(scratch);
    }
    return step->pattern ? split_at_pattern(splitter, index, piece, error)
                         : run_step(splitter, index + 1, piece, error);
}

bool splitter_run(struct splitter *splitter, struct piece piece, struct error *error) {
    return run_step(splitter, 0, piece, error);
}

void splitter_free(struct splitter *splitter) {
    pcre2_match_data_free(splitter->match);
    piece_buffer_free(&splitter->spelled);
    piece_buffer_free(&splitter->unspelled);
    for (int i = 0; i < splitter->pre_tokenizer->n_steps; i++) {
        piece_buffer_free(&splitter->buffers[i]);
    }
}
