/* What arrays and objects share: brackets, commas, white space and counts. */
#include <sys/param.h>

#include "base/memory.h"
#include "text/grammar/schema/schema_node.h"

enum {
    MAX_INDENT = 64,
    MANY_KEYS = 1024,
    MAX_COUNTED_KEYS = 1 << 20,
};

term schema_gap(struct rules *rules) {
    const struct character_range BLANKS[] = {{' ', ' '}, {'\t', '\t'}};
    term blank = rules_character(rules, BLANKS, COUNT_OF(BLANKS), SPELLING_PLAIN);
    term line =
        rules_join(rules, schema_literal(rules, "\n"), rules_repeat(rules, blank, 0, MAX_INDENT));
    return schema_optional(rules, rules_either(rules, schema_literal(rules, " "), line));
}

term schema_after_comma(struct compiler *compiler, term part) {
    return schema_enclose(compiler->rules, schema_literal(compiler->rules, ","), compiler->gap,
                          part);
}

/* Even an empty container has one gap only. */
term schema_bracket(struct compiler *compiler, const char *pair, term parts, bool may_be_empty) {
    struct rules *rules = compiler->rules;
    term inside = rules_join(rules, parts, compiler->gap);
    inside = may_be_empty ? schema_optional(rules, inside) : inside;
    return schema_enclose(rules, rules_bytes(rules, pair, 1), compiler->gap,
                          rules_join(rules, inside, rules_bytes(rules, pair + 1, 1)));
}

int schema_less_by(int max_count, int n_taken) {
    return max_count == NO_MAXIMUM ? NO_MAXIMUM : max_count - n_taken;
}

int schema_count_keys(struct compiler *compiler, term keys, int min_count) {
    int limit = MIN(min_count, MAX_COUNTED_KEYS) + MANY_KEYS;
    int count = rules_count_texts(compiler->rules, keys, limit);
    return count == limit ? NO_MAXIMUM : count;
}
