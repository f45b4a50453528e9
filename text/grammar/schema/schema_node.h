/* What the schema_*.c files share. A schema is first read into nodes, in which `$ref` and `allOf`
 * are edges that must all hold, and `anyOf`, `oneOf` and `enum` are choices. Terms are then built
 * for conjunctions of nodes, so a keyword beside any of these holds in each branch. A
 * negation is a choice too, among the ways to fail a node; `oneOf` and `if` are built on it.
 *
 * Nodes say exactly what the schema does, because proofs about `oneOf` rest on them. Terms may
 * leave out valid texts, and never hold an invalid one. */
#ifndef GANNET_TEXT_GRAMMAR_SCHEMA_SCHEMA_NODE_H
#define GANNET_TEXT_GRAMMAR_SCHEMA_SCHEMA_NODE_H

#include <limits.h>

#include "base/json.h"
#include "text/grammar/rules.h"

enum {
    TYPE_NULL = 1 << 0,
    TYPE_FALSE = 1 << 1,
    TYPE_TRUE = 1 << 2,
    TYPE_INTEGER = 1 << 3,
    TYPE_FRACTION = 1 << 4,
    TYPE_STRING = 1 << 5,
    TYPE_ARRAY = 1 << 6,
    TYPE_OBJECT = 1 << 7,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = (1 << 8) - 1,

    MAX_CONJUNCTION = 64,
    NO_MAXIMUM = INT_MAX,
};

/* From here on, doubles skip integers. */
#define SCHEMA_LEAST_INEXACT 0x1p53

/* Both include their ends. */
struct count_range {
    int min;
    int max;
};

struct number_range {
    double min;
    double max;
};

/* The keywords that merge into one of their kind. */
struct limits {
    unsigned types;
    const cJSON *constant; /* a string or a number, or NULL */
    struct number_range value;
    struct count_range n_characters;
    struct count_range n_items;
    struct count_range n_members;
};

struct nodes {
    struct node **items;
    size_t count;
    size_t capacity;
};

struct property {
    const char *name;   /* as the tree holds it: only for comparing */
    term key;           /* with its quotes */
    struct node *value; /* NULL in a list of required names */
};

struct properties {
    struct property *items;
    size_t count;
    size_t capacity;
};

/* What is asked of the values under some keys, which have their quotes. */
struct key_rule {
    term keys;
    term possible_keys; /* with those that match a pattern in one dialect only */
    struct node *value;
};

struct key_rules {
    struct key_rule *items;
    size_t count;
    size_t capacity;
};

/* digits * 10^exponent */
struct divisor {
    int digits; /* 0 for none */
    int exponent;
};

struct node {
    const cJSON *source;
    bool has_own_base; /* it lies under an inner `$id` */
    bool asserts;      /* it has more to say than `all` */
    bool states_type;
    struct limits limits;

    struct nodes all;
    struct nodes choices;
    bool is_exclusive;
    struct node *tag; /* requires the discriminator, which the schema itself may not */

    struct node *negated; /* if set, this node says only that a value fails that one */
    struct nodes ways;    /* to do so, listed at first need */
    bool has_ways;
    struct node *negation; /* of this node, once made */

    bool has_text;
    term text; /* what `pattern` and `format` allow between the quotes */
    const cJSON *pattern;
    const char *format_outline; /* a pattern that every string of its format matches */

    struct number_range format_range;
    struct divisor divisor;
    bool is_indivisible; /* the divisor must leave a remainder */

    struct nodes prefix;
    struct node *items;
    struct node *some_item; /* which an item from `some_item_from` on must meet */
    size_t some_item_from;
    bool has_unique_items;
    bool has_repeated_item;

    bool lists_properties; /* even if the list is empty */
    struct properties properties;
    struct properties required;
    struct key_rules patterns;
    struct node *additional;
    struct node *names;
    struct key_rule some_member; /* which one member must meet, if it has a value */
    struct node *some_name;      /* if set, it gives the keys of that member */

    int height;         /* of its `all` and `choices`: 0 until measured */
    struct memo *memos; /* of the conjunctions that end with it */
};

/* Nodes that one value must all meet. The first is the compiler's `any`. */
struct conjunction {
    struct node *nodes[MAX_CONJUNCTION];
    int count;
    uint64_t greedy; /* by index: the negations that an object meets in the first way it can */
};

struct memo {
    struct conjunction conjunction;
    bool is_built;
    term result; /* until built: TERM_NOTHING, or declared once recursion reaches it */
    struct memo *next;
};

struct compiler {
    struct rules *rules;
    const cJSON *root;
    struct nodes nodes;   /* owns them all */
    struct nodes targets; /* of references */
    struct node *any;
    struct node *any_string;
    struct node *any_scalar;
    enum spelling spelling; /* plain only if the whole value is a string */
    bool allows_unlisted;
    term gap;
    term any_character; /* TERM_NOTHING until first needed */
    int depth;
    const struct node *splitting; /* the innermost `oneOf` that is being built, to blame */
    bool has_failed;              /* after which no result counts */
    struct error *error;
};

/* ---- schema_node.c */

/* Keeps the first failure, after the path of `place`. Returns false. */
bool schema_fail(struct compiler *compiler, const cJSON *place, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* The same for the message that a failed call has left in `cause`. */
bool schema_fail_with(struct compiler *compiler, const cJSON *place, const struct error *cause);
/* Counts work, in steps of about one comparison. False after any failure. */
bool schema_spend(struct compiler *compiler, size_t n_steps);
/* json_get and strcmp, with their cost counted. Their inputs are met again and again, so the length
 * of the schema does not bound it. After a failure they give NULL and false. */
const cJSON *schema_get(struct compiler *compiler, const cJSON *object, const char *key);
bool schema_is_same_text(struct compiler *compiler, const char *one, const char *other);

/* A node that allows anything. */
struct node *schema_node_new(struct compiler *compiler, const cJSON *source);
/* One with no schema to be read from: its source only places a failure. */
struct node *schema_node_of_types(struct compiler *compiler, const cJSON *source, unsigned types);
void schema_nodes_add(struct nodes *nodes, struct node *node);
void schema_properties_add(struct properties *list, struct property property);
void schema_nodes_free(struct compiler *compiler);

term schema_literal(struct rules *rules, const char *text);
term schema_optional(struct rules *rules, term item);
term schema_enclose(struct rules *rules, term before, term inside, term after);
term schema_repeat(struct rules *rules, term item, int min_count, int max_count);

/* ---- schema_keywords.c and schema_references.c */

/* Reads every schema that `start` leads to, and gives its node. */
struct node *schema_read_nodes(struct compiler *compiler, const cJSON *start);
/* The node of a subschema, read or yet to be. */
struct node *schema_node_below(struct compiler *compiler, const struct node *parent,
                               const cJSON *source);
void schema_read_reference(struct compiler *compiler, struct node *node, const cJSON *reference);
/* Refuses a node that applies itself to the same value. */
void schema_check_cycles(struct compiler *compiler);

/* ---- schema_negation.c */

/* The node of the values that fail this one, which need not have been read yet. */
struct node *schema_negate(struct compiler *compiler, struct node *node);
/* The choices of a negation. They may leave out some values that fail, so no proof uses them. */
const struct nodes *schema_ways(struct compiler *compiler, struct node *negation);
/* Objects that have this property, with a value that meets `value` unless that is NULL. */
struct node *schema_node_with(struct compiler *compiler, const cJSON *source,
                              struct property property, struct node *value);
/* Values of these types that do not have the property. */
struct node *schema_node_without(struct compiler *compiler, const cJSON *source,
                                 struct property property, unsigned types);

/* ---- schema_conjunction.c */

/* These two take a node with all that must hold with it, or NULL for none. */
struct conjunction conjunction_of(struct compiler *compiler, struct node *node);
void conjunction_add(struct compiler *compiler, struct conjunction *conjunction, struct node *node);
struct limits conjunction_limits(struct compiler *compiler, const struct conjunction *conjunction);
bool conjunction_has(const struct conjunction *conjunction, const struct node *node);
size_t conjunction_prefix_length(const struct conjunction *conjunction);
struct conjunction conjunction_of_item(struct compiler *compiler, const struct conjunction *array,
                                       size_t index);
/* What `properties` gives for the name, or NULL. */
struct node *schema_listed_value(struct compiler *compiler, const struct node *object,
                                 const char *name);
struct conjunction conjunction_of_member(struct compiler *compiler,
                                         const struct conjunction *object,
                                         const struct property *property);
/* False only with a proof that no value meets it all. It tries the choices from `start` on. */
bool conjunction_may_be_met(struct compiler *compiler, struct conjunction *conjunction, int start);

/* ---- schema.c, and a file for each kind of value. These take choices as made. */

term schema_value(struct compiler *compiler, const struct conjunction *conjunction);

void schema_read_pattern(struct compiler *compiler, struct node *node, const cJSON *pattern);
void schema_read_format(struct compiler *compiler, struct node *node, const cJSON *format);
/* For a member of `patternProperties`; the value is left NULL. */
struct key_rule schema_read_key_pattern(struct compiler *compiler, const cJSON *member);
/* One of our own patterns, which matches a whole text. */
term schema_regex(struct compiler *compiler, const char *pattern);
term schema_any_text(struct compiler *compiler);
/* Between the quotes: all that may meet the node's constant, pattern and format. */
term schema_possible_text(struct compiler *compiler, const struct node *node);
void schema_read_divisor(struct compiler *compiler, struct node *node, const cJSON *value);
/* The JSON string that holds exactly this UTF-8. */
term schema_quote(struct compiler *compiler, const struct buffer *text);
term schema_string(struct compiler *compiler, const struct conjunction *conjunction,
                   const struct limits *limits);
term schema_number(struct compiler *compiler, const struct conjunction *conjunction,
                   const struct limits *limits);

/* The white space that may follow a bracket or a comma, or come before a closing bracket. */
term schema_gap(struct rules *rules);
term schema_after_comma(struct compiler *compiler, term part);
/* `parts` matches one or more, and goes between the `pair` of brackets. */
term schema_bracket(struct compiler *compiler, const char *pair, term parts, bool may_be_empty);
int schema_less_by(int max_count, int n_taken);
/* How many members with distinct keys a set can have: NO_MAXIMUM if that is very many. */
int schema_count_keys(struct compiler *compiler, term keys, int min_count);
term schema_array(struct compiler *compiler, const struct conjunction *conjunction,
                  const struct limits *limits);
term schema_object(struct compiler *compiler, const struct conjunction *conjunction,
                   const struct limits *limits);

#endif
