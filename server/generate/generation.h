/* Incremental detokenization for one request: turns the engine's token events into a transcript,
 * finding stop strings, reasoning and tool calls on the way. One thread at a time. */
#ifndef GANNET_SERVER_GENERATE_GENERATION_H
#define GANNET_SERVER_GENERATE_GENERATION_H

#include "server/generate/transcript.h"
#include "server/observe/record.h"

struct generation {
    struct transcript transcript;
    enum finish failure; /* FINISH_NONE, or why the engine gave up on a choice */
    struct choice *choices;
    size_t n_grammar_bytes; /* what the engine holds for the constraints of its open choices */
};

/* The model and the prepared completion must outlive it. */
struct generation *generation_new(const struct served_model *model,
                                  const struct completion *completion);
/* Harmless for NULL. */
void generation_free(struct generation *generation);
/* The most memory that its stop-string matchers take, until the last choice ends. */
size_t generation_count_working_bytes(const struct generation *generation);

enum progress {
    PROGRESS_MORE,
    PROGRESS_CHOICE_ENDED, /* which a stop string brings about before the engine knows */
    PROGRESS_REPLY_ENDED,  /* with its last choice, or with a failure of any */
};

/* Takes an event of a choice that has not ended, and counts it in the record. */
enum progress generation_take(struct generation *generation, int choice, const struct event *event,
                              struct record *record, double now_seconds);

#endif
