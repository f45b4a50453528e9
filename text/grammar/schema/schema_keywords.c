/* Reads keywords into nodes. As the standard says, a keyword that no draft defines is a note and
 * asks nothing; each that a draft validates with is in the table, to be read or refused. */
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "text/grammar/schema/schema_node.h"

enum {
    KEYWORD_STEPS = 64
};

static void refuse(struct compiler *compiler, struct node *node, const cJSON *value) {
    schema_fail(compiler, node->source, "the keyword \"%s\" cannot be enforced", value->string);
}

static bool expect(struct compiler *compiler, const cJSON *value, bool holds, const char *what) {
    return holds || schema_fail(compiler, value, "it must be %s", what);
}

/* ---- Types and bounds */

static unsigned types_named(struct compiler *compiler, const cJSON *name) {
    static const struct {
        const char *name;
        unsigned types;
    } TYPES[] = {
        {"null", TYPE_NULL},       {"boolean", TYPE_FALSE | TYPE_TRUE},
        {"integer", TYPE_INTEGER}, {"number", TYPE_NUMBER},
        {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
        {"object", TYPE_OBJECT},
    };
    if (!expect(compiler, name, cJSON_IsString(name), "the name of a type")) {
        return 0;
    }
    for (size_t i = 0; i < COUNT_OF(TYPES); i++) {
        if (strcmp(name->valuestring, TYPES[i].name) == 0) {
            return TYPES[i].types;
        }
    }
    schema_fail(compiler, name, "\"%s\" is not a type of JSON Schema", name->valuestring);
    return 0;
}

static void read_type(struct compiler *compiler, struct node *node, const cJSON *value) {
    unsigned types = cJSON_IsArray(value) ? 0 : types_named(compiler, value);
    for (const cJSON *name = value->child; name && schema_spend(compiler, 8); name = name->next) {
        types |= types_named(compiler, name);
    }
    node->limits.types &= types;
    node->states_type = true;
}

static void read_count(struct compiler *compiler, struct node *node, const cJSON *value) {
    double count = cJSON_GetNumberValue(value);
    if (!expect(compiler, value, count >= 0 && count == floor(count), "an integer of 0 or more")) {
        return;
    }
    const char *unit = value->string + strlen("min");
    struct count_range *range = strcmp(unit, "Length") == 0  ? &node->limits.n_characters
                                : strcmp(unit, "Items") == 0 ? &node->limits.n_items
                                                             : &node->limits.n_members;
    /* No text is as long as the largest int. */
    if (strncmp(value->string, "min", strlen("min")) == 0) {
        range->min = (int)fmin(count, NO_MAXIMUM - 1);
    } else {
        range->max = (int)fmin(count, NO_MAXIMUM);
    }
}

static void read_bound(struct compiler *compiler, struct node *node, const cJSON *value) {
    bool is_lower = strcasestr(value->string, "minimum") != NULL;
    bool is_exclusive = strstr(value->string, "exclusive") != NULL;
    if (is_exclusive && cJSON_IsBool(value)) {
        /* In draft 4 it qualifies the plain bound. */
        value =
            cJSON_IsTrue(value) ? json_get(node->source, is_lower ? "minimum" : "maximum") : NULL;
    }
    double bound = cJSON_GetNumberValue(value);
    if (!value || !expect(compiler, value, isfinite(bound), "a finite number")) {
        return;
    }
    /* An inexact bound is left out of the term whether it is exclusive or not. */
    if (is_exclusive && fabs(bound) < SCHEMA_LEAST_INEXACT) {
        bound = nextafter(bound, is_lower ? INFINITY : -INFINITY);
    }
    struct number_range *range = &node->limits.value;
    if (is_lower) {
        range->min = fmax(range->min, bound);
    } else {
        range->max = fmin(range->max, bound);
    }
}

/* ---- Arrays and objects */

static void read_list(struct compiler *compiler, const struct node *node, const cJSON *list,
                      struct nodes *out) {
    if (!expect(compiler, list, cJSON_IsArray(list), "a list of schemas")) {
        return;
    }
    for (const cJSON *item = list->child; item && !compiler->has_failed; item = item->next) {
        schema_nodes_add(out, schema_node_below(compiler, node, item));
    }
}

static void read_prefix(struct compiler *compiler, struct node *node, const cJSON *value) {
    read_list(compiler, node, value, &node->prefix);
}

static void read_items(struct compiler *compiler, struct node *node, const cJSON *value) {
    /* Until draft 2020-12 a list stood for prefixItems, and additionalItems for the rest. */
    if (cJSON_IsArray(value) && !json_get(node->source, "prefixItems")) {
        read_prefix(compiler, node, value);
        value = json_get(node->source, "additionalItems");
    }
    node->items = value ? schema_node_below(compiler, node, value) : NULL;
}

static void read_unique(struct compiler *compiler, struct node *node, const cJSON *value) {
    expect(compiler, value, cJSON_IsBool(value), "true or false");
    node->has_unique_items = cJSON_IsTrue(value);
}

static void read_contains(struct compiler *compiler, struct node *node, const cJSON *value) {
    node->some_item = schema_node_below(compiler, node, value);
}

static struct property property_of_key(struct compiler *compiler, const cJSON *member) {
    struct buffer text = {0};
    json_key(member, &text);
    struct property property = {.name = member->string, .key = schema_quote(compiler, &text)};
    buffer_free(&text);
    return property;
}

/* Of a member, the name is its key; of a required name, which has no node, it is the string. */
static void add_property(struct compiler *compiler, struct properties *list, const cJSON *named,
                         struct node *value) {
    struct property property = {.name = named->valuestring};
    if (value) {
        property = property_of_key(compiler, named);
        property.value = value;
    } else {
        struct buffer text = {0};
        json_text(named, &text, compiler->error);
        property.key = schema_quote(compiler, &text);
        buffer_free(&text);
    }
    schema_properties_add(list, property);
}

static void read_properties(struct compiler *compiler, struct node *node, const cJSON *value) {
    expect(compiler, value, cJSON_IsObject(value), "an object");
    node->lists_properties = true;
    for (const cJSON *item = value->child; item && !compiler->has_failed; item = item->next) {
        add_property(compiler, &node->properties, item, schema_node_below(compiler, node, item));
    }
}

static void read_required(struct compiler *compiler, struct node *node, const cJSON *value) {
    expect(compiler, value, cJSON_IsArray(value), "a list of names");
    for (const cJSON *name = value->child; name && !compiler->has_failed; name = name->next) {
        if (expect(compiler, name, cJSON_IsString(name), "a string")) {
            add_property(compiler, &node->required, name, NULL);
        }
    }
}

/* Of a repeated key the last counts. */
static bool is_replaced(struct compiler *compiler, const cJSON *member) {
    const cJSON *later = member->next;
    while (later && schema_spend(compiler, 2) &&
           !schema_is_same_text(compiler, later->string, member->string)) {
        later = later->next;
    }
    return later != NULL;
}

static void read_patterns(struct compiler *compiler, struct node *node, const cJSON *value) {
    if (!expect(compiler, value, cJSON_IsObject(value), "an object")) {
        return;
    }
    node->lists_properties = true;
    struct key_rules *list = &node->patterns;
    for (const cJSON *item = value->child; item && !compiler->has_failed; item = item->next) {
        if (is_replaced(compiler, item)) {
            continue;
        }
        list->items =
            memory_grow(list->items, &list->capacity, list->count + 1, sizeof *list->items);
        list->items[list->count] = schema_read_key_pattern(compiler, item);
        list->items[list->count++].value = schema_node_below(compiler, node, item);
    }
}

static void read_additional(struct compiler *compiler, struct node *node, const cJSON *value) {
    node->additional = schema_node_below(compiler, node, value);
}

static void read_names(struct compiler *compiler, struct node *node, const cJSON *value) {
    node->names = schema_node_below(compiler, node, value);
}

/* ---- Constants, as the schemas that allow nothing else */

static struct node *scalar_node(struct compiler *compiler, const cJSON *value) {
    struct node *node = schema_node_of_types(compiler, value, TYPE_STRING);
    node->limits.constant = value;
    if (cJSON_IsNumber(value)) {
        double number = value->valuedouble;
        expect(compiler, value, isfinite(number), "a finite number");
        node->limits.types = number == floor(number) ? TYPE_INTEGER : TYPE_FRACTION;
        node->limits.value = (struct number_range){number, number};
        return node;
    }
    struct buffer text = {0};
    json_text(value, &text, compiler->error);
    int length = 0;
    for (size_t i = 0; i < text.length; i++) {
        length += (text.data[i] & 0xC0) != 0x80;
    }
    node->limits.n_characters = (struct count_range){length, length};
    schema_spend(compiler, text.length);
    buffer_free(&text);
    return node;
}

static struct node *constant_node(struct compiler *compiler, const cJSON *value) {
    if (cJSON_IsNumber(value) || cJSON_IsString(value)) {
        return scalar_node(compiler, value);
    }
    if (!cJSON_IsArray(value) && !cJSON_IsObject(value)) {
        unsigned truth = cJSON_IsTrue(value) ? TYPE_TRUE : TYPE_FALSE;
        return schema_node_of_types(compiler, value, cJSON_IsNull(value) ? TYPE_NULL : truth);
    }
    struct node *node =
        schema_node_of_types(compiler, value, cJSON_IsArray(value) ? TYPE_ARRAY : TYPE_OBJECT);
    for (const cJSON *item = value->child; item && !compiler->has_failed; item = item->next) {
        struct node *part = constant_node(compiler, item);
        if (cJSON_IsArray(value)) {
            schema_nodes_add(&node->prefix, part);
        } else {
            add_property(compiler, &node->properties, item, part);
            add_property(compiler, &node->required, item, part);
        }
    }
    node->limits.n_items = (struct count_range){(int)node->prefix.count, (int)node->prefix.count};
    node->additional = schema_node_of_types(compiler, value, 0);
    return node;
}

static void read_const(struct compiler *compiler, struct node *node, const cJSON *value) {
    schema_nodes_add(&node->all, constant_node(compiler, value));
}

/* ---- Choices */

static struct node *add_choice(struct compiler *compiler, struct node *node, const cJSON *list) {
    expect(compiler, list, cJSON_IsArray(list), "a list");
    struct node *choice = schema_node_of_types(compiler, list, list->child ? TYPE_ANY : 0);
    schema_nodes_add(&node->all, choice);
    return choice;
}

static void read_enum(struct compiler *compiler, struct node *node, const cJSON *value) {
    struct node *choice = add_choice(compiler, node, value);
    for (const cJSON *item = value->child; item && !compiler->has_failed; item = item->next) {
        schema_nodes_add(&choice->choices, constant_node(compiler, item));
    }
}

static void read_all(struct compiler *compiler, struct node *node, const cJSON *value) {
    read_list(compiler, node, value, &node->all);
}

static void read_any(struct compiler *compiler, struct node *node, const cJSON *value) {
    read_list(compiler, node, value, &add_choice(compiler, node, value)->choices);
}

static void read_one(struct compiler *compiler, struct node *node, const cJSON *value) {
    struct node *choice = add_choice(compiler, node, value);
    choice->is_exclusive = true;
    read_list(compiler, node, value, &choice->choices);
    /* Pydantic does not list a tag that has a default as required, yet cannot parse without it. */
    const cJSON *tag =
        schema_get(compiler, json_get(node->source, "discriminator"), "propertyName");
    if (cJSON_IsString(tag)) {
        choice->tag = schema_node_of_types(compiler, tag, TYPE_ANY);
        add_property(compiler, &choice->tag->required, tag, NULL);
    }
}

static void read_not(struct compiler *compiler, struct node *node, const cJSON *value) {
    schema_nodes_add(&node->all, schema_negate(compiler, schema_node_below(compiler, node, value)));
}

static void add_either(struct compiler *compiler, struct node *node, const cJSON *source,
                       struct node *one, struct node *other) {
    struct node *choice = schema_node_of_types(compiler, source, TYPE_ANY);
    schema_nodes_add(&choice->choices, one);
    schema_nodes_add(&choice->choices, other);
    schema_nodes_add(&node->all, choice);
}

static struct node *outcome(struct compiler *compiler, struct node *node, struct node *condition,
                            const cJSON *consequence) {
    struct node *both = schema_node_of_types(compiler, condition->source, TYPE_ANY);
    schema_nodes_add(&both->all, condition);
    if (consequence) {
        schema_nodes_add(&both->all, schema_node_below(compiler, node, consequence));
    }
    return both;
}

static void read_if(struct compiler *compiler, struct node *node, const cJSON *value) {
    struct node *condition = schema_node_below(compiler, node, value);
    struct node *met = outcome(compiler, node, condition, json_get(node->source, "then"));
    struct node *failed =
        outcome(compiler, node, schema_negate(compiler, condition), json_get(node->source, "else"));
    add_either(compiler, node, value, met, failed);
}

/* Each property is absent, or it comes with what depends on it: more names, or a schema. */
static void read_dependencies(struct compiler *compiler, struct node *node, const cJSON *value) {
    if (!expect(compiler, value, cJSON_IsObject(value), "an object")) {
        return;
    }
    for (const cJSON *item = value->child; item && !compiler->has_failed; item = item->next) {
        if (is_replaced(compiler, item)) {
            continue;
        }
        struct property property = property_of_key(compiler, item);
        struct node *present = schema_node_with(compiler, item, property, NULL);
        if (cJSON_IsArray(item)) {
            read_required(compiler, present, item);
        } else {
            schema_nodes_add(&present->all, schema_node_below(compiler, node, item));
        }
        add_either(compiler, node, item, schema_node_without(compiler, item, property, TYPE_ANY),
                   present);
    }
}

/* ---- The table. Its order is that in which the properties of several schemas are written. */

static const struct keyword {
    const char *name;
    void (*read)(struct compiler *compiler, struct node *node, const cJSON *value);
    bool is_edge; /* it only adds to `all` */
} KEYWORDS[] = {
    {"$ref", schema_read_reference, true},
    {"allOf", read_all, true},
    {"const", read_const, true},
    {"enum", read_enum, true},
    {"anyOf", read_any, true},
    {"oneOf", read_one, true},
    {"type", read_type, false},
    {"minimum", read_bound, false},
    {"maximum", read_bound, false},
    {"exclusiveMinimum", read_bound, false},
    {"exclusiveMaximum", read_bound, false},
    {"multipleOf", schema_read_divisor, false},
    {"minLength", read_count, false},
    {"maxLength", read_count, false},
    {"pattern", schema_read_pattern, false},
    {"format", schema_read_format, false},
    {"prefixItems", read_prefix, false},
    {"items", read_items, false},
    {"minItems", read_count, false},
    {"maxItems", read_count, false},
    {"uniqueItems", read_unique, false},
    {"properties", read_properties, false},
    {"required", read_required, false},
    {"additionalProperties", read_additional, false},
    {"propertyNames", read_names, false},
    {"minProperties", read_count, false},
    {"maxProperties", read_count, false},
    {"patternProperties", read_patterns, false},
    {"contains", read_contains, false},
    {"dependencies", read_dependencies, true},
    {"dependentRequired", read_dependencies, true},
    {"dependentSchemas", read_dependencies, true},
    {"if", read_if, true},
    {"not", read_not, true},
    {"minContains", refuse, false},
    {"maxContains", refuse, false},
    {"unevaluatedItems", refuse, false},
    {"unevaluatedProperties", refuse, false},
    {"$dynamicRef", refuse, false},
    {"$recursiveRef", refuse, false},
    {"extends", refuse, false},
    {"disallow", refuse, false},
    {"divisibleBy", refuse, false},
};

static void read_node(struct compiler *compiler, struct node *node) {
    const cJSON *schema = node->source;
    if (cJSON_IsBool(schema)) {
        node->asserts = cJSON_IsFalse(schema);
        node->limits.types = node->asserts ? 0 : TYPE_ANY;
        return;
    }
    if (!expect(compiler, schema, cJSON_IsObject(schema), "a schema: an object, true or false")) {
        return;
    }
    /* Of a repeated key the last counts, and null is absent unless it is the constant. */
    const cJSON *values[COUNT_OF(KEYWORDS)] = {0};
    for (const cJSON *value = schema->child; value && schema_spend(compiler, KEYWORD_STEPS);
         value = value->next) {
        for (size_t i = 0; i < COUNT_OF(KEYWORDS); i++) {
            if (strcmp(value->string, KEYWORDS[i].name) == 0) {
                values[i] = !cJSON_IsNull(value) || KEYWORDS[i].read == read_const ? value : NULL;
                break;
            }
        }
    }
    for (size_t i = 0; i < COUNT_OF(KEYWORDS) && !compiler->has_failed; i++) {
        if (values[i]) {
            node->asserts |= !KEYWORDS[i].is_edge;
            KEYWORDS[i].read(compiler, node, values[i]);
        }
    }
}

struct node *schema_read_nodes(struct compiler *compiler, const cJSON *start) {
    size_t first = compiler->nodes.count;
    struct node *root = schema_node_below(compiler, compiler->any, start);
    schema_nodes_add(&compiler->targets, root);
    /* The list is its own queue, so references can chain without using up the stack. A node that
     * asserts before its turn was made whole. */
    for (size_t i = first; i < compiler->nodes.count && !compiler->has_failed; i++) {
        if (!compiler->nodes.items[i]->asserts) {
            read_node(compiler, compiler->nodes.items[i]);
        }
    }
    schema_check_cycles(compiler);
    return root;
}
