/* Smart constructors. They simplify only as far as takes constant time, and keep TERM_NOTHING the
 * only closed term that matches no text. */
#include "text/grammar/rules.h"

#include "base/memory.h"
#include "text/grammar/terms.h"

enum {
    MAX_FRONT_END_STEPS = 16 * 1000 * 1000
};

struct rules *rules_new(void) {
    return terms_new();
}

void rules_free(struct rules *rules) {
    terms_free(rules);
}

void rules_set_cancel_flag(struct rules *rules, const atomic_bool *is_cancelled) {
    rules->is_cancelled = is_cancelled;
}

bool rules_spend(struct rules *rules, size_t n_steps) {
    rules->n_front_end_steps += n_steps;
    rules->is_spent |= rules->n_front_end_steps > MAX_FRONT_END_STEPS || terms_are_cancelled(rules);
    return !rules->is_spent;
}

term rules_bytes(struct rules *rules, const char *bytes, size_t n_bytes) {
    term text = TERM_EMPTY;
    for (size_t i = n_bytes; i > 0 && text != TERM_NOTHING; i--) {
        struct byte_set byte = {0};
        byte_set_add(&byte, (uint8_t)bytes[i - 1]);
        text = rules_join(rules, terms_byte(rules, byte), text);
    }
    return text;
}

term rules_token(struct rules *rules, int32_t id) {
    size_t n_terms = rules->n_terms;
    term token = terms_intern(rules, (struct term_node){.kind = KIND_TOKEN, .token = id});
    if (rules->n_terms > n_terms) {
        rules->tokens =
            memory_grow(rules->tokens, &rules->token_capacity, rules->n_tokens + 1, sizeof id);
        rules->tokens[rules->n_tokens++] = id;
    }
    return token;
}

static term pair(struct rules *rules, enum term_kind kind, term left, term right) {
    return terms_intern(rules, (struct term_node){.kind = kind, .left = left, .right = right});
}

term rules_join(struct rules *rules, term first, term second) {
    if (first == TERM_NOTHING || second == TERM_EMPTY) {
        return first;
    }
    if (second == TERM_NOTHING || first == TERM_EMPTY) {
        return second;
    }
    return pair(rules, KIND_JOIN, first, second);
}

term rules_either(struct rules *rules, term one, term other) {
    if (one == TERM_NOTHING || one == other) {
        return other;
    }
    return other == TERM_NOTHING ? one : pair(rules, KIND_EITHER, one, other);
}

term rules_repeat(struct rules *rules, term item, int min_count, int max_count) {
    REQUIRE(min_count >= 0 && max_count >= REPEAT_UNBOUNDED);
    if (max_count != REPEAT_UNBOUNDED && min_count > max_count) {
        return TERM_NOTHING;
    }
    if (max_count == 0 || item == TERM_EMPTY) {
        return TERM_EMPTY;
    }
    if (item == TERM_NOTHING) {
        return min_count == 0 ? TERM_EMPTY : TERM_NOTHING;
    }
    if (min_count == 1 && max_count == 1) {
        return item;
    }
    struct term_node shape = {
        .kind = KIND_REPEAT,
        .left = item,
        .min_count = terms_node(rules, item)->may_be_empty ? 0 : min_count,
        .max_count = max_count,
    };
    return terms_intern(rules, shape);
}

term terms_combine(struct rules *rules, enum term_kind kind, term left, term right) {
    bool is_both = kind == KIND_BOTH;
    if (left == TERM_NOTHING || right == TERM_NOTHING) {
        return is_both ? TERM_NOTHING : left;
    }
    if (left == right) {
        return is_both ? left : TERM_NOTHING;
    }
    if (left == TERM_EMPTY) {
        return terms_node(rules, right)->may_be_empty == is_both ? TERM_EMPTY : TERM_NOTHING;
    }
    return pair(rules, kind, left, right);
}

static term combine_closed(struct rules *rules, enum term_kind kind, term left, term right) {
    if (terms_node(rules, left)->is_open || terms_node(rules, right)->is_open) {
        rules->intersects_declared = true;
        return TERM_NOTHING;
    }
    return terms_prune(rules, terms_combine(rules, kind, left, right));
}

term rules_both(struct rules *rules, term one, term other) {
    return combine_closed(rules, KIND_BOTH, one, other);
}

term rules_except(struct rules *rules, term kept, term removed) {
    return combine_closed(rules, KIND_EXCEPT, kept, removed);
}

term rules_declare(struct rules *rules) {
    /* The count is there to make it unlike every other. */
    return terms_intern(rules,
                        (struct term_node){.kind = KIND_DECLARED, .min_count = rules->n_terms});
}

void rules_define(struct rules *rules, term declared, term definition) {
    if (!rules->is_spent) {
        REQUIRE(terms_node(rules, declared)->kind == KIND_DECLARED);
        terms_node(rules, declared)->left = definition;
    }
}
