/* Members in any order, each a limited number of times. Written out, that would take a term for
 * every subset, so a set is expanded one member at a time, as derivatives reach it.
 *
 * A KIND_SET node matches one more member and all that may follow it. `min_count` is the index of
 * its term_set. The nodes of one text form a list: `left` is the node before, `max_count` the
 * member that was taken there, and `right` the alternation of all keys captured so far.
 *
 * A KIND_CAPTURE node follows a key that may not come again; `right` is the set's node, and
 * `min_count` the member. The key's bytes stay in the matcher, so all keys share their DFA states.
 * Masks do not know those bytes and derive `left`, which stops where they would start to matter. */
#include <stdlib.h>
#include <sys/param.h>

#include "base/memory.h"
#include "text/grammar/rules.h"
#include "text/grammar/terms.h"

enum {
    NO_MEMBER = -1,
    MAX_COUNTED_BYTES = 128,
    /* What may follow a member, as bits. */
    MAY_END = 1,
    MAY_GO_ON = 2,
};

struct tally {
    int *counts; /* by member */
    int n_written;
    int n_missing;  /* of the required members */
    int64_t n_left; /* that could still be written, were there no maximum */
};

static int count_texts(struct rules *rules, term id, int limit, int depth) {
    if (id == TERM_NOTHING || limit <= 1 || depth == MAX_COUNTED_BYTES) {
        return id != TERM_NOTHING;
    }
    int count = terms_node(rules, id)->may_be_empty;
    struct symbols untried = terms_first_symbols(rules, id);
    int n_before = byte_set_count(&untried.bytes);
    term next;
    while (count < limit && n_before > 0 &&
           terms_try_symbol(rules, id, terms_derive, &untried, &next)) {
        int n_alike = n_before - byte_set_count(&untried.bytes);
        n_before -= n_alike;
        count += n_alike * count_texts(rules, next, (limit - count - 1) / n_alike + 1, depth + 1);
    }
    return count < limit ? count : limit;
}

int rules_count_texts(struct rules *rules, term id, int limit) {
    return count_texts(rules, id, limit, 0);
}

term rules_set(struct rules *rules, const struct set_member *members, size_t n_members,
               term separator, int min_count, int max_count) {
    struct byte_set first = {0};
    term required = TERM_EMPTY;
    term optional = TERM_NOTHING;
    int n_required = 0;
    int64_t n_possible = 0;
    for (size_t i = 0; i < n_members; i++) {
        byte_set_unite(&first, &terms_node(rules, members[i].key)->first);
        term text = rules_join(rules, members[i].key, members[i].rest);
        n_possible += text != TERM_NOTHING ? members[i].max_count : 0;
        n_required += members[i].is_required;
        if (members[i].is_required) {
            required = rules_join(rules, text, required);
        } else if (members[i].max_count > 0) {
            optional = rules_either(rules, text, optional);
        }
    }
    min_count = MAX(min_count, 1);
    /* Never derived: it has the set's FIRST bytes, and matches some text if the set does. */
    term start = terms_byte(rules, first);
    term outline = rules_join(rules, required, min_count > n_required ? optional : TERM_EMPTY);
    outline = rules_join(rules, start, outline);
    if (outline == TERM_NOTHING || MAX(min_count, n_required) > MIN(max_count, n_possible)) {
        return TERM_NOTHING;
    }
    rules->sets =
        memory_grow(rules->sets, &rules->set_capacity, rules->n_sets + 1, sizeof *rules->sets);
    rules->sets[rules->n_sets] = (struct term_set){
        .members = memory_copy(members, n_members, sizeof *members),
        .n_members = n_members,
        .separator = separator,
        .sure_start = byte_set_count(&first) == 1 ? start : TERM_EMPTY,
        .min_count = min_count,
        .max_count = max_count,
    };
    struct term_node shape = {
        .kind = KIND_SET, .left = outline, .min_count = rules->n_sets++, .max_count = NO_MEMBER};
    return terms_intern(rules, shape);
}

static const struct term_set *set_of(const struct rules *rules, term state) {
    return &rules->sets[terms_node(rules, state)->min_count];
}

static bool is_live(const struct rules *rules, const struct set_member *member) {
    return member->key != TERM_NOTHING && !terms_node(rules, member->rest)->is_dead;
}

static struct tally take_tally(struct rules *rules, term state) {
    const struct term_set *set = set_of(rules, state);
    struct tally tally = {.counts = memory_new(set->n_members, sizeof(int))};
    for (const struct term_node *node = terms_node(rules, state); node->max_count != NO_MEMBER;
         node = terms_node(rules, node->left)) {
        tally.counts[node->max_count]++;
        tally.n_written++;
    }
    for (size_t i = 0; i < set->n_members; i++) {
        const struct set_member *member = &set->members[i];
        tally.n_missing += member->is_required && tally.counts[i] == 0;
        tally.n_left += is_live(rules, member) ? member->max_count - tally.counts[i] : 0;
    }
    terms_charge(rules, tally.n_written + (int64_t)set->n_members);
    return tally;
}

static term next_state(struct rules *rules, term state, int index, term key) {
    struct term_node shape = {.kind = KIND_SET, .left = state, .max_count = index};
    shape.min_count = terms_node(rules, state)->min_count;
    shape.right = rules_either(rules, key, terms_node(rules, state)->right);
    return terms_intern(rules, shape);
}

static term after_key(struct rules *rules, const struct term_set *set, int index, int sequels,
                      term more) {
    more = sequels & MAY_GO_ON ? rules_join(rules, set->separator, more) : TERM_NOTHING;
    more = rules_either(rules, sequels & MAY_END ? TERM_EMPTY : TERM_NOTHING, more);
    return rules_join(rules, set->members[index].rest, more);
}

static term capture_after_key(struct rules *rules, term state, int index, int sequels) {
    const struct term_set *set = set_of(rules, state);
    /* No byte passes it, yet it is not dead, so a token may end just before it. */
    term barrier = terms_intern(rules, (struct term_node){.kind = KIND_BYTE});
    struct term_node shape = {
        .kind = KIND_CAPTURE, .right = state, .min_count = index, .max_count = sequels};
    shape.left = after_key(rules, set, index, sequels, rules_join(rules, set->sure_start, barrier));
    return terms_intern(rules, shape);
}

/* Keeps to one flat difference, which masks.c has a shortcut for. */
static term unused_keys(struct rules *rules, term keys, term used) {
    struct term_node node = *terms_node(rules, keys);
    if (node.kind == KIND_EXCEPT) {
        keys = node.left;
        used = rules_either(rules, used, node.right);
    }
    return terms_combine(rules, KIND_EXCEPT, keys, used);
}

static term take_member(struct rules *rules, term state, const struct tally *tally, int index) {
    const struct term_set *set = set_of(rules, state);
    const struct set_member *member = &set->members[index];
    int n_written = tally->n_written + 1;
    int n_missing = tally->n_missing - (member->is_required && tally->counts[index] == 0);
    if (!is_live(rules, member) || tally->counts[index] == member->max_count ||
        n_written + n_missing > set->max_count) {
        return TERM_NOTHING;
    }
    int sequels = (n_missing == 0 && n_written >= set->min_count ? MAY_END : 0) |
                  (n_written < set->max_count && tally->n_left > 1 ? MAY_GO_ON : 0);
    if (member->is_distinct) {
        term keys = unused_keys(rules, member->key, terms_node(rules, state)->right);
        return rules_join(rules, keys, capture_after_key(rules, state, index, sequels));
    }
    bool changes_nothing = member->max_count == INT_MAX && set->max_count == INT_MAX &&
                           tally->n_missing == 0 && n_written >= set->min_count;
    term next = changes_nothing ? state : next_state(rules, state, index, TERM_NOTHING);
    return rules_join(rules, member->key, after_key(rules, set, index, sequels, next));
}

term terms_expand_set(struct rules *rules, term state) {
    const struct term_set *set = set_of(rules, state);
    struct tally tally = take_tally(rules, state);
    term choice = TERM_NOTHING;
    for (size_t i = 0; i < set->n_members && tally.n_written + tally.n_left >= set->min_count;
         i++) {
        choice = rules_either(rules, take_member(rules, state, &tally, (int)i), choice);
        if (set->members[i].is_required && tally.counts[i] == 0) {
            break;
        }
    }
    free(tally.counts);
    return choice;
}

term terms_expand_capture(struct rules *rules, term capture) {
    struct term_node node = *terms_node(rules, capture);
    if (rules->captured == TERM_NOTHING) {
        return node.left;
    }
    /* The matcher nests its bytes to the left, and derivatives are cheap the other way round. */
    term key = TERM_EMPTY;
    term bytes = rules->captured;
    for (; terms_node(rules, bytes)->kind == KIND_JOIN; bytes = terms_node(rules, bytes)->left) {
        key = rules_join(rules, terms_node(rules, bytes)->right, key);
    }
    term next = next_state(rules, node.right, node.min_count, rules_join(rules, bytes, key));
    return after_key(rules, set_of(rules, node.right), node.min_count, node.max_count, next);
}
