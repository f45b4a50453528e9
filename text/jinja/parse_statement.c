/* Tags and the text between them. Each tag's parser starts after its name and stops before the
 * last %} that belongs to it. */
#include <string.h>

#include "text/jinja/syntax.h"

static struct node *parse_statements(struct parser *parser);

/* Goes from a tag's %} to the name of the tag that ends its body. */
static struct node *parse_body(struct parser *parser) {
    jinja_expect(parser, "%}");
    struct node *body = parse_statements(parser);
    if (!jinja_accept(parser, "{%")) {
        jinja_fail(parser->task, "the template ends inside a block");
    }
    return body;
}

static struct node *parse_capture(struct parser *parser, const char *closer) {
    bool in_loop = parser->in_loop;
    parser->in_loop = false;
    struct node *node = jinja_node(parser, NODE_CAPTURE, parse_body(parser), NULL);
    parser->in_loop = in_loop;
    jinja_expect(parser, closer);
    return node;
}

/* The filters, if any, come before the body that they apply to. */
static struct node *parse_filtered_capture(struct parser *parser, bool has_filter,
                                           const char *closer) {
    struct node *capture = jinja_node(parser, NODE_CAPTURE, NULL, NULL);
    struct node *node = capture;
    for (; has_filter; has_filter = jinja_accept(parser, "|")) {
        node = jinja_parse_filter(parser, node);
    }
    *capture = *parse_capture(parser, closer);
    return node;
}

static struct node *parse_if(struct parser *parser) {
    struct node *first = NULL;
    struct node **tail = &first;
    do {
        struct node *branch = jinja_node(parser, NODE_IF, jinja_parse_or(parser), NULL);
        branch->second = parse_body(parser);
        *tail = branch;
        tail = &branch->third;
    } while (jinja_accept(parser, "elif"));
    if (jinja_accept(parser, "else")) {
        *tail = parse_body(parser);
    }
    jinja_expect(parser, "endif");
    return first;
}

static struct node *parse_target(struct parser *parser) {
    if (jinja_accept(parser, "(")) {
        jinja_enter(parser->task);
        struct node *inner = jinja_parse_tuple(parser, parse_target);
        jinja_leave(parser->task);
        jinja_expect(parser, ")");
        return inner;
    }
    struct node *node = jinja_node(parser, NODE_NAME, NULL, NULL);
    node->name = jinja_expect_name(parser);
    if (jinja_accept(parser, ".")) {
        node = jinja_node(parser, NODE_ATTRIBUTE, node, NULL);
        node->name = jinja_expect_name(parser);
    }
    return node;
}

static struct node *parse_for(struct parser *parser) {
    struct node *each =
        jinja_node(parser, NODE_EACH, jinja_parse_tuple(parser, parse_target), NULL);
    struct node *node = jinja_node(parser, NODE_FOR, each, NULL);
    jinja_expect(parser, "in");
    each->second = jinja_parse_tuple(parser, jinja_parse_or);
    if (jinja_accept(parser, "if")) {
        each->third = jinja_parse_expression(parser);
    }
    bool in_loop = parser->in_loop;
    parser->in_loop = true;
    node->second = parse_body(parser);
    parser->in_loop = in_loop;
    if (jinja_accept(parser, "else")) {
        node->third = parse_body(parser);
    }
    jinja_expect(parser, "endfor");
    return node;
}

static struct node *parse_set(struct parser *parser) {
    struct node *node = jinja_node(parser, NODE_SET, jinja_parse_tuple(parser, parse_target), NULL);
    if (jinja_accept(parser, "=")) {
        node->second = jinja_parse_tuple(parser, jinja_parse_expression);
    } else {
        node->second = parse_filtered_capture(parser, jinja_accept(parser, "|"), "endset");
    }
    return node;
}

static struct node *parse_macro(struct parser *parser) {
    struct node *node = jinja_node(parser, NODE_MACRO, NULL, NULL);
    node->name = jinja_expect_name(parser);
    jinja_expect(parser, "(");
    for (struct node **tail = &node->first; !jinja_accept(parser, ")"); tail = &(*tail)->next) {
        if (node->first) {
            jinja_expect(parser, ",");
        }
        struct node *parameter = jinja_node(parser, NODE_KEYWORD, NULL, NULL);
        parameter->name = jinja_expect_name(parser);
        parameter->first = jinja_accept(parser, "=") ? jinja_parse_expression(parser) : NULL;
        *tail = parameter;
    }
    const struct lexeme *at = parser->at;
    node->second = parse_capture(parser, "endmacro");
    for (; at != parser->at; at = at->next) {
        if (at->next->kind == LEXEME_NAME && !jinja_spells(at->text, ".")) {
            node->uses_varargs |= jinja_spells(at->next->text, "varargs");
            node->uses_kwargs |= jinja_spells(at->next->text, "kwargs");
        }
    }
    return node;
}

static struct node *parse_tag(struct parser *parser) {
    if (jinja_accept(parser, "if")) {
        return parse_if(parser);
    }
    if (jinja_accept(parser, "for")) {
        return parse_for(parser);
    }
    if (jinja_accept(parser, "set")) {
        return parse_set(parser);
    }
    if (jinja_accept(parser, "macro")) {
        return parse_macro(parser);
    }
    if (jinja_accept(parser, "generation")) {
        return jinja_node(parser, NODE_PRINT, parse_capture(parser, "endgeneration"), NULL);
    }
    if (jinja_accept(parser, "filter")) {
        return jinja_node(parser, NODE_PRINT, parse_filtered_capture(parser, true, "endfilter"),
                          NULL);
    }
    if (parser->in_loop && jinja_accept(parser, "break")) {
        return jinja_node(parser, NODE_BREAK, NULL, NULL);
    }
    if (parser->in_loop && jinja_accept(parser, "continue")) {
        return jinja_node(parser, NODE_CONTINUE, NULL, NULL);
    }
    jinja_fail(parser->task, "the tag '%.*s' is not supported here",
               SPAN_ARGUMENTS(parser->at->text));
}

static bool sees_end_of_body(const struct parser *parser) {
    if (!jinja_sees(parser, "{%")) {
        return parser->at->kind == LEXEME_END;
    }
    struct span name = parser->at->next->text;
    return jinja_spells(name, "elif") || jinja_spells(name, "else") ||
           (name.length >= 3 && memcmp(name.data, "end", 3) == 0);
}

static struct node *parse_statement(struct parser *parser) {
    if (jinja_accept(parser, "{%")) {
        struct node *tag = parse_tag(parser);
        jinja_expect(parser, "%}");
        return tag;
    }
    struct node *node = jinja_node(parser, NODE_PRINT, NULL, NULL);
    if (jinja_accept(parser, "{{")) {
        node->first = jinja_parse_tuple(parser, jinja_parse_expression);
        jinja_expect(parser, "}}");
    } else {
        node->first = jinja_node(parser, NODE_LITERAL, NULL, NULL);
        node->first->value = jinja_string(parser->at->text);
        jinja_advance(parser);
    }
    return node;
}

static struct node *parse_statements(struct parser *parser) {
    struct node *first = NULL;
    jinja_enter(parser->task);
    for (struct node **tail = &first; !sees_end_of_body(parser); tail = &(*tail)->next) {
        *tail = parse_statement(parser);
    }
    jinja_leave(parser->task);
    return first;
}

struct node *jinja_parse(struct task *task, const struct lexeme *lexemes) {
    struct parser parser = {.task = task, .at = lexemes};
    struct node *statements = parse_statements(&parser);
    if (jinja_accept(&parser, "{%")) {
        jinja_fail(task, "'%.*s' belongs to no block", SPAN_ARGUMENTS(parser.at->text));
    }
    return statements;
}
