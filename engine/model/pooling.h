/* How an embedding model turns hidden states into one vector, from the files that
 * sentence-transformers saves. A folder without modules.json generates text. Any thread. */
#ifndef GANNET_ENGINE_MODEL_POOLING_H
#define GANNET_ENGINE_MODEL_POOLING_H

#include "base/json.h"

enum pooling_mode {
    POOLING_NONE,
    POOLING_LAST_TOKEN,
    POOLING_MEAN,
};

/* How a prompt and an input become what is tokenized. */
enum pooling_input {
    POOLING_TEXT,     /* one follows the other */
    POOLING_MESSAGES, /* as the system's and the user's messages to the chat template */
    POOLING_PARTS,    /* likewise, with each content a list of one part */
};

/* A zeroed one is POOLING_NONE. */
struct pooling {
    enum pooling_mode mode;
    enum pooling_input input;
    bool normalizes;             /* to a length of 1 */
    bool skips_prompt;           /* the mean leaves out the prompt's tokens */
    int max_tokens;              /* of an input, as it was trained; INT_MAX if no file says */
    bool truncates_left;         /* it keeps the end of a text */
    cJSON *prompts;              /* an object of the texts that may precede an input, or NULL */
    const cJSON *default_prompt; /* one of those, or NULL */
};

/* Refuses by name what would give other vectors than sentence-transformers does. The caller frees
 * it, after a failure too. */
bool pooling_read(const char *folder, struct pooling *pooling, struct error *error);
void pooling_free(struct pooling *pooling);

#endif
