/* The life of nodes, the budget of work, and failures that say where they lie. */
#include "text/grammar/schema/schema_node.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum {
    NODE_STEPS = 256,
    MEMBER_STEPS = 4,
    BYTES_PER_STEP = 64, /* of a string comparison */
    /* Of a longer path the end is shown, which leaves room for the cause. */
    MAX_PATH_BYTES = 300,
};

static void append_step(struct buffer *path, const cJSON *member, size_t index) {
    if (!member->string) {
        buffer_format(path, "/%zu", index);
        return;
    }
    buffer_append_text(path, "/");
    for (const char *byte = member->string; *byte; byte++) {
        if (*byte == '~' || *byte == '/') {
            buffer_append_text(path, *byte == '~' ? "~0" : "~1");
        } else {
            buffer_append(path, byte, 1);
        }
    }
}

/* Extends the JSON pointer of `value` to that of `place`, if that lies inside. */
static bool find_path(const cJSON *value, const cJSON *place, struct buffer *path) {
    if (value == place) {
        return true;
    }
    size_t length = path->length;
    size_t index = 0;
    for (const cJSON *member = value->child; member; member = member->next) {
        append_step(path, member, index++);
        if (find_path(member, place, path)) {
            return true;
        }
        path->length = length;
    }
    return false;
}

bool schema_fail(struct compiler *compiler, const cJSON *place, const char *format, ...) {
    if (compiler->has_failed) {
        return false;
    }
    compiler->has_failed = true;
    va_list arguments;
    va_start(arguments, format);
    char *cause = memory_vformat(format, arguments);
    va_end(arguments);

    struct buffer path = {0};
    buffer_append_text(&path, "#");
    find_path(compiler->root, place, &path);
    size_t n_cut = path.length > MAX_PATH_BYTES ? path.length - MAX_PATH_BYTES : 0;
    error_set(compiler->error, "at %s%.*s: %s", n_cut ? "..." : "", (int)(path.length - n_cut),
              path.data + n_cut, cause);
    buffer_free(&path);
    free(cause);
    return false;
}

bool schema_fail_with(struct compiler *compiler, const cJSON *place, const struct error *cause) {
    return schema_fail(compiler, place, "%s", cause->message);
}

bool schema_spend(struct compiler *compiler, size_t n_steps) {
    if (!rules_spend(compiler->rules, n_steps)) {
        const struct node *node = compiler->splitting;
        schema_fail(compiler, node ? node->source : compiler->root,
                    "it is too large or too complex to enforce");
    }
    return !compiler->has_failed;
}

const cJSON *schema_get(struct compiler *compiler, const cJSON *object, const char *key) {
    if (compiler->has_failed || !cJSON_IsObject(object)) {
        return NULL;
    }
    size_t member_steps = MEMBER_STEPS + strlen(key) / BYTES_PER_STEP;
    bool ok = schema_spend(compiler, member_steps * (size_t)cJSON_GetArraySize(object));
    return ok ? json_get(object, key) : NULL;
}

bool schema_is_same_text(struct compiler *compiler, const char *one, const char *other) {
    /* The caller has counted one step. */
    if (compiler->has_failed || strncmp(one, other, BYTES_PER_STEP) != 0) {
        return false;
    }
    return schema_spend(compiler, 2 * strlen(one) / BYTES_PER_STEP) && strcmp(one, other) == 0;
}

struct node *schema_node_new(struct compiler *compiler, const cJSON *source) {
    schema_spend(compiler, NODE_STEPS);
    struct node *node = memory_new(1, sizeof *node);
    node->source = source;
    node->limits = (struct limits){
        .types = TYPE_ANY,
        .value = {-INFINITY, INFINITY},
        .n_characters.max = NO_MAXIMUM,
        .n_items.max = NO_MAXIMUM,
        .n_members.max = NO_MAXIMUM,
    };
    node->format_range = node->limits.value;
    schema_nodes_add(&compiler->nodes, node);
    return node;
}

struct node *schema_node_of_types(struct compiler *compiler, const cJSON *source, unsigned types) {
    struct node *node = schema_node_new(compiler, source);
    node->asserts = true;
    node->limits.types = types;
    return node;
}

void schema_nodes_add(struct nodes *nodes, struct node *node) {
    nodes->items =
        memory_grow(nodes->items, &nodes->capacity, nodes->count + 1, sizeof(struct node *));
    nodes->items[nodes->count++] = node;
}

void schema_properties_add(struct properties *list, struct property property) {
    list->items = memory_grow(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count++] = property;
}

void schema_nodes_free(struct compiler *compiler) {
    for (size_t i = 0; i < compiler->nodes.count; i++) {
        struct node *node = compiler->nodes.items[i];
        while (node->memos) {
            struct memo *memo = node->memos;
            node->memos = memo->next;
            free(memo);
        }
        free(node->all.items);
        free(node->choices.items);
        free(node->ways.items);
        free(node->patterns.items);
        free(node->prefix.items);
        free(node->properties.items);
        free(node->required.items);
        free(node);
    }
    free(compiler->nodes.items);
    free(compiler->targets.items);
}

term schema_literal(struct rules *rules, const char *text) {
    return rules_bytes(rules, text, strlen(text));
}

term schema_optional(struct rules *rules, term item) {
    return rules_either(rules, TERM_EMPTY, item);
}

term schema_enclose(struct rules *rules, term before, term inside, term after) {
    return rules_join(rules, before, rules_join(rules, inside, after));
}

/* Takes NO_MAXIMUM, a minimum below zero and counts that cannot both hold. */
term schema_repeat(struct rules *rules, term item, int min_count, int max_count) {
    min_count = min_count > 0 ? min_count : 0;
    if (min_count > max_count) {
        return TERM_NOTHING;
    }
    return rules_repeat(rules, item, min_count,
                        max_count == NO_MAXIMUM ? REPEAT_UNBOUNDED : max_count);
}
