/* Free text is any that has no marker of a call in it, so a model that begins a call is held to
 * one that is allowed: what XGrammar calls structural tags, and llama.cpp a lazy grammar. */
#include "text/chat/chat_grammar.h"

#include <string.h>

#include "text/chat/calls/argument_grammar.h"

enum {
    /* Enough for the blank line that models leave; more would let one stall. */
    MAX_SPACES_AFTER_REASONING = 2
};

struct builder {
    struct rules *rules;
    const struct tokenizer *tokenizer;
    struct chat_format format;
    const struct tool_use *use;
    bool is_free; /* of the content */
};

static bool is_strict(const cJSON *tool) {
    return cJSON_IsTrue(json_get(tool_function(tool), "strict"));
}

bool chat_grammar_is_needed(const struct tool_use *use) {
    if (use->choice != TOOL_CHOICE_AUTO) {
        return use->tools != NULL;
    }
    bool is_needed = use->restricts_calls;
    const cJSON *tool;
    cJSON_ArrayForEach(tool, use->callable) {
        is_needed |= is_strict(tool);
    }
    return is_needed;
}

static term tokens(const struct builder *builder, const char *text) {
    return markup_tokens(builder->rules, builder->tokenizer, text);
}

/* ---- Calls ---- */

/* Around JSON, white space means nothing. */
static term call_markup(const struct builder *builder, const char *text) {
    return builder->format.tools->spelling.quotes_name
               ? markup_loose_tokens(builder->rules, builder->tokenizer, text)
               : tokens(builder, text);
}

static bool read_call(const struct builder *builder, const struct argument_grammar *grammar,
                      const cJSON *tool, term after_name, term *out, struct error *error) {
    struct rules *rules = builder->rules;
    bool quotes_name = builder->format.tools->spelling.quotes_name;
    const char *name = "";
    if (!json_string(json_get(tool_function(tool), "name"), &name, error)) {
        return false;
    }
    if (!quotes_name && strpbrk(name, TOOL_NAME_BRACKETS "` \t\n\v\f\r") != NULL) {
        return error_set(error, "this model cannot write a name with a space or a bracket in it");
    }
    term arguments = grammar->any_arguments;
    const cJSON *parameters = json_get(tool_function(tool), "parameters");
    if ((!builder->is_free || is_strict(tool)) &&
        !argument_grammar_read(grammar, parameters, &arguments, error)) {
        return error_prefix(error, "parameters");
    }
    term spelled =
        quotes_name ? markup_json_string(rules, name, strlen(name)) : markup_bytes(rules, name);
    *out = markup_enclose(rules, spelled, after_name, arguments);
    return true;
}

static bool allows_many(const struct builder *builder) {
    return builder->use->allows_many_calls && builder->format.tools->spelling.separator != NULL;
}

static bool read_calls(const struct builder *builder, term *out, struct error *error) {
    struct rules *rules = builder->rules;
    const struct call_spelling *spelling = &builder->format.tools->spelling;
    struct argument_grammar grammar =
        argument_grammar_new(rules, builder->tokenizer, spelling->arguments);
    term after_name = call_markup(builder, spelling->after_name);
    term any = TERM_NOTHING;
    const cJSON *tool;
    cJSON_ArrayForEach(tool, builder->use->callable) {
        term call = TERM_NOTHING;
        if (!read_call(builder, &grammar, tool, after_name, &call, error)) {
            error_blame(error, "tools");
            return error_prefix(error, "tool \"%.64s\"", tool_name(tool));
        }
        any = rules_either(rules, any, call);
    }
    term calls = markup_enclose(rules, call_markup(builder, spelling->before_name), any,
                                call_markup(builder, spelling->after_arguments));
    /* Calls that stand alone repeat with the free text between them. */
    if (allows_many(builder) && (!builder->is_free || spelling->closing != NULL)) {
        calls = markup_series(rules, calls, call_markup(builder, spelling->separator));
    }
    term opening = tokens(builder, spelling->openings[0]);
    for (int i = 1; i < MAX_OPENINGS && spelling->openings[i] != NULL; i++) {
        opening = rules_either(rules, opening, tokens(builder, spelling->openings[i]));
    }
    *out = markup_enclose(rules, opening, calls, tokens(builder, spelling->closing));
    return true;
}

/* ---- Text ---- */

/* A call with no marker shows itself by "name": and the name of a tool. */
static term bare_call_sign(const struct builder *builder) {
    static const struct character_range SPACES[] = {{'\t', '\r'}, {' ', ' '}};
    struct rules *rules = builder->rules;
    term names = TERM_NOTHING;
    const cJSON *tool;
    cJSON_ArrayForEach(tool, builder->use->tools) {
        const char *name = tool_name(tool);
        names = rules_either(rules, names, markup_json_string(rules, name, strlen(name)));
    }
    term space =
        rules_repeat(rules, rules_character(rules, SPACES, 2, SPELLING_PLAIN), 0, REPEAT_UNBOUNDED);
    term colon = markup_enclose(rules, space, markup_bytes(rules, ":"), space);
    return markup_enclose(rules, markup_bytes(rules, "\"name\""), colon, names);
}

static term free_text(const struct builder *builder) {
    const struct parse_state *states = builder->format.tools->states;
    term banned = TERM_NOTHING;
    for (int state = STATE_CONTENT; state <= STATE_START; state++) {
        const struct edge *edges = states[state].edges;
        for (int i = 0; i < MAX_EDGES && edges[i].marker != NULL; i++) {
            term sign = states[edges[i].to].reading == READ_BARE_CALL
                            ? bare_call_sign(builder)
                            : markup_bytes(builder->rules, edges[i].marker);
            banned = rules_either(builder->rules, banned, sign);
        }
    }
    return markup_text_without(builder->rules, banned);
}

static term free_text_and_calls(const struct builder *builder, term calls) {
    struct rules *rules = builder->rules;
    term text = free_text(builder);
    if (!allows_many(builder)) {
        return rules_join(rules, text, markup_optional(rules, calls));
    }
    return markup_series(rules, text, calls);
}

static term after_reasoning(const struct builder *builder, term answer, bool may_stay_open) {
    struct rules *rules = builder->rules;
    const struct reasoning_markers *markers = builder->format.markers;
    term space = rules_either(rules, markup_bytes(rules, "\n"), markup_bytes(rules, " "));
    term gap = markers->after_close != NULL
                   ? tokens(builder, markers->after_close)
                   : rules_repeat(rules, space, 0, MAX_SPACES_AFTER_REASONING);
    term text = markup_text_without(rules, markup_bytes(rules, markers->close));
    term reasoning = markup_enclose(rules, text, tokens(builder, markers->close), gap);
    reasoning = may_stay_open ? markup_optional(rules, reasoning) : reasoning;
    if (builder->format.reasoning == REASONING_POSSIBLE) {
        reasoning =
            markup_optional(rules, rules_join(rules, tokens(builder, markers->open), reasoning));
    }
    return rules_join(rules, reasoning, answer);
}

bool chat_grammar_build(struct chat_format format, const struct tool_use *use, const term *content,
                        struct rules *rules, const struct tokenizer *tokenizer, term *out,
                        struct error *error) {
    bool is_required = use->choice == TOOL_CHOICE_REQUIRED;
    struct builder builder = {rules, tokenizer, format, use, content == NULL && !is_required};
    term calls = TERM_NOTHING;
    if (use->choice != TOOL_CHOICE_NONE && !read_calls(&builder, &calls, error)) {
        return false;
    }
    bool reasons = format.reasoning != REASONING_NONE;
    const char *header = reasons ? format.markers->before_content : NULL;
    /* Where content is a message of its own, a call cannot stand inside it. */
    bool mingles = builder.is_free && header == NULL;
    if (mingles) {
        *out = free_text_and_calls(&builder, calls);
    } else {
        term text = is_required ? TERM_NOTHING : content != NULL ? *content : free_text(&builder);
        *out = rules_either(rules, rules_join(rules, tokens(&builder, header), text), calls);
    }
    *out = reasons ? after_reasoning(&builder, *out, mingles) : *out;
    return true;
}
