/* What the schema_*.c files share. A schema is first read into nodes, in which `$ref` and `allOf`
 * are edges that must all hold, and `anyOf`, `oneOf` and `enum` are choices. Terms are then built
 * for conjunctions of nodes, so a keyword beside any of these holds in each branch.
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

struct node {
    const cJSON *source;
    bool has_own_base; /* it lies under an inner `$id` */
    bool asserts;      /* it has more to say than `all` */
    struct limits limits;

    struct nodes all;
    struct nodes choices;
    bool is_exclusive;
    struct node *tag; /* requires the discriminator, which the schema itself may not */

    bool has_text;
    term text; /* what `pattern` and `format` allow between the quotes */
    struct number_range format_range;

    struct nodes prefix;
    struct node *items;

    bool lists_properties; /* even if the list is empty */
    struct properties properties;
    struct properties required;
    struct node *additional;
    struct node *names;

    int height;         /* of its `all` and `choices`: 0 until measured */
    struct memo *memos; /* of the conjunctions that end with it */
};

/* Nodes that one value must all meet. The first is the compiler's `any`. */
struct conjunction {
    struct node *nodes[MAX_CONJUNCTION];
    int count;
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
    term gap;
    int depth;
    bool has_failed; /* after which no result counts */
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
void schema_nodes_free(struct compiler *compiler);

term schema_literal(struct rules *rules, const char *text);
term schema_optional(struct rules *rules, term item);
term schema_enclose(struct rules *rules, term before, term inside, term after);
term schema_repeat(struct rules *rules, term item, int min_count, int max_count);

/* ---- schema_keywords.c and schema_references.c */

/* Reads every schema that the root leads to, and gives the root's node. */
struct node *schema_read_nodes(struct compiler *compiler);
/* The node of a subschema, read or yet to be. */
struct node *schema_node_below(struct compiler *compiler, const struct node *parent,
                               const cJSON *source);
void schema_read_reference(struct compiler *compiler, struct node *node, const cJSON *reference);
/* Refuses a node that applies itself to the same value. */
void schema_check_cycles(struct compiler *compiler);

/* ---- schema_conjunction.c */

/* These two take a node with all that must hold with it, or NULL for none. */
struct conjunction conjunction_of(struct compiler *compiler, struct node *node);
void conjunction_add(struct compiler *compiler, struct conjunction *conjunction, struct node *node);
struct limits conjunction_limits(struct compiler *compiler, const struct conjunction *conjunction);
/* The first node with choices from `start` on, or the count. */
int conjunction_next_choice(const struct conjunction *conjunction, int start);
size_t conjunction_prefix_length(const struct conjunction *conjunction);
struct conjunction conjunction_of_item(struct compiler *compiler, const struct conjunction *array,
                                       size_t index);
/* A NULL name stands for any that is not declared. */
struct conjunction conjunction_of_member(struct compiler *compiler,
                                         const struct conjunction *object, const char *name);
/* Fails unless it can prove that no value meets two choices of the node at `index`. */
void conjunction_check_exclusive(struct compiler *compiler, const struct conjunction *conjunction,
                                 int index);

/* ---- schema.c, and a file for each kind of value. These take choices as made. */

term schema_value(struct compiler *compiler, const struct conjunction *conjunction);

void schema_read_pattern(struct compiler *compiler, struct node *node, const cJSON *pattern);
void schema_read_format(struct compiler *compiler, struct node *node, const cJSON *format);
/* The JSON string that holds exactly this UTF-8. */
term schema_quote(struct compiler *compiler, const struct buffer *text);
term schema_string(struct compiler *compiler, const struct conjunction *conjunction,
                   const struct limits *limits);
term schema_number(struct compiler *compiler, const struct conjunction *conjunction,
                   const struct limits *limits);

/* The white space that may follow a bracket or a comma, or come before a closing bracket. */
term schema_gap(struct rules *rules);
term schema_array(struct compiler *compiler, const struct conjunction *conjunction,
                  const struct limits *limits);
term schema_object(struct compiler *compiler, const struct conjunction *conjunction,
                   const struct limits *limits);

#endif
