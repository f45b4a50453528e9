/* Random walks through grammars over the tiny tokenizer, which check each mask against the matcher.
 */
#ifndef GANNET_TESTS_FUZZ_WALK_H
#define GANNET_TESTS_FUZZ_WALK_H

#include "tests/support/tiny_tokenizer.h"
#include "text/grammar/grammar.h"

/* Both last as long as the process. */
const struct tokenizer *walk_tokenizer(void);
const struct lexicon *walk_lexicon(void);

/* Moves past a token that the mask allows, and returns it. Negative if the text is complete, or
 * the grammar has passed its limits. */
int32_t walk_step(struct matcher *matcher, unsigned *seed);

/* Takes the rules. Unless grammar_new refuses them, it walks a few times, and calls `check` with
 * each whole text that it passes. */
void walk_rules(struct rules *rules, term start, unsigned seed,
                void (*check)(const char *text, size_t n_bytes));

#endif
