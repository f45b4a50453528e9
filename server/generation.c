#include "server/generation.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

static const float MIN_LOGPROB = -9999;

struct generation {
    const struct served_model *model;
    struct order order;
    struct exchange *exchange;
    struct text_stream *text;
    int n_scored;
    int n_generated;
    struct buffer out;
};

static struct delta_token describe(const struct generation *generation,
                                   struct token_logprob token) {
    const struct tokenizer *tokenizer = generation->model->tokenizer;
    struct delta_token described = {
        .id = token.token,
        .logprob = fmaxf(token.logprob, MIN_LOGPROB),
        .is_special = tokenizer_is_special(tokenizer, token.token),
    };
    described.text.data = tokenizer_bytes(tokenizer, token.token, &described.text.length);
    return described;
}

/* Passes on what is in `out`; a whole reply waits for its end. */
static void deliver(struct generation *generation, int status, bool is_last) {
    struct buffer *out = &generation->out;
    if (generation->order.completion.stream) {
        http_stream_write(generation->exchange, out->data, out->length);
        buffer_clear(out);
        if (is_last) {
            http_stream_end(generation->exchange);
        }
    } else if (is_last) {
        http_reply(generation->exchange, status, (struct http_header){0}, out);
    }
}

static void spell(struct generation *generation, const struct delta *delta) {
    struct order *order = &generation->order;
    order->dialect->write(order->reply, &order->completion, delta, &generation->out);
    deliver(generation, HTTP_OK, delta->ending != ENDING_NONE);
}

static void take_prompt_token(struct generation *generation, struct token_logprob token) {
    struct delta delta = {.kind = DELTA_PROMPT,
                          .index = generation->n_scored++,
                          .token = describe(generation, token)};
    spell(generation, &delta);
}

static enum ending find_ending(const struct generation *generation, const struct event *event) {
    if (event->finish != FINISH_STOP_TOKEN) {
        return event->finish == FINISH_LENGTH ? ENDING_LENGTH : ENDING_NONE;
    }
    const struct engine_info *info = generation->model->info;
    for (int i = 0; i < info->n_eos_tokens; i++) {
        if (info->eos_tokens[i] == event->result.chosen.token) {
            return ENDING_EOS;
        }
    }
    return ENDING_STOP;
}

static enum text_position find_position(enum ending ending, bool keep_stop) {
    if (ending == ENDING_EOS || (ending == ENDING_STOP && !keep_stop)) {
        return TEXT_EOS;
    }
    return ending == ENDING_NONE ? TEXT_MORE : TEXT_LAST;
}

static bool take_token(struct generation *generation, const struct event *event) {
    const struct completion *completion = &generation->order.completion;
    enum ending ending = find_ending(generation, event);
    struct text_step step = text_stream_push(generation->text, event->result.chosen.token,
                                             find_position(ending, completion->keep_stop));
    struct delta_token top[MAX_TOP_LOGPROBS];
    struct delta delta = {
        .kind = DELTA_TOKEN,
        .index = generation->n_generated++,
        .token = describe(generation, event->result.chosen),
        .top = top,
        .n_top = completion->sampling.n_top_logprobs,
        .text = step.delta,
        .ending = step.hit_stop ? ENDING_STOP : ending,
    };
    delta.token.text = step.token_text;
    for (int i = 0; i < delta.n_top; i++) {
        top[i] = describe(generation, event->result.top[i]);
    }
    spell(generation, &delta);
    return delta.ending != ENDING_NONE;
}

static void take_failure(struct generation *generation, enum finish finish) {
    const char *message = finish == FINISH_BAD_LOGITS
                              ? "the model's logits were not finite, or left no token to choose"
                              : "the device has failed";
    bool stream = generation->order.completion.stream;
    struct buffer *out = &generation->out;
    buffer_append_text(out, stream ? "data: " : "");
    int status = generation->order.dialect->write_failure(FAILURE_GENERATION, message, out);
    buffer_append_text(out, stream ? "\n\n" : "");
    deliver(generation, status, true);
}

bool generation_take(struct generation *generation, const struct event *event) {
    if (event->kind == EVENT_END) {
        take_failure(generation, event->finish);
        return true;
    }
    if (event->kind == EVENT_PROMPT_TOKEN) {
        take_prompt_token(generation, event->result.chosen);
        return false;
    }
    return take_token(generation, event);
}

static struct text_stream *open_text(const struct tokenizer *tokenizer,
                                     const struct completion *completion) {
    struct text_view strings[COMPLETION_MAX_STOPS];
    for (int i = 0; i < completion->n_stops; i++) {
        strings[i] = (struct text_view){completion->stops[i].data, completion->stops[i].length};
    }
    struct text_stops stops = {.strings = strings,
                               .n_strings = (size_t)completion->n_stops,
                               .keep = completion->keep_stop,
                               .min_tokens = completion->min_tokens};
    return text_stream_new(tokenizer, stops);
}

struct generation *generation_new(const struct served_model *model, const struct order *order,
                                  struct exchange *exchange) {
    const struct completion *completion = &order->completion;
    struct generation *generation = memory_new(1, sizeof(*generation));
    generation->model = model;
    generation->order = *order;
    generation->exchange = exchange;
    generation->text = open_text(model->tokenizer, completion);
    if (completion->stream) {
        http_stream_begin(exchange);
    }
    if (completion->score_prompt) {
        /* The engine has no event for the first token, which nothing predicts. */
        take_prompt_token(generation, (struct token_logprob){.token = completion->prompt.ids[0]});
    }
    return generation;
}

void generation_free(struct generation *generation) {
    order_free(&generation->order);
    text_stream_free(generation->text);
    buffer_free(&generation->out);
    free(generation);
}
