/* The "post_processor" section of tokenizer.json: the special tokens, such as BOS, that go around a
 * text, and whether offsets leave out spaces (trim_offsets). Read-only once read. */
#ifndef GANNET_TEXT_TOKENIZER_POST_PROCESSOR_H
#define GANNET_TEXT_TOKENIZER_POST_PROCESSOR_H

#include "base/json.h"
#include "text/tokenizer/token_range.h"

enum {
    POST_PROCESSOR_MAX_IDS = 32
};

struct post_processor {
    int32_t ids[POST_PROCESSOR_MAX_IDS];
    int n_ids;
    int n_ids_before; /* of the text; the others follow it */
    int n_texts;      /* places for the text that templates have named */
    int n_known_ids;
    bool trim_spaces;
    bool keep_first_space;
};

/* `n_known_ids` is one more than the largest id that a template may name. */
bool post_processor_read(struct post_processor *processor, const cJSON *root, int n_known_ids,
                         struct error *error);
/* For a processor with no template. Either id may be NO_TOKEN. */
void post_processor_surround(struct post_processor *processor, int32_t before, int32_t after);
/* A token's range in `text`, less the spaces at its ends if the file asks for that. */
struct token_range post_processor_trim(const struct post_processor *processor, const char *text,
                                       struct token_range range);

#endif
