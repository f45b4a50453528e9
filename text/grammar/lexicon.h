/* A model's vocabulary, arranged as a token trie for building masks. It is built once at start, is
 * read-only after that, and outlives its grammars. */
#ifndef GANNET_TEXT_GRAMMAR_LEXICON_H
#define GANNET_TEXT_GRAMMAR_LEXICON_H

struct lexicon;
struct tokenizer;

/* `vocabulary` is the model's. An id that has no bytes, or over 1024, is never allowed. */
struct lexicon *lexicon_new(const struct tokenizer *tokenizer, int vocabulary);
void lexicon_free(struct lexicon *lexicon);

#endif
