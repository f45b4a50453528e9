/* Strings: lengths, patterns and formats. Every character is spelled by rules_character, so that
 * terms which are intersected or subtracted agree on its escapes. */
#include <float.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "text/grammar/regex/regex.h"
#include "text/grammar/schema/schema_node.h"

enum {
    CHARACTER_STEPS = 16,
    PATTERN_BYTE_STEPS = 32,
};

#define LEAP_YEAR "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
#define YEAR "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
#define MONTH_AND_DAY                                                                              \
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" MONTH_AND_DAY "|" LEAP_YEAR "-02-29)"
#define CLOCK "([01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME CLOCK ":[0-5][0-9](\\.[0-9]{1,9})?(Z|[+-]" CLOCK ")"

/* RFC 3339, appendix A, where no unit may be skipped between two that are given. */
#define AMOUNT "[0-9]{1,6}"
#define UNITS(a, b, c)                                                                             \
    "(" AMOUNT a "(" AMOUNT b "(" AMOUNT c ")?)?|" AMOUNT b "(" AMOUNT c ")?|" AMOUNT c ")"
#define DURATION_TIME "T" UNITS("H", "M", "S")
#define DURATION "P(" UNITS("Y", "M", "D") "(" DURATION_TIME ")?|" DURATION_TIME "|" AMOUNT "W)"

/* A label has no two hyphens in a row, which would claim that it is Punycode. The counts keep it
 * under 64 characters, and a mailbox too. */
#define LABEL "[A-Za-z0-9](-?[A-Za-z0-9]){0,30}"
#define TOP_LABEL "[A-Za-z](-?[A-Za-z0-9]){0,30}"
#define MAILBOX "[A-Za-z0-9_+-](\\.?[A-Za-z0-9_%+'-]){0,31}"

#define HEX "[0-9a-fA-F]"
#define OCTET "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," most "})?"
/* Two colons stand for at least one of the eight groups. */
#define ELIDED(n_before, most) "|(" GROUP ":){" n_before "}:" GROUPS(most)
#define ELIDED_INSIDE ELIDED("1", "5") ELIDED("2", "4") ELIDED("3", "3") ELIDED("4", "2")
#define ELIDED_LATE ELIDED("5", "1") ELIDED("6", "0") "|(" GROUP ":){7}:"
#define ELIDED_FIRST "|::" GROUPS("6") "|::([fF]{4}:)?" IPV4
#define IPV6 GROUP "(:" GROUP "){7}" ELIDED_FIRST ELIDED_INSIDE ELIDED_LATE
#define UUID(version, variant)                                                                     \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"

#define URI_CHARACTER(more) "([A-Za-z0-9._~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define AUTHORITY "(" URI_CHARACTER(":") "+@)?" URI_CHARACTER("") "*(:[0-9]{1,5})?"
#define URI_PATH "(/" URI_CHARACTER(":@/") "*)?"
#define HIERARCHY "(//" AUTHORITY "|/?" URI_CHARACTER(":@") "+)" URI_PATH
#define URI_TAIL(mark) "(" mark URI_CHARACTER(":@/?") "*)?"
#define URI "[A-Za-z][A-Za-z0-9+.-]{0,31}:" HIERARCHY URI_TAIL("\\?") URI_TAIL("#")

/* With no colon in its first segment, which would end a scheme. */
#define RELATIVE_URI                                                                               \
    "(//" AUTHORITY "|/?" URI_CHARACTER("@") "+)?"                                                 \
                                             "(/(" URI_CHARACTER(":@")                             \
                                                 URI_CHARACTER(":@/") "*)?)?"
#define URI_REFERENCE URI "|" RELATIVE_URI URI_TAIL("\\?") URI_TAIL("#")
#define VARIABLE "[A-Za-z0-9_]+(\\.[A-Za-z0-9_]+)*(\\*|:[1-9][0-9]{0,2})?"
#define URI_TEMPLATE                                                                               \
    "([A-Za-z0-9._~!$&()*+,;=:@/?#-]|%" HEX HEX "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*"
#define POINTER "(/([^~/]|~[01])*)*"
#define EMAIL MAILBOX "@(" LABEL "\\.)+[A-Za-z]{2,24}"
#define HOSTNAME "(" LABEL "\\.)*" TOP_LABEL

/* Regular expressions that every dialect reads, with groups one deep. */
#define ESCAPE "\\\\[dDwWsSnrt.*+?()\\[\\]{}|^$/\\\\]"
#define CLASS "\\[\\^?(a-z|A-Z|0-9|1-9|a-f|A-F|[A-Za-z0-9_ .,:/@+*]|" ESCAPE ")+-?\\]"
#define ATOM "[^\\\\*+?()\\[\\]{}|^$]|" ESCAPE "|" CLASS
#define REPEAT "(([*+?]|\\{[0-9]{1,3},?\\}|\\{[01],[1-9][0-9]{0,2}\\})[?]?)?"
#define REGEX "([|^$]|(" ATOM "|\\((\\?:)?([|^$]|(" ATOM ")" REPEAT ")*\\))" REPEAT ")*"

/* A pattern takes only strings of the format, and an outline takes them all. A format that the
 * standard does not define has no outline, since a validator lets any string pass. */
static const struct {
    const char *name;
    const char *pattern;
    const char *outline;
    int max_length;
} TEXT_FORMATS[] = {
    {"date", DATE, "^\\s*\\d+-\\d+-\\d+\\s*$", 0},
    {"time", TIME, "^\\d+:", 0},
    {"date-time", DATE "T" TIME, "^\\d+-.*:", 0},
    {"duration", DURATION, "^[+-]?[Pp]", 0},
    {"email", EMAIL, "@", 254},
    {"idn-email", EMAIL, "@", 254},
    {"hostname", HOSTNAME, "^[^ /:@]*$", 253},
    {"idn-hostname", HOSTNAME, "^[^ /:@]*$", 253},
    {"ipv4", IPV4, "^[\\d.]+$", 0},
    {"ipv6", IPV6, ":.*:", 0},
    {"uuid", UUID(HEX, HEX), "-.*-.*-.*-", 0},
    {"uri", URI, ":", 0},
    {"iri", URI, ":", 0},
    {"uri-reference", URI_REFERENCE, "^[^ ]*$", 0},
    {"iri-reference", URI_REFERENCE, "^[^ ]*$", 0},
    {"uri-template", URI_TEMPLATE, "", 0},
    {"json-pointer", POINTER, "^(/|$)", 0},
    {"relative-json-pointer", "(0|[1-9]{1,9}0?)(#|" POINTER ")", "^\\d", 0},
    {"regex", REGEX, "", 0},
    {"uuid1", UUID("1", "[89abAB]"), NULL, 0},
    {"uuid3", UUID("3", "[89abAB]"), NULL, 0},
    {"uuid4", UUID("4", "[89abAB]"), NULL, 0},
    {"uuid5", UUID("5", "[89abAB]"), NULL, 0},
    {"ipvanyaddress", IPV4 "|" IPV6, NULL, 0},
    {"path", "[^\\0]*", NULL, 0},
    {"password", "(?s).*", NULL, 0},
    {"binary", "(?s).*", NULL, 0},
};

/* OpenAPI's and schemars'. */
static const struct {
    const char *name;
    struct number_range range;
} NUMBER_FORMATS[] = {
    {"int8", {INT8_MIN, INT8_MAX}},    {"int16", {INT16_MIN, INT16_MAX}},
    {"uint8", {0, UINT8_MAX}},         {"uint16", {0, UINT16_MAX}},
    {"uint32", {0, UINT32_MAX}},       {"uint64", {0, 0x1p64}},
    {"int32", {INT32_MIN, INT32_MAX}}, {"int64", {-0x1p63, 0x1p63}},
    {"float", {-FLT_MAX, FLT_MAX}},    {"double", {-DBL_MAX, DBL_MAX}},
};

static term any_text(struct compiler *compiler, struct count_range length) {
    static const struct character_range ALL = {0, LAST_CHARACTER};
    if (compiler->any_character == TERM_NOTHING) {
        compiler->any_character = rules_character(compiler->rules, &ALL, 1, compiler->spelling);
    }
    return schema_repeat(compiler->rules, compiler->any_character, length.min, length.max);
}

static void restrict_text(struct compiler *compiler, struct node *node, term text) {
    node->text = node->has_text ? rules_both(compiler->rules, node->text, text) : text;
    node->has_text = true;
}

term schema_any_text(struct compiler *compiler) {
    return any_text(compiler, (struct count_range){0, NO_MAXIMUM});
}

static const struct regex_options WHOLE = {0};
static const struct regex_options SEARCH = {.is_search = true};
static const struct regex_options WIDE_SEARCH = {.is_search = true, .is_widened = true};

static term read_regex(struct compiler *compiler, const cJSON *place, const char *pattern,
                       size_t n_bytes, struct regex_options options) {
    struct error cause;
    term text = TERM_NOTHING;
    options.spelling = compiler->spelling;
    if (schema_spend(compiler, PATTERN_BYTE_STEPS * n_bytes) &&
        !regex_read(compiler->rules, pattern, n_bytes, options, &text, &cause)) {
        schema_fail_with(compiler, place, &cause);
    }
    return text;
}

term schema_regex(struct compiler *compiler, const char *pattern) {
    return read_regex(compiler, compiler->root, pattern, strlen(pattern), WHOLE);
}

static term read_pattern(struct compiler *compiler, const cJSON *pattern,
                         struct regex_options options) {
    struct buffer source = {0};
    struct error cause;
    buffer_append_text(&source, "");
    if (!json_text(pattern, &source, &cause)) {
        schema_fail_with(compiler, pattern, &cause);
    }
    term text = read_regex(compiler, pattern, source.data, source.length, options);
    buffer_free(&source);
    return text;
}

void schema_read_pattern(struct compiler *compiler, struct node *node, const cJSON *pattern) {
    node->pattern = pattern;
    restrict_text(compiler, node, read_pattern(compiler, pattern, SEARCH));
}

struct key_rule schema_read_key_pattern(struct compiler *compiler, const cJSON *member) {
    struct rules *rules = compiler->rules;
    struct buffer source = {0};
    buffer_append_text(&source, "");
    json_key(member, &source);
    term sure = read_regex(compiler, member, source.data, source.length, SEARCH);
    term possible = read_regex(compiler, member, source.data, source.length, WIDE_SEARCH);
    buffer_free(&source);
    term quote = schema_literal(rules, "\"");
    return (struct key_rule){.keys = schema_enclose(rules, quote, sure, quote),
                             .possible_keys = schema_enclose(rules, quote, possible, quote)};
}

/* As the standard says, a format that it does not define and we do not know asks nothing. */
void schema_read_format(struct compiler *compiler, struct node *node, const cJSON *format) {
    const char *name;
    struct error cause;
    if (!json_string(format, &name, &cause)) {
        schema_fail_with(compiler, format, &cause);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(TEXT_FORMATS); i++) {
        if (strcmp(name, TEXT_FORMATS[i].name) == 0) {
            const char *pattern = TEXT_FORMATS[i].pattern;
            restrict_text(compiler, node, schema_regex(compiler, pattern));
            node->format_outline = TEXT_FORMATS[i].outline;
            if (TEXT_FORMATS[i].max_length > 0) {
                struct count_range length = {0, TEXT_FORMATS[i].max_length};
                restrict_text(compiler, node, any_text(compiler, length));
            }
            return;
        }
    }
    for (size_t i = 0; i < COUNT_OF(NUMBER_FORMATS); i++) {
        if (strcmp(name, NUMBER_FORMATS[i].name) == 0) {
            node->format_range = NUMBER_FORMATS[i].range;
            return;
        }
    }
}

/* The characters of `text`, and then `rest`. */
static term spell(struct compiler *compiler, const struct buffer *text, term rest) {
    schema_spend(compiler, CHARACTER_STEPS * (text->length + 1));
    const uint8_t *bytes = (const uint8_t *)text->data;
    for (size_t i = text->length; i-- > 0 && !compiler->has_failed;) {
        int32_t code;
        if (utf8proc_iterate(bytes + i, (ptrdiff_t)(text->length - i), &code) > 0) {
            struct character_range one = {(uint32_t)code, (uint32_t)code};
            term character = rules_character(compiler->rules, &one, 1, compiler->spelling);
            rest = rules_join(compiler->rules, character, rest);
        }
    }
    return rest;
}

term schema_quote(struct compiler *compiler, const struct buffer *text) {
    term quote = schema_literal(compiler->rules, "\"");
    return rules_join(compiler->rules, quote, spell(compiler, text, quote));
}

static term spell_constant(struct compiler *compiler, const cJSON *constant) {
    struct buffer text = {0};
    json_text(constant, &text, compiler->error);
    term spelled = spell(compiler, &text, TERM_EMPTY);
    buffer_free(&text);
    return spelled;
}

term schema_possible_text(struct compiler *compiler, const struct node *node) {
    if (node->limits.constant) {
        return spell_constant(compiler, node->limits.constant);
    }
    term text = node->pattern ? read_pattern(compiler, node->pattern, WIDE_SEARCH)
                              : schema_any_text(compiler);
    const char *outline = node->format_outline;
    if (outline) {
        text =
            rules_both(compiler->rules, text,
                       read_regex(compiler, node->source, outline, strlen(outline), WIDE_SEARCH));
    }
    return text;
}

term schema_string(struct compiler *compiler, const struct conjunction *conjunction,
                   const struct limits *limits) {
    struct rules *rules = compiler->rules;
    struct node all = {0};
    if (limits->constant) {
        restrict_text(compiler, &all, spell_constant(compiler, limits->constant));
    }
    for (int i = 0; i < conjunction->count; i++) {
        if (conjunction->nodes[i]->has_text) {
            restrict_text(compiler, &all, conjunction->nodes[i]->text);
        }
    }
    /* A constant's length is already known to fit. */
    struct count_range length = limits->n_characters;
    if (!all.has_text || (!limits->constant && (length.min > 0 || length.max < NO_MAXIMUM))) {
        restrict_text(compiler, &all, any_text(compiler, length));
    }
    term quote = compiler->spelling == SPELLING_JSON ? schema_literal(rules, "\"") : TERM_EMPTY;
    return schema_enclose(rules, quote, all.text, quote);
}
