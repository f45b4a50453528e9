/* The lexer, the recursive-descent parser and the tree-walking evaluator. Lexemes and the syntax
 * tree live in the arena of the task that compiles the template. */
#ifndef GANNET_TEXT_JINJA_SYNTAX_H
#define GANNET_TEXT_JINJA_SYNTAX_H

#include "text/jinja/value.h"

enum lexeme_kind {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_SYMBOL, /* An operator or a bracket; also {{, }}, {% and %}. */
    LEXEME_NAME,
    LEXEME_LITERAL,
};

struct lexeme {
    enum lexeme_kind kind;
    int line;
    int column;
    struct span text;
    struct value value;
    const struct lexeme *next;
};

/* Each comment names `first`, `second` and `third`. Lists are chained through `next`. */
enum node_kind {
    NODE_LITERAL,
    NODE_NAME,
    NODE_LIST,         /* items */
    NODE_TUPLE,        /* items */
    NODE_DICT,         /* keys and values by turns */
    NODE_ATTRIBUTE,    /* object */
    NODE_ITEM,         /* object, key */
    NODE_SLICE,        /* object, three bounds */
    NODE_CALL,         /* function, arguments */
    NODE_FILTER,       /* subject, arguments */
    NODE_TEST,         /* subject, arguments */
    NODE_KEYWORD,      /* value, if any: a named argument or a macro's parameter */
    NODE_SPREAD,       /* value: *arguments */
    NODE_SPREAD_NAMED, /* value: **arguments */
    NODE_NOT,          /* operand */
    NODE_AND,          /* left, right */
    NODE_OR,           /* left, right */
    NODE_BINARY,       /* left, right */
    NODE_CHOICE,       /* condition, value, other value */
    NODE_CAPTURE,      /* statements, whose output is the value */
    NODE_PRINT,        /* expression */
    NODE_IF,           /* condition, statements, other statements */
    NODE_FOR,          /* a NODE_EACH, statements, statements for when there is no item */
    NODE_EACH,         /* target, iterable, condition */
    NODE_SET,          /* target, value */
    NODE_MACRO,        /* parameters, a NODE_CAPTURE */
    NODE_BREAK,
    NODE_CONTINUE,
};

struct node {
    enum node_kind kind;
    enum operation operation;
    int line;
    bool uses_varargs; /* of a macro, which then takes arguments that it does not declare */
    bool uses_kwargs;
    struct span name;
    struct value value;
    struct node *first;
    struct node *second;
    struct node *third;
    struct node *next;
};

struct parser {
    struct task *task;
    const struct lexeme *at;
    bool in_loop;
};

/* lexer.c. The list ends with a LEXEME_END, which is its own `next`. */
const struct lexeme *jinja_lex(struct task *task, struct span source);

/* parse_expression.c. A `word` is a name or a symbol. */
void jinja_advance(struct parser *parser);
bool jinja_sees(const struct parser *parser, const char *word);
bool jinja_accept(struct parser *parser, const char *word);
void jinja_expect(struct parser *parser, const char *word);
struct span jinja_expect_name(struct parser *parser);
struct node *jinja_node(struct parser *parser, enum node_kind kind, struct node *first,
                        struct node *second);
struct node *jinja_parse_expression(struct parser *parser);
/* An expression that stops before `if`. */
struct node *jinja_parse_or(struct parser *parser);
/* One item, or several with commas as a tuple. */
struct node *jinja_parse_tuple(struct parser *parser,
                               struct node *(*parse_item)(struct parser *parser));
struct node *jinja_parse_filter(struct parser *parser, struct node *subject);

/* parse_statement.c */
struct node *jinja_parse(struct task *task, const struct lexeme *lexemes);

/* evaluate.c */
struct span jinja_run(struct task *task, const struct node *statements, struct items variables);

#endif
