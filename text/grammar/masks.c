#include "text/grammar/masks.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "text/grammar/plain.h"
#include "text/grammar/rules.h"

enum {
    MAX_LONE_PROOFS = 4,
    MIN_COMPARED_BYTES = 20, /* a state that takes fewer ASCII bytes is quick to walk */
    MIN_CACHED_STEPS = 1500, /* a shorter walk is not worth the memory */
    SLICE_STEPS = 1024,      /* between looks at the clock */
};

void mask_cache_roll_back(struct mask_cache *cache, size_t n_changes) {
    while (cache->n_changes > n_changes) {
        const struct mask_change *change = &cache->journal[--cache->n_changes];
        if (change->was_replaced) {
            free(change->entry->words);
        }
        *change->entry = change->before;
        cache->last_walked = change->last_walked;
    }
}

void mask_cache_drop_journal(struct mask_cache *cache) {
    for (size_t i = 0; i < cache->n_changes; i++) {
        if (cache->journal[i].was_replaced) {
            free(cache->journal[i].before.words);
        }
    }
    cache->n_changes = 0;
}

size_t mask_cache_count_bytes(const struct mask_cache *cache, const struct lexicon *lexicon) {
    size_t n_masks = 0;
    for (int i = 0; i < N_CACHED_MASKS; i++) {
        n_masks += cache->masks[i].words != NULL;
    }
    return n_masks * lexicon->mask_words * sizeof(uint32_t);
}

void mask_cache_free(struct mask_cache *cache) {
    mask_cache_drop_journal(cache);
    free(cache->journal);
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

/* Makes the entry the most recently used, with these words: its own, or new ones that it takes. */
static void use_entry(struct mask_cache *cache, const struct rules *rules,
                      struct cached_mask *entry, term id, uint32_t *words) {
    bool is_replaced = words != entry->words;
    if (rules->has_checkpoints) {
        cache->journal = memory_grow(cache->journal, &cache->journal_capacity, cache->n_changes + 1,
                                     sizeof *cache->journal);
        cache->journal[cache->n_changes++] =
            (struct mask_change){entry, *entry, cache->last_walked, is_replaced};
    } else if (is_replaced) {
        free(entry->words);
    }
    entry->id = id;
    entry->last_use = ++cache->n_uses;
    entry->words = words;
}

/* No token is long enough to see a far limit on a count. Without it, the many places in a long
 * string share one mask. */
static term drop_far_counts(struct rules *rules, term id, int horizon) {
    struct term_node stack = *terms_node(rules, id);
    bool is_join = stack.kind == KIND_JOIN;
    struct term_node head = is_join ? *terms_node(rules, stack.left) : stack;
    if (head.kind != KIND_REPEAT || (head.max_count <= horizon && head.min_count <= horizon)) {
        return id;
    }
    int min_count = head.min_count < horizon ? head.min_count : horizon;
    return rules_join(rules, rules_repeat(rules, head.left, min_count, REPEAT_UNBOUNDED),
                      is_join ? stack.right : TERM_EMPTY);
}

static term head_of(const struct rules *rules, term id) {
    const struct term_node *node = terms_node(rules, id);
    return node->kind == KIND_JOIN ? node->left : id;
}

/* The loop with which an alternative starts, if only finitely many of its texts are left out, as in
 * "any key but these". Every prefix of the loop can then be completed. Else TERM_NOTHING. */
static term find_nearly_free_loop(const struct rules *rules, term id) {
    while (id != TERM_NOTHING) {
        const struct term_node *choice = terms_node(rules, id);
        bool is_last = choice->kind != KIND_EITHER;
        const struct term_node *head =
            terms_node(rules, head_of(rules, is_last ? id : choice->left));
        if (head->kind == KIND_EXCEPT && !terms_node(rules, head->right)->may_loop) {
            term loop = head_of(rules, head->left);
            const struct term_node *node = terms_node(rules, loop);
            if (node->kind == KIND_REPEAT && node->max_count == REPEAT_UNBOUNDED) {
                return loop;
            }
        }
        id = is_last ? TERM_NOTHING : choice->right;
    }
    return TERM_NOTHING;
}

/* If one alternative takes every plain token then so does the choice, and one is far quicker to
 * follow than all at once. */
static int find_reach(struct dfa *dfa, term id) {
    term loop = find_nearly_free_loop(dfa->rules, id);
    if (loop != TERM_NOTHING && plain_reach(dfa, dfa_state_of(dfa, loop)) == MAX_PLAIN_LENGTH) {
        return MAX_PLAIN_LENGTH;
    }
    term rest = id;
    for (int i = 0; i < MAX_LONE_PROOFS; i++) {
        struct term_node choice = *terms_node(dfa->rules, rest);
        bool is_last = choice.kind != KIND_EITHER;
        term alternative = is_last ? rest : choice.left;
        if (alternative != id &&
            plain_reach(dfa, dfa_state_of(dfa, alternative)) == MAX_PLAIN_LENGTH) {
            return MAX_PLAIN_LENGTH;
        }
        if (is_last) {
            break;
        }
        rest = choice.right;
    }
    return plain_reach(dfa, dfa_state_of(dfa, id));
}

/* Starts the mask with the tokens that are too short to tell the state from the last one walked, as
 * most are when only a count has changed. Returns their greatest length. */
static int copy_short_tokens(const struct mask_cache *cache, struct dfa *dfa,
                             const struct lexicon *lexicon, dfa_state state, uint32_t *mask) {
    const struct cached_mask *like = cache->last_walked;
    const struct byte_set *first = &terms_node(dfa->rules, dfa->states[state].id)->first;
    int n_ascii = __builtin_popcountll(first->words[0]) + __builtin_popcountll(first->words[1]);
    if (!like || n_ascii < MIN_COMPARED_BYTES) {
        memset(mask, 0, lexicon->mask_words * sizeof *mask);
        return 0;
    }
    dfa_state like_state = dfa_state_of(dfa, like->id);
    int n_bytes = dfa_agreement(dfa, state, like_state, MAX_SHORT_BYTES);
    const uint32_t *is_short = lexicon->short_masks + n_bytes * lexicon->mask_words;
    for (size_t i = 0; i < lexicon->mask_words; i++) {
        mask[i] = like->words[i] & is_short[i];
    }
    return n_bytes;
}

/* Adds the trie's tokens that the state at the start of `path` takes, from `next_node` on, but for
 * those of up to `known_bytes`. */
static void walk(struct dfa *dfa, const struct trie *trie, dfa_state *path, double deadline_seconds,
                 struct mask_progress *progress, uint32_t *mask) {
    const struct trie_node *nodes = trie->nodes;
    const struct trie_node *stop = nodes + trie->n_nodes;
    const struct trie_node *node = nodes + progress->next_node;
    int known_bytes = progress->known_bytes;
    uint32_t n_steps = progress->n_steps;
    /* A walk that goes on after a pause takes a slice whatever the time. */
    bool is_late = !progress->is_paused && system_seconds() > deadline_seconds;
    while (node < stop && !is_late) {
        for (uint32_t end = n_steps + SLICE_STEPS; node < stop && n_steps < end; n_steps++) {
            dfa_state to = node->longest_bytes <= known_bytes
                               ? STATE_DEAD
                               : dfa_step(dfa, path[node->depth], node->byte);
            if (to == STATE_DEAD) {
                node = nodes + node->after;
            } else {
                path[node->depth + 1] = to;
                mask[node->token / 32] |= (uint32_t)node->is_token << node->token % 32;
                node++;
            }
        }
        is_late = node < stop && system_seconds() > deadline_seconds;
    }
    progress->is_paused = node < stop;
    progress->next_node = node - nodes;
    progress->n_steps = n_steps;
}

/* Starts the mask with all that is known without a walk. */
static struct mask_progress begin_mask(struct mask_cache *cache, struct dfa *dfa,
                                       const struct lexicon *lexicon, term id, uint32_t *mask) {
    dfa_state state = dfa_state_of(dfa, id);
    cache->path[0] = state;
    int reach = find_reach(dfa, id);
    struct mask_progress progress = {.id = id, .is_plain = reach != NOT_PLAIN};
    if (progress.is_plain) {
        memcpy(mask, lexicon->plain_masks + reach * lexicon->mask_words,
               lexicon->mask_words * sizeof *mask);
    } else {
        progress.known_bytes = copy_short_tokens(cache, dfa, lexicon, state, mask);
    }
    return progress;
}

static void allow_special_tokens(struct rules *rules, term id, uint32_t *mask) {
    for (size_t i = 0; terms_node(rules, id)->may_start_with_token && i < rules->n_tokens; i++) {
        struct byte_set alike = {0};
        if (terms_derive(rules, id, N_BYTES + rules->tokens[i], &alike) != TERM_NOTHING) {
            mask_allow(mask, rules->tokens[i]);
        }
    }
}

void mask_fill(struct mask_cache *cache, struct dfa *dfa, const struct lexicon *lexicon, term id,
               double deadline_seconds, struct mask_progress *progress, uint32_t *mask) {
    struct rules *rules = dfa->rules;
    size_t n_bytes = lexicon->mask_words * sizeof *mask;
    if (!progress->is_paused) {
        id = drop_far_counts(rules, id, lexicon->longest_bytes + 1);
        if (rules->is_spent) {
            return;
        }
        struct cached_mask *cached = find_mask(cache, id);
        if (cached->id == id) {
            use_entry(cache, rules, cached, id, cached->words);
            memcpy(mask, cached->words, n_bytes);
            return;
        }
        *progress = begin_mask(cache, dfa, lexicon, id, mask);
    }
    walk(dfa, progress->is_plain ? &lexicon->not_plain : &lexicon->all, cache->path,
         deadline_seconds, progress, mask);
    if (progress->is_paused) {
        return;
    }
    allow_special_tokens(rules, progress->id, mask);
    if (progress->n_steps >= MIN_CACHED_STEPS && !rules->is_spent) {
        struct cached_mask *entry = find_mask(cache, progress->id);
        use_entry(cache, rules, entry, progress->id, memory_copy(mask, n_bytes, 1));
        cache->last_walked = progress->is_plain ? cache->last_walked : entry;
    }
}
