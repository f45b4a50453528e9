/* The schema compiler writes JSON. Here the outer object, and the plain arrays and objects inside
 * it, are written in the format's syntax, and the compiler is asked for each value. Any other
 * container is written as JSON, which the parser reads in every format. */
#include "text/chat/calls/argument_grammar.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "text/chat/calls/tool_types.h"
#include "text/grammar/schema/schema.h"

enum {
    MAX_DEPTH = 6, /* deeper values, as in a recursive schema, are JSON */
    VALUE_STEPS = 256,
};

/* Keywords that only the schema compiler can enforce on a container. */
static const char *const COMPLEX_KEYWORDS[] = {"$ref",
                                               "$dynamicRef",
                                               "$recursiveRef",
                                               "allOf",
                                               "anyOf",
                                               "oneOf",
                                               "not",
                                               "if",
                                               "const",
                                               "enum",
                                               "dependencies",
                                               "dependentRequired",
                                               "dependentSchemas",
                                               "patternProperties",
                                               "propertyNames",
                                               "minProperties",
                                               "maxProperties",
                                               "unevaluatedProperties",
                                               "unevaluatedItems",
                                               "prefixItems",
                                               "contains",
                                               "uniqueItems",
                                               "minItems",
                                               "maxItems",
                                               NULL};
static const char *const ANNOTATIONS[] = {"title",   "description", "default",     "examples",
                                          "$schema", "$defs",       "definitions", NULL};

struct reader {
    const struct argument_grammar *grammar;
    struct rules *rules;
    const cJSON *root;
    bool has_failed;
    struct error *error;
};

static bool is_among(const char *word, const char *const *words) {
    while (*words != NULL && strcmp(*words, word) != 0) {
        words++;
    }
    return *words != NULL;
}

static const char *find_complex_keyword(const cJSON *schema) {
    for (const cJSON *member = schema->child; member != NULL; member = member->next) {
        if (is_among(member->string, COMPLEX_KEYWORDS)) {
            return member->string;
        }
    }
    return NULL;
}

/* Its keyword of this name, if the schema asserts nothing else. */
static const cJSON *sole_keyword(const cJSON *schema, const char *keyword) {
    for (const cJSON *member = cJSON_IsObject(schema) ? schema->child : NULL; member != NULL;
         member = member->next) {
        if (strcmp(member->string, keyword) != 0 && !is_among(member->string, ANNOTATIONS)) {
            return NULL;
        }
    }
    return json_get(schema, keyword);
}

static bool has_type(const cJSON *schema, const char *type) {
    const char *own = cJSON_GetStringValue(json_get(schema, "type"));
    return own != NULL && strcmp(own, type) == 0;
}

static bool is_tagged(const struct argument_syntax *syntax) {
    return syntax->quote[0] == '\0';
}

/* ---- Markup ---- */

static term member(const struct argument_grammar *grammar, term key, term value) {
    struct rules *rules = grammar->rules;
    return markup_enclose(rules,
                          markup_enclose(rules, grammar->before_key, key, grammar->after_key),
                          value, grammar->after_value);
}

static term list(const struct argument_grammar *grammar, term open, term item, term close) {
    struct rules *rules = grammar->rules;
    term items = markup_optional(rules, markup_series(rules, item, grammar->separator));
    return markup_enclose(rules, open, items, close);
}

static term array_of(const struct argument_grammar *grammar, term item) {
    term open = markup_bytes(grammar->rules, "[");
    return list(grammar, open, item, markup_bytes(grammar->rules, "]"));
}

static term either_word(struct rules *rules, term others, const char *word) {
    return rules_either(rules, others, markup_bytes(rules, word));
}

static void build_any_value(struct argument_grammar *grammar) {
    struct rules *rules = grammar->rules;
    const struct argument_syntax *syntax = grammar->syntax;
    term value = markup_enclose(rules, grammar->quote, grammar->string, grammar->quote);
    grammar->any_value = is_tagged(syntax) ? value : rules_declare(rules);
    grammar->any_arguments =
        list(grammar, grammar->open, member(grammar, grammar->any_key, grammar->any_value),
             grammar->close);
    if (is_tagged(syntax)) {
        return;
    }
    cJSON *scalars = cJSON_Parse("{\"type\": [\"string\", \"number\", \"boolean\", \"null\"]}");
    term scalar = TERM_NOTHING;
    struct error unused; /* only full rules can fail this, and grammar_new reports those */
    schema_read(rules, scalars, &scalar, &unused);
    cJSON_Delete(scalars);
    if (syntax->has_python_words) {
        scalar = either_word(rules, either_word(rules, either_word(rules, scalar, "True"), "False"),
                             "None");
    }
    term object = syntax->nests_objects ? grammar->any_arguments : schema_any_object(rules);
    term container = rules_either(rules, object, array_of(grammar, grammar->any_value));
    rules_define(rules, grammar->any_value,
                 rules_either(rules, rules_either(rules, value, scalar), container));
}

struct argument_grammar argument_grammar_new(struct rules *rules, const struct tokenizer *tokenizer,
                                             const struct argument_syntax *syntax) {
    static const struct character_range KEY_CHARACTERS[] = {{'a', 'z'},
                                                            {'A', 'Z'},
                                                            {'0', '9'},
                                                            {'_', '_'},
                                                            {'-', '.'},
                                                            {'$', '$'},
                                                            {0xC0, LAST_CHARACTER}};
    struct argument_grammar grammar = {.rules = rules, .syntax = syntax};
    if (syntax == NULL) {
        grammar.any_arguments = schema_any_object(rules);
        return grammar;
    }
    grammar.open = markup_tokens(rules, tokenizer, syntax->open);
    grammar.before_key = markup_tokens(rules, tokenizer, syntax->before_key);
    grammar.after_key = markup_tokens(rules, tokenizer, syntax->after_key);
    grammar.after_value = markup_tokens(rules, tokenizer, syntax->after_value);
    grammar.separator = markup_tokens(rules, tokenizer, syntax->separator);
    grammar.close = markup_tokens(rules, tokenizer, syntax->close);
    grammar.quote = markup_tokens(rules, tokenizer, syntax->quote);
    term banned = TERM_NOTHING;
    for (const char *const *text = syntax->not_in_string; *text != NULL; text++) {
        banned = either_word(rules, banned, *text);
    }
    grammar.string = markup_text_without(rules, banned);
    term character =
        rules_character(rules, KEY_CHARACTERS, COUNT_OF(KEY_CHARACTERS), SPELLING_PLAIN);
    grammar.any_key = rules_repeat(rules, character, 1, REPEAT_UNBOUNDED);
    build_any_value(&grammar);
    return grammar;
}

/* ---- Values ---- */

static term read_part(struct reader *reader, const cJSON *schema, enum schema_form form) {
    term part = TERM_NOTHING;
    reader->has_failed =
        reader->has_failed ||
        !schema_read_part(reader->rules, reader->root, schema, form, &part, reader->error);
    return part;
}

/* Without quotes, the parser would take a string that begins so for a value of another type. */
static term remove_lookalikes(struct reader *reader, const cJSON *schema, term string) {
    struct rules *rules = reader->rules;
    unsigned types = value_types_of_schema(reader->root, schema);
    if (types == VALUE_TYPE_ANY || string == TERM_NOTHING) {
        return string;
    }
    static const struct character_range NUMERIC[] = {
        {'0', '9'}, {'-', '.'}, {'+', '+'}, {'e', 'e'}, {'E', 'E'}};
    static const struct character_range SPACES[] = {{'\t', '\r'}, {' ', ' '}};
    term space =
        rules_repeat(rules, rules_character(rules, SPACES, COUNT_OF(SPACES), SPELLING_PLAIN), 0,
                     REPEAT_UNBOUNDED);
    term alike = TERM_NOTHING;
    if (types & VALUE_TYPE_NUMBER) {
        term character = rules_character(rules, NUMERIC, COUNT_OF(NUMERIC), SPELLING_PLAIN);
        term start = rules_character(rules, NUMERIC, 2, SPELLING_PLAIN);
        alike = markup_enclose(rules, start, rules_repeat(rules, character, 0, REPEAT_UNBOUNDED),
                               space);
    }
    term bracket = types & VALUE_TYPE_ARRAY ? markup_bytes(rules, "[") : TERM_NOTHING;
    bracket = types & VALUE_TYPE_OBJECT ? either_word(rules, bracket, "{") : bracket;
    alike = rules_either(rules, alike, rules_join(rules, bracket, markup_any_text(rules)));
    return rules_except(rules, string, rules_join(rules, space, alike));
}

static term read_leaf(struct reader *reader, const cJSON *schema) {
    const struct argument_grammar *grammar = reader->grammar;
    const struct argument_syntax *syntax = grammar->syntax;
    struct rules *rules = reader->rules;
    term string = rules_both(rules, read_part(reader, schema, SCHEMA_RAW_STRING), grammar->string);
    string = is_tagged(syntax) ? remove_lookalikes(reader, schema, string) : string;
    term json =
        read_part(reader, schema, syntax->has_json_strings ? SCHEMA_JSON : SCHEMA_JSON_BUT_STRINGS);
    if (syntax->has_python_words && sole_keyword(schema, "type") != NULL) {
        if (has_type(schema, "boolean")) {
            json = either_word(rules, either_word(rules, json, "True"), "False");
        } else if (has_type(schema, "null")) {
            json = either_word(rules, json, "None");
        }
    }
    return rules_either(rules, json, markup_enclose(rules, grammar->quote, string, grammar->quote));
}

static term read_object(struct reader *reader, const cJSON *schema, int depth);

static term read_value(struct reader *reader, const cJSON *schema, int depth) {
    const struct argument_syntax *syntax = reader->grammar->syntax;
    if (schema == NULL || cJSON_IsTrue(schema) || (cJSON_IsObject(schema) && !schema->child)) {
        return reader->grammar->any_value;
    }
    if (reader->has_failed || !rules_spend(reader->rules, VALUE_STEPS)) {
        return TERM_NOTHING;
    }
    if (is_tagged(syntax) || depth >= MAX_DEPTH || !cJSON_IsObject(schema) ||
        json_get(schema, "$id")) {
        return read_leaf(reader, schema);
    }
    const cJSON *target = tool_schema_target(reader->root, schema);
    if (target != NULL && sole_keyword(schema, "$ref") != NULL) {
        return read_value(reader, target, depth + 1);
    }
    const cJSON *choices = sole_keyword(schema, "anyOf");
    if (cJSON_IsArray(choices)) {
        term any = TERM_NOTHING;
        for (const cJSON *choice = choices->child; choice != NULL; choice = choice->next) {
            any = rules_either(reader->rules, any, read_value(reader, choice, depth + 1));
        }
        return any;
    }
    const cJSON *items = json_get(schema, "items");
    bool is_plain = find_complex_keyword(schema) == NULL;
    if (is_plain && syntax->nests_arrays && has_type(schema, "array") && !cJSON_IsArray(items)) {
        return array_of(reader->grammar, read_value(reader, items, depth + 1));
    }
    if (is_plain && syntax->nests_objects && has_type(schema, "object")) {
        return read_object(reader, schema, depth + 1);
    }
    return read_leaf(reader, schema);
}

/* ---- Objects ---- */

struct property {
    const char *name;
    const cJSON *schema;
    bool is_required;
};

static int compare_names(const void *left, const void *right) {
    return strcasecmp(((const struct property *)left)->name,
                      ((const struct property *)right)->name);
}

static struct property *find_or_add(struct property *properties, size_t *count, const char *name) {
    size_t at = 0;
    while (at < *count && strcmp(properties[at].name, name) != 0) {
        at++;
    }
    *count += at == *count;
    properties[at].name = name;
    return &properties[at];
}

static struct property *list_properties(struct reader *reader, const cJSON *schema, size_t *count) {
    const cJSON *listed = json_get(schema, "properties");
    const cJSON *required = json_get(schema, "required");
    struct property *properties =
        memory_new((size_t)cJSON_GetArraySize(listed) + (size_t)cJSON_GetArraySize(required),
                   sizeof *properties);
    for (const cJSON *item = cJSON_IsObject(listed) ? listed->child : NULL;
         item != NULL && rules_spend(reader->rules, *count); item = item->next) {
        find_or_add(properties, count, item->string)->schema = item;
    }
    for (const cJSON *item = cJSON_IsArray(required) ? required->child : NULL;
         item != NULL && cJSON_IsString(item) && rules_spend(reader->rules, *count);
         item = item->next) {
        struct property *property = find_or_add(properties, count, item->valuestring);
        property->is_required = true;
        property->schema =
            property->schema ? property->schema : json_get(schema, "additionalProperties");
    }
    if (reader->grammar->syntax->sorts_keys) {
        qsort(properties, *count, sizeof *properties, compare_names);
    }
    return properties;
}

static term spell_key(struct reader *reader, const char *name) {
    bool has_tags = is_tagged(reader->grammar->syntax);
    if (has_tags && strpbrk(name, "<>\xFF") != NULL && !reader->has_failed) {
        reader->has_failed =
            !error_set(reader->error, "this model cannot write the name \"%.64s\"", name);
    }
    bool is_bare =
        has_tags || (name[0] != '\0' && strpbrk(name, "()[]{}<,:='\" \t\n\v\f\r") == NULL);
    return is_bare ? markup_bytes(reader->rules, name)
                   : markup_json_string(reader->rules, name, strlen(name));
}

/* The properties that it names, once each and in order; if it names none, any. */
static term read_object(struct reader *reader, const cJSON *schema, int depth) {
    const struct argument_grammar *grammar = reader->grammar;
    struct rules *rules = reader->rules;
    size_t count = 0;
    struct property *properties = list_properties(reader, schema, &count);
    term first = TERM_EMPTY; /* the rest of the object, where nothing is written yet */
    term later = TERM_EMPTY;
    const cJSON *others = json_get(schema, "additionalProperties");
    if (count == 0 && (others != NULL || json_get(schema, "properties") == NULL)) {
        term other = member(grammar, grammar->any_key, read_value(reader, others, depth));
        first = list(grammar, TERM_EMPTY, other, TERM_EMPTY);
    }
    for (size_t i = count; i-- > 0;) {
        term key = spell_key(reader, properties[i].name);
        term text = member(grammar, key, read_value(reader, properties[i].schema, depth));
        term written = rules_join(rules, text, later);
        term separated = rules_join(rules, grammar->separator, text);
        bool is_required = properties[i].is_required;
        first = is_required ? written : rules_either(rules, written, first);
        later =
            rules_join(rules, is_required ? separated : markup_optional(rules, separated), later);
    }
    free(properties);
    return markup_enclose(rules, grammar->open, first, grammar->close);
}

static bool read_in_syntax(const struct argument_grammar *grammar, const cJSON *parameters,
                           term *out, struct error *error) {
    const cJSON *target = tool_schema_target(parameters, parameters);
    const cJSON *schema =
        cJSON_IsObject(target) && sole_keyword(parameters, "$ref") ? target : parameters;
    const char *keyword = find_complex_keyword(schema);
    if (keyword != NULL) {
        return error_set(error,
                         "\"%s\" cannot be enforced at the top level, because this model writes "
                         "each argument apart",
                         keyword);
    }
    struct reader reader = {grammar, grammar->rules, parameters, false, error};
    *out = read_object(&reader, schema, 0);
    return !reader.has_failed;
}

bool argument_grammar_read(const struct argument_grammar *grammar, const cJSON *parameters,
                           term *out, struct error *error) {
    struct rules *rules = grammar->rules;
    if (parameters == NULL) {
        *out = grammar->syntax ? rules_join(rules, grammar->open, grammar->close)
                               : markup_bytes(rules, "{}");
        return true;
    }
    bool says_object = has_type(parameters, "object");
    if (!says_object && (json_get(parameters, "type") != NULL || !cJSON_IsObject(parameters))) {
        return error_set(error, "must be a schema whose type is \"object\"");
    }
    /* Arguments are an object, whether or not the schema says so. In another syntax, compiling the
     * JSON only checks the schema. */
    cJSON *typed = says_object ? NULL : cJSON_Duplicate(parameters, true);
    REQUIRE(says_object || cJSON_AddStringToObject(typed, "type", "object") != NULL);
    bool ok = schema_read(rules, says_object ? parameters : typed, out, error) &&
              (grammar->syntax == NULL || read_in_syntax(grammar, parameters, out, error));
    cJSON_Delete(typed);
    return ok;
}
