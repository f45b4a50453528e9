/* Expressions, by recursive descent with Jinja's precedence. */
#include "base/memory.h"
#include "text/jinja/syntax.h"

enum level {
    LEVEL_COMPARE,
    LEVEL_SUM,
    LEVEL_JOIN,
    LEVEL_PRODUCT,
    LEVEL_POWER,
    LEVEL_UNARY
};

static const struct {
    const char *word;
    enum level level;
    enum operation operation;
} OPERATORS[] = {
    {"==", LEVEL_COMPARE, OPERATION_EQUAL},  {"!=", LEVEL_COMPARE, OPERATION_UNEQUAL},
    {"<", LEVEL_COMPARE, OPERATION_LESS},    {"<=", LEVEL_COMPARE, OPERATION_AT_MOST},
    {">", LEVEL_COMPARE, OPERATION_GREATER}, {">=", LEVEL_COMPARE, OPERATION_AT_LEAST},
    {"in", LEVEL_COMPARE, OPERATION_IN},     {"not", LEVEL_COMPARE, OPERATION_NOT_IN},
    {"+", LEVEL_SUM, OPERATION_ADD},         {"-", LEVEL_SUM, OPERATION_SUBTRACT},
    {"~", LEVEL_JOIN, OPERATION_JOIN},       {"*", LEVEL_PRODUCT, OPERATION_MULTIPLY},
    {"/", LEVEL_PRODUCT, OPERATION_DIVIDE},  {"//", LEVEL_PRODUCT, OPERATION_FLOOR_DIVIDE},
    {"%", LEVEL_PRODUCT, OPERATION_MODULO},  {"**", LEVEL_POWER, OPERATION_POWER},
};

void jinja_advance(struct parser *parser) {
    parser->at = parser->at->next;
    parser->task->line = parser->at->line;
    parser->task->column = parser->at->column;
}

bool jinja_sees(const struct parser *parser, const char *word) {
    return (parser->at->kind == LEXEME_NAME || parser->at->kind == LEXEME_SYMBOL) &&
           jinja_spells(parser->at->text, word);
}

bool jinja_accept(struct parser *parser, const char *word) {
    if (!jinja_sees(parser, word)) {
        return false;
    }
    jinja_advance(parser);
    return true;
}

void jinja_expect(struct parser *parser, const char *word) {
    if (!jinja_accept(parser, word)) {
        jinja_fail(parser->task, "expected '%s', not '%.*s'", word,
                   SPAN_ARGUMENTS(parser->at->text));
    }
}

struct span jinja_expect_name(struct parser *parser) {
    struct span name = parser->at->text;
    if (parser->at->kind != LEXEME_NAME) {
        jinja_fail(parser->task, "unexpected '%.*s'", SPAN_ARGUMENTS(name));
    }
    jinja_advance(parser);
    return name;
}

struct node *jinja_node(struct parser *parser, enum node_kind kind, struct node *first,
                        struct node *second) {
    struct node *node = jinja_allocate(parser->task, sizeof *node);
    *node = (struct node){.kind = kind, .line = parser->at->line, .first = first, .second = second};
    return node;
}

static struct node *literal(struct parser *parser, struct value value) {
    struct node *node = jinja_node(parser, NODE_LITERAL, NULL, NULL);
    node->value = value;
    return node;
}

static struct node *parse_argument(struct parser *parser) {
    if (jinja_accept(parser, "**")) {
        return jinja_node(parser, NODE_SPREAD_NAMED, jinja_parse_expression(parser), NULL);
    }
    if (jinja_accept(parser, "*")) {
        return jinja_node(parser, NODE_SPREAD, jinja_parse_expression(parser), NULL);
    }
    if (parser->at->kind != LEXEME_NAME || !jinja_spells(parser->at->next->text, "=")) {
        return jinja_parse_expression(parser);
    }
    struct node *node = jinja_node(parser, NODE_KEYWORD, NULL, NULL);
    node->name = jinja_expect_name(parser);
    jinja_advance(parser);
    node->first = jinja_parse_expression(parser);
    return node;
}

static struct node *parse_member(struct parser *parser) {
    struct node *key = jinja_parse_expression(parser);
    jinja_expect(parser, ":");
    key->next = jinja_parse_expression(parser);
    return key;
}

static struct node *parse_items(struct parser *parser,
                                struct node *(*parse_item)(struct parser *parser),
                                const char *closer) {
    struct node *first = NULL;
    struct node **tail = &first;
    while (!jinja_sees(parser, closer)) {
        *tail = parse_item(parser);
        while (*tail) {
            tail = &(*tail)->next;
        }
        if (!jinja_accept(parser, ",")) {
            break;
        }
    }
    jinja_expect(parser, closer);
    return first;
}

struct node *jinja_parse_tuple(struct parser *parser,
                               struct node *(*parse_item)(struct parser *parser)) {
    struct node *first = parse_item(parser);
    if (!jinja_sees(parser, ",")) {
        return first;
    }
    for (struct node *last = first; jinja_accept(parser, ",") && !jinja_sees(parser, ")");
         last = last->next) {
        last->next = parse_item(parser);
    }
    return jinja_node(parser, NODE_TUPLE, first, NULL);
}

static struct node *parse_literal(struct parser *parser) {
    struct value value = parser->at->value;
    jinja_advance(parser);
    while (value.kind == VALUE_STRING && parser->at->value.kind == VALUE_STRING) {
        value = jinja_operate(parser->task, OPERATION_ADD, value, parser->at->value);
        jinja_advance(parser);
    }
    return literal(parser, value);
}

static struct node *parse_primary(struct parser *parser) {
    if (parser->at->kind == LEXEME_LITERAL) {
        return parse_literal(parser);
    }
    if (jinja_accept(parser, "(")) {
        struct node *inner = jinja_sees(parser, ")")
                                 ? jinja_node(parser, NODE_TUPLE, NULL, NULL)
                                 : jinja_parse_tuple(parser, jinja_parse_expression);
        jinja_expect(parser, ")");
        return inner;
    }
    if (jinja_accept(parser, "[")) {
        return jinja_node(parser, NODE_LIST, parse_items(parser, jinja_parse_expression, "]"),
                          NULL);
    }
    if (jinja_accept(parser, "{")) {
        return jinja_node(parser, NODE_DICT, parse_items(parser, parse_member, "}"), NULL);
    }
    if (jinja_accept(parser, "true") || jinja_accept(parser, "True")) {
        return literal(parser, jinja_bool(true));
    }
    if (jinja_accept(parser, "false") || jinja_accept(parser, "False")) {
        return literal(parser, jinja_bool(false));
    }
    if (jinja_accept(parser, "none") || jinja_accept(parser, "None")) {
        return literal(parser, (struct value){.kind = VALUE_NONE});
    }
    struct node *node = jinja_node(parser, NODE_NAME, NULL, NULL);
    node->name = jinja_expect_name(parser);
    return node;
}

static struct node *parse_bound(struct parser *parser) {
    bool omitted = jinja_sees(parser, ":") || jinja_sees(parser, "]");
    return omitted ? literal(parser, (struct value){.kind = VALUE_NONE})
                   : jinja_parse_expression(parser);
}

static struct node *parse_subscript(struct parser *parser, struct node *object) {
    struct node *key =
        jinja_sees(parser, ":") ? parse_bound(parser) : jinja_parse_expression(parser);
    struct node *node = jinja_node(parser, NODE_ITEM, object, key);
    if (jinja_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        key->next = parse_bound(parser);
        jinja_accept(parser, ":");
        key->next->next = parse_bound(parser);
    }
    jinja_expect(parser, "]");
    return node;
}

static struct node *parse_postfix(struct parser *parser, struct node *node) {
    for (;;) {
        if (jinja_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (jinja_accept(parser, "(")) {
            node = jinja_node(parser, NODE_CALL, node, parse_items(parser, parse_argument, ")"));
        } else if (!jinja_accept(parser, ".")) {
            return node;
        } else if (parser->at->value.kind == VALUE_INT) {
            node = jinja_node(parser, NODE_ITEM, node, parse_literal(parser));
        } else {
            node = jinja_node(parser, NODE_ATTRIBUTE, node, NULL);
            node->name = jinja_expect_name(parser);
        }
    }
}

struct node *jinja_parse_filter(struct parser *parser, struct node *subject) {
    struct node *node = jinja_node(parser, NODE_FILTER, subject, NULL);
    node->name = jinja_expect_name(parser);
    if (jinja_accept(parser, "(")) {
        node->second = parse_items(parser, parse_argument, ")");
    }
    return node;
}

static struct node *parse_test(struct parser *parser, struct node *subject) {
    bool negated = jinja_accept(parser, "not");
    bool has_brackets = jinja_spells(parser->at->next->text, "(");
    struct node *node = jinja_parse_filter(parser, subject);
    node->kind = NODE_TEST;
    bool sees_name = parser->at->kind == LEXEME_NAME && !jinja_sees(parser, "else") &&
                     !jinja_sees(parser, "or") && !jinja_sees(parser, "and");
    if (!has_brackets && (sees_name || parser->at->kind == LEXEME_LITERAL ||
                          jinja_sees(parser, "[") || jinja_sees(parser, "{"))) {
        node->second = parse_postfix(parser, parse_primary(parser));
    }
    return negated ? jinja_node(parser, NODE_NOT, node, NULL) : node;
}

static struct node *parse_signed(struct parser *parser) {
    bool negative = jinja_accept(parser, "-");
    if (!negative && !jinja_accept(parser, "+")) {
        return parse_postfix(parser, parse_primary(parser));
    }
    jinja_enter(parser->task);
    struct node *node =
        jinja_node(parser, NODE_BINARY, literal(parser, jinja_int(0)), parse_signed(parser));
    node->operation = negative ? OPERATION_SUBTRACT : OPERATION_ADD;
    jinja_leave(parser->task);
    return node;
}

static struct node *parse_unary(struct parser *parser) {
    struct node *node = parse_signed(parser);
    for (;;) {
        if (jinja_accept(parser, "|")) {
            node = jinja_parse_filter(parser, node);
        } else if (jinja_accept(parser, "is")) {
            node = parse_test(parser, node);
        } else {
            return node;
        }
    }
}

static bool accept_operator(struct parser *parser, enum level level, enum operation *operation) {
    for (size_t i = 0; i < COUNT_OF(OPERATORS); i++) {
        if (OPERATORS[i].level == level && jinja_accept(parser, OPERATORS[i].word)) {
            *operation = OPERATORS[i].operation;
            if (*operation == OPERATION_NOT_IN) {
                jinja_expect(parser, "in");
            }
            return true;
        }
    }
    return false;
}

static struct node *parse_binary(struct parser *parser, enum level level) {
    if (level == LEVEL_UNARY) {
        return parse_unary(parser);
    }
    struct node *node = parse_binary(parser, level + 1);
    struct node *previous = NULL;
    enum operation operation = OPERATION_ADD;
    while (accept_operator(parser, level, &operation)) {
        struct node *right = parse_binary(parser, level + 1);
        /* a < b < c means a < b and b < c. */
        bool chained = level == LEVEL_COMPARE && previous;
        struct node *binary = jinja_node(parser, NODE_BINARY, chained ? previous : node, right);
        binary->operation = operation;
        node = chained ? jinja_node(parser, NODE_AND, node, binary) : binary;
        previous = right;
    }
    return node;
}

static struct node *parse_not(struct parser *parser) {
    jinja_enter(parser->task);
    struct node *node = jinja_accept(parser, "not")
                            ? jinja_node(parser, NODE_NOT, parse_not(parser), NULL)
                            : parse_binary(parser, LEVEL_COMPARE);
    jinja_leave(parser->task);
    return node;
}

static struct node *parse_and(struct parser *parser) {
    struct node *node = parse_not(parser);
    while (jinja_accept(parser, "and")) {
        node = jinja_node(parser, NODE_AND, node, parse_not(parser));
    }
    return node;
}

struct node *jinja_parse_or(struct parser *parser) {
    struct node *node = parse_and(parser);
    while (jinja_accept(parser, "or")) {
        node = jinja_node(parser, NODE_OR, node, parse_and(parser));
    }
    return node;
}

struct node *jinja_parse_expression(struct parser *parser) {
    jinja_enter(parser->task);
    struct node *node = jinja_parse_or(parser);
    while (jinja_accept(parser, "if")) {
        node = jinja_node(parser, NODE_CHOICE, jinja_parse_or(parser), node);
        node->third = jinja_accept(parser, "else")
                          ? jinja_parse_expression(parser)
                          : literal(parser, jinja_undefined(jinja_span("else")));
    }
    jinja_leave(parser->task);
    return node;
}
