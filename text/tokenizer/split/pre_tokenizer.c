#include "text/tokenizer/split/pre_tokenizer.h"

#include <string.h>

#include "base/memory.h"

enum {
    /* PCRE2's default would fail on a run of ten million spaces, which a pattern backs out of. */
    MAX_MATCH_STEPS = 1 << 30
};

/* What ByteLevel splits by. The file does not spell it out. */
#define GPT2_PATTERN                                                                               \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* Words stay raw bytes, so no step can see them in ByteLevel's alphabet. */
static struct split_step *add_step(struct pre_tokenizer *pre_tokenizer, struct error *error) {
    if (pre_tokenizer->is_byte_level) {
        error_set(error, "a step after ByteLevel is not supported");
        return NULL;
    }
    return &pre_tokenizer->steps[pre_tokenizer->n_steps++];
}

static bool set_pattern(struct split_step *step, const char *source, bool is_literal,
                        struct error *error) {
    step->pattern = pattern_compile(source, is_literal, error);
    return step->pattern != NULL;
}

static bool read_byte_level(void *target, const cJSON *json, struct error *error) {
    struct pre_tokenizer *pre_tokenizer = target;
    struct split_step *step = add_step(pre_tokenizer, error);
    bool use_regex = true;
    pre_tokenizer->is_byte_level = true;
    return step && json_bool(json_get(json, "add_prefix_space"), &step->add_prefix_space, error) &&
           json_bool(json_get(json, "use_regex"), &use_regex, error) &&
           (!use_regex || set_pattern(step, GPT2_PATTERN, false, error));
}

static bool read_digits(void *target, const cJSON *json, struct error *error) {
    struct split_step *step = add_step(target, error);
    bool individual = false;
    return step && json_bool(json_get(json, "individual_digits"), &individual, error) &&
           set_pattern(step, individual ? "\\p{N}" : "\\p{N}+", false, error);
}

static bool read_metaspace(void *target, const cJSON *json, struct error *error) {
    struct split_step *step = add_step(target, error);
    return step && section_metaspace(json, &step->metaspace, error);
}

static bool read_split(void *target, const cJSON *json, struct error *error) {
    struct split_step *step = add_step(target, error);
    const cJSON *pattern = json_get(json, "pattern");
    bool is_literal = json_get(pattern, "String") != NULL;
    const char *source = "";
    const char *behavior = "";
    bool invert = false;
    if (!step || !section_string(pattern, is_literal ? "String" : "Regex", &source, error) ||
        !section_string(json, "behavior", &behavior, error) ||
        !json_bool(json_get(json, "invert"), &invert, error)) {
        return false;
    }
    if (strcmp(behavior, "Removed") == 0) {
        step->drop_matches = !invert;
        step->drop_gaps = invert;
    } else if (strcmp(behavior, "Isolated") != 0) {
        return error_set(error, "the behavior \"%s\" is not supported", behavior);
    }
    return set_pattern(step, source, is_literal, error);
}

bool pre_tokenizer_read(struct pre_tokenizer *pre_tokenizer, const cJSON *root,
                        struct error *error) {
    static const struct section_step_type types[] = {
        {"ByteLevel", read_byte_level},
        {"Digits", read_digits},
        {"Metaspace", read_metaspace},
        {"Split", read_split},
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

static bool cut_at_pattern(struct splitter *splitter, int index, struct piece piece,
                           struct error *error) {
    const struct split_step *step = &splitter->pre_tokenizer->steps[index];
    if (!splitter->match) {
        splitter->match = pcre2_match_data_create(1, NULL);
        REQUIRE(splitter->match);
    }
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(splitter->match);
    for (size_t at = 0; at < piece.length;) {
        /* Checking the UTF-8 again on every call would take quadratic time. */
        int status =
            pcre2_match(step->pattern, (PCRE2_SPTR)piece.data, piece.length, at, PCRE2_NO_UTF_CHECK,
                        splitter->match, splitter->pre_tokenizer->limits);
        if (status < PCRE2_ERROR_NOMATCH) {
            return pattern_error(status, error);
        }
        size_t start = status == PCRE2_ERROR_NOMATCH ? piece.length : found[0];
        size_t stop = status == PCRE2_ERROR_NOMATCH ? piece.length : found[1];
        if (!step->drop_gaps &&
            !run_step(splitter, index + 1, piece_slice(piece, at, start), error)) {
            return false;
        }
        if (!step->drop_matches &&
            !run_step(splitter, index + 1, piece_slice(piece, start, stop), error)) {
            return false;
        }
        at = stop;
    }
    return true;
}

static bool has_mark_at(struct piece piece, size_t at, const char *mark) {
    return piece.data[at] == mark[0] && piece.length - at >= strlen(mark) &&
           memcmp(piece.data + at, mark, strlen(mark)) == 0;
}

static bool run_metaspace(struct splitter *splitter, int index, struct piece piece,
                          struct error *error) {
    const struct metaspace *metaspace = &splitter->pre_tokenizer->steps[index].metaspace;
    const char *mark = metaspace->mark.text;
    struct draft *draft = &splitter->drafts[index];
    bool wants_mark = metaspace->scheme == PREPEND_ALWAYS ||
                      (metaspace->scheme == PREPEND_FIRST && piece_origin(piece, 0) == 0);
    draft_clear(draft);
    if (wants_mark && piece.data[0] != ' ' && !has_mark_at(piece, 0, mark)) {
        draft_insert(draft, mark, strlen(mark), piece_origin(piece, 0));
    }
    draft_replace(draft, piece, " ", mark);
    piece = draft_piece(draft);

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
    if (index == splitter->pre_tokenizer->n_steps) {
        splitter->on_word(splitter->context, piece);
        return true;
    }
    const struct split_step *step = &splitter->pre_tokenizer->steps[index];
    if (step->metaspace.mark.text[0] != '\0') {
        return run_metaspace(splitter, index, piece, error);
    }
    if (step->add_prefix_space && piece.data[0] != ' ') {
        struct draft *draft = &splitter->drafts[index];
        draft_clear(draft);
        draft_insert(draft, " ", 1, piece_origin(piece, 0));
        draft_copy(draft, piece);
        piece = draft_piece(draft);
    }
    return step->pattern ? cut_at_pattern(splitter, index, piece, error)
                         : run_step(splitter, index + 1, piece, error);
}

bool splitter_run(struct splitter *splitter, struct piece piece, struct error *error) {
    return run_step(splitter, 0, piece, error);
}

void splitter_free(struct splitter *splitter) {
    pcre2_match_data_free(splitter->match);
    for (int i = 0; i < splitter->pre_tokenizer->n_steps; i++) {
        draft_free(&splitter->drafts[i]);
    }
}
