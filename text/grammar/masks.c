#include "text/grammar/masks.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "text/grammar/plain.h"

enum {
    MAX_LONE_PROOFS = 4,
    MIN_COMPARED_BYTES = 20, /* a place that takes fewer of ASCII is quick to walk */
    MIN_CACHED_STEPS = 1500, /* a shorter walk is not worth the memory */
    SLICE_STEPS = 1024,      /* between looks at the clock */
};

void mask_cache_free(struct mask_cache *cache) {
    for (int i = 0; i < N_CACHED_MASKS; i++) {
        free(cache->masks[i].words);
    }
    *cache = (struct mask_cache){0};
}

/* The term's mask, or else the one to replace. */
static struct cached_mask *find_mask(struct mask_cache *cache, term id) {
    struct cached_mask *oldest = cache->masks;
    for (struct cached_mask *mask = cache->masks; mask < cache->masks + N_CACHED_MASKS; mask++) {
        if (mask->id == id) {
            return mask;
        }
        oldest = mask->last_use < oldest->last_use ? mask : oldest;
    }
    return oldest;
}

/* No token is long enough to see a far limit on a count. Without it, the many places in a long
 * string share one mask. */
static term drop_far_counts(struct rules *rules, term id, int horizon) {
    struct term_node stack = rules->nodes[id];
    bool is_join = stack.kind == KIND_JOIN;
    struct term_node head = is_join ? rules->nodes[stack.left] : stack;
    if (head.kind != KIND_REPEAT || (head.max_count <= horizon && head.min_count <= horizon)) {
        return id;
    }
    int min_count = head.min_count < horizon ? head.min_count : horizon;
    return rules_join(rules, rules_repeat(rules, head.left, min_count, REPEAT_UNBOUNDED),
                      is_join ? stack.right : TERM_EMPTY);
}

/* If one alternative takes every plain token then so does the choice, and one is far quicker to
 * follow than all at once. */
static int find_reach(struct automaton *automaton, term id) {
    term rest = id;
    for (int i = 0; i < MAX_LONE_PROOFS; i++) {
        struct term_node choice = automaton->rules->nodes[rest];
        bool is_last = choice.kind != KIND_EITHER;
        term alternative = is_last ? rest : choice.left;
        if (alternative != id &&
            plain_reach(automaton, automaton_row(automaton, alternative)) == MAX_PLAIN_LENGTH) {
            return MAX_PLAIN_LENGTH;
        }
        if (is_last) {
            break;
        }
        rest = choice.right;
    }
    return plain_reach(automaton, automaton_row(automaton, id));
}

/* Starts the mask with the tokens that are too short to tell the row from the last one walked, as
 * most are when only a count has changed. Returns their greatest length. */
static int copy_short_tokens(const struct mask_cache *cache, struct automaton *automaton,
                             const struct lexicon *lexicon, row_id row, uint32_t *mask) {
    const struct cached_mask *like = cache->last_walked;
    const struct byte_set *first = &automaton->rules->nodes[automaton->rows[row].id].first;
    int n_ascii = __builtin_popcountll(first->words[0]) + __builtin_popcountll(first->words[1]);
    if (!like || n_ascii < MIN_COMPARED_BYTES) {
        memset(mask, 0, lexicon->mask_words * sizeof *mask);
        return 0;
    }
    row_id like_row = automaton_row(automaton, like->id);
    int n_bytes = automaton_agreement(automaton, row, like_row, MAX_SHORT_BYTES);
    const uint32_t *is_short = lexicon->short_masks + n_bytes * lexicon->mask_words;
    for (size_t i = 0; i < lexicon->mask_words; i++) {
        mask[i] = like->words[i] & is_short[i];
    }
    return n_bytes;
}

/* Adds the trie's tokens that the row takes, from `next_node` on, but for those of up to
 * `known_bytes`. Returns the number of steps. */
static size_t walk(struct automaton *automaton, const struct trie *trie, row_id from,
                   double deadline_seconds, struct mask_progress *progress, uint32_t *mask) {
    row_id path[MAX_TOKEN_BYTES + 1] = {from};
    const struct trie_node *nodes = trie->nodes;
    const struct trie_node *stop = nodes + trie->n_nodes;
    const struct mask_progress start = *progress;
    size_t n_steps = 0;
    for (const struct trie_node *node = nodes; node < stop; n_steps++) {
        if (n_steps % SLICE_STEPS == 0 && (node - nodes > start.next_node || !start.is_paused) &&
            system_seconds() > deadline_seconds) {
            progress->is_paused = true;
            progress->next_node = node - nodes;
            return n_steps;
        }
        row_id to = node->longest_bytes <= start.known_bytes || node->after <= start.next_node
                        ? ROW_DEAD
                        : automaton_step(automaton, path[node->depth], node->byte);
        if (to == ROW_DEAD) {
            node = nodes + node->after;
        } else {
            path[node->depth + 1] = to;
            mask[node->token / 32] |= (uint32_t)node->is_token << node->token % 32;
            node++;
        }
    }
    progress->is_paused = false;
    return n_steps;
}

/* Starts the mask with all that is known without a walk. */
static struct mask_progress begin_mask(const struct mask_cache *cache, struct automaton *automaton,
                                       const struct lexicon *lexicon, term id, uint32_t *mask) {
    row_id row = automaton_row(automaton, id);
    int reach = find_reach(automaton, id);
    if (reach == NOT_PLAIN) {
        return (struct mask_progress){.known_bytes =
                                          copy_short_tokens(cache, automaton, lexicon, row, mask)};
    }
    memcpy(mask, lexicon->plain_masks + reach * lexicon->mask_words,
           lexicon->mask_words * sizeof *mask);
    return (struct mask_progress){.is_plain = true};
}

static void allow_special_tokens(struct rules *rules, term id, uint32_t *mask) {
    for (size_t i = 0; rules->nodes[id].may_start_with_token && i < rules->n_tokens; i++) {
        struct byte_set alike = {0};
        if (terms_derive(rules, id, N_BYTES + rules->tokens[i], &alike) != TERM_NOTHING) {
            mask_allow(mask, rules->tokens[i]);
        }
    }
}

void mask_fill(struct mask_cache *cache, struct automaton *automaton, const struct lexicon *lexicon,
               term id, double deadline_seconds, struct mask_progress *progress, uint32_t *mask) {
    struct rules *rules = automaton->rules;
    size_t n_bytes = lexicon->mask_words * sizeof *mask;
    id = drop_far_counts(rules, id, lexicon->longest_bytes + 1);
    if (rules->is_spent) {
        return;
    }
    struct cached_mask *cached = find_mask(cache, id);
    if (cached->id == id) {
        cached->last_use = ++cache->n_uses;
        memcpy(mask, cached->words, n_bytes);
        progress->is_paused = false;
        return;
    }
    if (!progress->is_paused) {
        *progress = begin_mask(cache, automaton, lexicon, id, mask);
    }
    size_t n_steps = walk(automaton, progress->is_plain ? &lexicon->not_plain : &lexicon->all,
                          automaton_row(automaton, id), deadline_seconds, progress, mask);
    if (progress->is_paused) {
        return;
    }
    allow_special_tokens(rules, id, mask);
    if ((n_steps >= MIN_CACHED_STEPS || progress->next_node > 0) && !rules->is_spent) {
        free(cached->words);
        *cached = (struct cached_mask){id, ++cache->n_uses, memory_copy(mask, n_bytes, 1)};
        cache->last_walked = progress->is_plain ? cache->last_walked : cached;
    }
}
