/* The grammar builder. Its terms are extended regular expressions (with intersection and
 * difference) over bytes and special tokens, plus recursion, which makes them context-free. The
 * regex, JSON Schema and tool-call front ends all compile to these calls. One thread at a time.
 *
 * No call fails: past the limit on size they give TERM_NOTHING, and grammar_new then refuses. */
#ifndef GANNET_TEXT_GRAMMAR_RULES_H
#define GANNET_TEXT_GRAMMAR_RULES_H

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "text/grammar/term.h"

struct rules;

enum {
    LAST_CHARACTER = 0x10FFFF,
    MAX_DIVISOR = 4096,
};

struct character_range {
    uint32_t first;
    uint32_t last;
};

enum spelling {
    SPELLING_PLAIN, /* UTF-8 */
    SPELLING_JSON,  /* as inside a JSON string: quotes, backslashes and controls are escaped */
};

struct rules *rules_new(void);
void rules_free(struct rules *rules);
/* Once any thread sets the flag, compiling stops as if it had passed its limit. The flag, which may
 * be NULL, is read until grammar_new returns. */
void rules_set_cancel_flag(struct rules *rules, const atomic_bool *is_cancelled);
/* Counts a front end's own work, in steps of about one short string comparison. All the schemas and
 * patterns of a grammar share one cap. False, so that the caller can stop early, once any limit has
 * been passed or the cancel flag is set. */
bool rules_spend(struct rules *rules, size_t n_steps);

term rules_bytes(struct rules *rules, const char *bytes, size_t n_bytes);
/* One character from the ranges, which may overlap and come in any order. Never a surrogate. */
term rules_character(struct rules *rules, const struct character_range *ranges, size_t n_ranges,
                     enum spelling spelling);
/* One special token, which no bytes match. */
term rules_token(struct rules *rules, int32_t id);

term rules_join(struct rules *rules, term first, term second);
term rules_either(struct rules *rules, term one, term other);
/* Its cost does not grow with the counts. */
term rules_repeat(struct rules *rules, term item, int min_count, int max_count);
/* For these two, neither side may reach a declared term or a set. */
term rules_both(struct rules *rules, term one, term other);
term rules_except(struct rules *rules, term kept, term removed);

/* One or more members in any order, with separators between them. `max_count` may be INT_MAX. */
term rules_set(struct rules *rules, const struct set_member *members, size_t n_members,
               term separator, int min_count, int max_count);
/* A lower bound, of at most `limit`, on the texts of a term that rules_both could take. It is exact
 * unless they are long. */
int rules_count_texts(struct rules *rules, term id, int limit);
/* Digits, with a point only if there are places, that are a multiple of divisor / 10^n_places. It
 * takes malformed numbers too, and is for use as the second side of rules_both or rules_except. */
term rules_multiple(struct rules *rules, int divisor, int n_places);

/* For recursion: a term that may be used before it is defined. grammar_new refuses one that
 * reaches itself without passing a byte. */
term rules_declare(struct rules *rules);
void rules_define(struct rules *rules, term declared, term definition);

#endif
