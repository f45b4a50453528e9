#include "engine/decode/draft.h"

#include <sys/param.h>

#include "engine/core.h"
#include "engine/schedule/sequence.h"

/* The two models may pad their vocabularies differently. */
static bool knows_tokens(const struct sequence *sequence, int vocabulary) {
    int32_t largest = 0;
    for (int i = 0; i < sequence->n_tokens; i++) {
        largest = MAX(largest, sequence->tokens[i]);
    }
    for (int i = 0; i < sequence->request.n_biases; i++) {
        largest = MAX(largest, sequence->request.biases[i].token);
    }
    for (int i = 0; i < sequence->request.n_stop_tokens; i++) {
        largest = MAX(largest, sequence->request.stop_tokens[i]);
    }
    return largest < vocabulary;
}

static void ask(struct core *core, const struct sequence *asker, int id) {
    int n_generated = asker->n_tokens - asker->request.n_prompt;
    int count = MIN(asker->guess.count, core->limits.max_context - asker->n_tokens);
    if (count < 1 || !knows_tokens(asker, core->forward.model->vocabulary)) {
        return;
    }
    uint64_t name = asker->request.id + 1;
    struct request request = asker->request;
    request.id = id;
    request.max_tokens = n_generated + count;
    request.sampling.n_top_logprobs = 0;
    request.grammar = NULL;
    request.kinship = (struct kinship){name, name, name};
    struct sequence *sequence = sequence_new(&request);
    sequence_skip(sequence, asker->tokens + request.n_prompt, n_generated);
    core_add(core, sequence);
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
