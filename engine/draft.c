#include "engine/draft.h"

#include <sys/param.h>

#include "engine/core.h"
#include "engine/sequence.h"

/* The two models may pad their vocabularies differently. */
static bool knows_tokens(const struct sequence *sequence, int vocabulary) {
    int32_t largest = 0;
    for (int i = 0; i < sequence->n_tokens; i++) {
        largest = MAX(largest, sequence->tokens[i]);
    }
    for (int i = 0; i < sequence->request.n_biases; i++) {
        largest = MAX(largest, sequence->request.biases[i].token);
    }
    return largest < vocabulary;
}

static void ask(struct core *core, const struct sequence *sequence, int id) {
    const struct request *asker = &sequence->request;
    struct request request = {
        .id = id,
        .prompt = sequence->tokens,
        .n_prompt = sequence->n_tokens,
        .max_tokens = MIN(sequence->guess.count, core->limits.max_context - sequence->n_tokens),
        .sampling = asker->sampling,
        .typical_p = asker->typical_p,
        .biases = asker->biases,
        .n_biases = asker->n_biases,
        .cache_salt = asker->cache_salt,
        .kinship = {asker->id + 1, asker->id + 1, asker->id + 1},
    };
    request.sampling.n_top_logprobs = 0;
    if (request.max_tokens > 0 && knows_tokens(sequence, core->forward.model->vocabulary)) {
        core_add(core, sequence_new(&request));
    }
}

static void take_guesses(struct draft *draft, const struct step *step) {
    size_t n_events;
    const struct event *events = core_take_events(draft->core, &n_events);
    for (size_t i = 0; i < n_events; i++) {
        struct sequence *sequence = step->spans[events[i].request_id].sequence;
        int32_t token = events[i].result.chosen.token;
        if (events[i].kind == EVENT_TOKEN) {
            sequence->tokens[sequence->n_tokens + sequence->guess.count++] =
                MIN(token, draft->vocabulary - 1);
        }
    }
}

void draft_guess(void *context, const struct step *step) {
    struct draft *draft = context;
    for (int i = 0; i < step->n_spans; i++) {
        ask(draft->core, step->spans[i].sequence, i);
        step->spans[i].sequence->guess.count = 0;
    }
    while (!draft->has_failed && core_is_busy(draft->core)) {
        draft->has_failed = !core_advance(draft->core, &draft->error);
        take_guesses(draft, step);
    }
}
