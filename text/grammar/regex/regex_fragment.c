#include "text/grammar/regex/regex_fragment.h"

struct fragment fragment_empty(enum regex_tie tie) {
    struct fragment empty = {0};
    empty.texts[tie] = TERM_EMPTY;
    empty.may_be_empty[tie] = true;
    return empty;
}

struct fragment fragment_character(term character) {
    return (struct fragment){.texts[TIE_NONE] = character};
}

static void include(struct rules *rules, struct fragment *fragment, enum regex_tie tie, term texts,
                    bool may_be_empty) {
    if (texts != TERM_NOTHING) {
        fragment->texts[tie] = rules_either(rules, fragment->texts[tie], texts);
        fragment->may_be_empty[tie] |= may_be_empty;
    }
}

static term empty_part(const struct fragment *fragment, enum regex_tie tie) {
    return fragment->may_be_empty[tie] ? TERM_EMPTY : TERM_NOTHING;
}

struct fragment fragment_join(struct rules *rules, struct fragment first, struct fragment second) {
    struct fragment joined = {0};
    for (enum regex_tie i = 0; i < N_TIES; i++) {
        for (enum regex_tie j = 0; j < N_TIES; j++) {
            /* No text comes before the start or after the end. */
            term left = j & TIE_START ? empty_part(&first, i) : first.texts[i];
            term right = i & TIE_END ? empty_part(&second, j) : second.texts[j];
            if (left != TERM_NOTHING && right != TERM_NOTHING) {
                include(rules, &joined, i | j, rules_join(rules, left, right),
                        first.may_be_empty[i] && second.may_be_empty[j]);
            }
        }
    }
    return joined;
}

struct fragment fragment_either(struct rules *rules, struct fragment one, struct fragment other) {
    for (enum regex_tie tie = 0; tie < N_TIES; tie++) {
        include(rules, &one, tie, other.texts[tie], other.may_be_empty[tie]);
    }
    return one;
}

static struct fragment only(const struct fragment *fragment, enum regex_tie tie) {
    struct fragment part = {0};
    part.texts[tie] = fragment->texts[tie];
    part.may_be_empty[tie] = fragment->may_be_empty[tie];
    return part;
}

/* Untied rounds, after one that is tied to the start and before one that is tied to the end, as far
 * as `tie` asks for those. */
static struct fragment repeat_between(struct rules *rules, const struct fragment *item,
                                      enum regex_tie tie, int min_count, int max_count) {
    struct fragment ends[] = {fragment_empty(TIE_NONE), fragment_empty(TIE_NONE)};
    for (enum regex_tie end = TIE_START; end <= TIE_END; end++) {
        if (!(tie & end)) {
            continue;
        }
        if (max_count == 0 || item->texts[end] == TERM_NOTHING) {
            return (struct fragment){0};
        }
        ends[end == TIE_END] = only(item, end);
        /* Empty rounds at an end make up any count. */
        min_count = item->may_be_empty[end] || min_count == 0 ? 0 : min_count - 1;
        max_count -= max_count != REPEAT_UNBOUNDED;
    }
    struct fragment middle = {
        .texts[TIE_NONE] = rules_repeat(rules, item->texts[TIE_NONE], min_count, max_count),
        .may_be_empty[TIE_NONE] = min_count == 0 || item->may_be_empty[TIE_NONE],
    };
    return fragment_join(rules, ends[0], fragment_join(rules, middle, ends[1]));
}

struct fragment fragment_repeat(struct rules *rules, struct fragment item, int min_count,
                                int max_count) {
    struct fragment repeated = {0};
    for (enum regex_tie tie = 0; tie < N_TIES; tie++) {
        repeated = fragment_either(rules, repeated,
                                   repeat_between(rules, &item, tie, min_count, max_count));
    }
    /* One round may also span the whole text, if the others can be empty beside it. */
    if (max_count != 0) {
        bool may_be_alone = min_count <= 1 || item.may_be_empty[TIE_START] ||
                            item.may_be_empty[TIE_END] || item.may_be_empty[TIE_NONE];
        include(rules, &repeated, TIE_BOTH,
                may_be_alone ? item.texts[TIE_BOTH] : empty_part(&item, TIE_BOTH),
                item.may_be_empty[TIE_BOTH]);
    }
    return repeated;
}

term fragment_finish(struct rules *rules, struct fragment fragment, term padding) {
    term whole = TERM_NOTHING;
    for (enum regex_tie tie = 0; tie < N_TIES; tie++) {
        term texts = rules_join(rules, fragment.texts[tie], tie & TIE_END ? TERM_EMPTY : padding);
        texts = rules_join(rules, tie & TIE_START ? TERM_EMPTY : padding, texts);
        whole = rules_either(rules, whole, texts);
    }
    return whole;
}
