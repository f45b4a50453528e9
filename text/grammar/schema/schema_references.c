/* `$ref`: JSON pointers into the same document. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "text/grammar/schema/schema_node.h"

enum {
    MAX_HEIGHT = 32,
    BEING_MEASURED = -1,
    ITEM_STEPS = 4,
};

/* Such a schema is a document of its own, and "#" means something else inside it. */
static bool starts_own_base(struct compiler *compiler, const cJSON *schema) {
    const cJSON *id = schema_get(compiler, schema, "$id");
    return schema != compiler->root && cJSON_IsString(id) && id->valuestring[0] != '#';
}

struct node *schema_node_below(struct compiler *compiler, const struct node *parent,
                               const cJSON *source) {
    struct node *node = schema_node_new(compiler, source);
    node->has_own_base = parent->has_own_base || starts_own_base(compiler, source);
    return node;
}

static void decode_percents(const char *text, struct buffer *out) {
    buffer_append_text(out, "");
    for (; *text; text++) {
        char byte = *text;
        if (byte == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2])) {
            byte = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        }
        buffer_append(out, &byte, 1);
    }
}

/* Reads the step after the slash at `at`, and returns its end. */
static const char *read_step(const char *at, struct buffer *step) {
    buffer_clear(step);
    buffer_append_text(step, "");
    for (at++; *at && *at != '/'; at++) {
        if (at[0] == '~' && (at[1] == '0' || at[1] == '1')) {
            buffer_append_text(step, *++at == '0' ? "~" : "/");
        } else {
            buffer_append(step, at, 1);
        }
    }
    return at;
}

static const cJSON *take_step(struct compiler *compiler, const cJSON *value, const char *step) {
    if (!cJSON_IsArray(value)) {
        return schema_get(compiler, value, step);
    }
    char *end;
    long index = strtol(step, &end, 10);
    bool is_index = isdigit((unsigned char)step[0]) && !*end && index <= INT_MAX;
    bool ok = is_index && schema_spend(compiler, ITEM_STEPS * (size_t)cJSON_GetArraySize(value));
    return ok ? cJSON_GetArrayItem(value, (int)index) : NULL;
}

static const cJSON *follow(struct compiler *compiler, const char *fragment, bool *has_own_base) {
    struct buffer pointer = {0};
    struct buffer step = {0};
    decode_percents(fragment, &pointer);
    const cJSON *value = strlen(pointer.data) == pointer.length ? compiler->root : NULL;
    for (const char *at = pointer.data; value && *at;) {
        at = read_step(at, &step);
        value = take_step(compiler, value, step.data);
        /* The target's own `$id` is looked for only once, when it gets its node. */
        *has_own_base |= *at && starts_own_base(compiler, value);
    }
    buffer_free(&pointer);
    buffer_free(&step);
    return value;
}

static struct node *target_node(struct compiler *compiler, const cJSON *source, bool has_own_base) {
    schema_spend(compiler, compiler->targets.count);
    for (size_t i = 0; i < compiler->targets.count; i++) {
        if (compiler->targets.items[i]->source == source) {
            return compiler->targets.items[i];
        }
    }
    struct node *node = schema_node_new(compiler, source);
    node->has_own_base = has_own_base || starts_own_base(compiler, source);
    schema_nodes_add(&compiler->targets, node);
    return node;
}

void schema_read_reference(struct compiler *compiler, struct node *node, const cJSON *reference) {
    const char *text = cJSON_GetStringValue(reference);
    if (!text || (strcmp(text, "#") != 0 && strncmp(text, "#/", 2) != 0)) {
        schema_fail(compiler, reference,
                    "$ref must be a JSON pointer into this schema, such as \"#/$defs/name\"");
        return;
    }
    if (node->has_own_base) {
        schema_fail(compiler, reference, "$ref under an inner $id is not supported");
        return;
    }
    bool has_own_base = false;
    const cJSON *target = follow(compiler, text + 1, &has_own_base);
    if (!target) {
        schema_fail(compiler, reference, "$ref \"%s\" points to nothing", text);
        return;
    }
    schema_spend(compiler, strlen(text));
    schema_nodes_add(&node->all, target_node(compiler, target, has_own_base));
}

static void measure(struct compiler *compiler, struct node *node, int depth) {
    if (node->height == BEING_MEASURED) {
        schema_fail(compiler, node->source,
                    "a $ref leads back here with no array or object on the way");
        return;
    }
    if (depth + node->height > MAX_HEIGHT) {
        schema_fail(compiler, node->source,
                    "$ref, allOf, anyOf, oneOf, not and if nest more than %d deep on one value",
                    MAX_HEIGHT);
        return;
    }
    if (node->height > 0) {
        return;
    }
    node->height = BEING_MEASURED;
    int height = 1;
    /* A node has edges of one kind only. */
    const struct nodes negated = {.items = &node->negated, .count = 1};
    const struct nodes *edges = node->choices.count > 0 ? &node->choices : &node->all;
    edges = node->negated ? &negated : edges;
    for (size_t i = 0; i < edges->count && !compiler->has_failed; i++) {
        measure(compiler, edges->items[i], depth + 1);
        if (edges->items[i]->height >= height) {
            height = edges->items[i]->height + 1;
        }
    }
    node->height = height;
}

void schema_check_cycles(struct compiler *compiler) {
    for (size_t i = 0; i < compiler->nodes.count && !compiler->has_failed; i++) {
        measure(compiler, compiler->nodes.items[i], 0);
    }
}
