#include "server/api/generation.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "server/observe/record.h"

static const float MIN_LOGPROB = -9999;
static const struct text_view NO_TEXT = {"", 0};

/* Its streams exist only from its first event to its last, so a long queue holds none. */
struct choice {
    struct text_stream *text;
    struct reply_stream *parts; /* under splits_reply */
    int n_scored;
    int n_generated;
    int n_calls;
    double last_token_seconds;
    /* A marker that is a special token ends one text and begins another, or it would overtake what
     * is held back as the possible start of a stop string. */
    bool is_at_marker;
};

struct generation {
    const struct served_model *model;
    struct order order;
    struct exchange *exchange;
    struct record *record; /* the exchange's */
    struct choice *choices;
    int n_open;
    bool is_streaming; /* the headers have been given */
    struct usage usage;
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

static void begin_stream_once(struct generation *generation) {
    if (!generation->is_streaming) {
        generation->is_streaming = true;
        http_stream_begin(generation->exchange);
    }
}

/* Passes on what is in `out`; a whole reply waits for its end. */
static void deliver(struct generation *generation, bool is_last) {
    struct buffer *out = &generation->out;
    if (generation->order.completion.stream) {
        begin_stream_once(generation);
        http_stream_write(generation->exchange, out->data, out->length);
        buffer_clear(out);
        if (is_last) {
            http_stream_end(generation->exchange);
        }
    } else if (is_last) {
        http_reply(generation->exchange, HTTP_OK, (struct http_header){0}, out);
    }
}

static void close_choice(struct choice *choice) {
    text_stream_free(choice->text);
    reply_stream_free(choice->parts);
    *choice = (struct choice){0};
}

static enum progress spell(struct generation *generation, struct delta *delta) {
    struct order *order = &generation->order;
    bool has_ended = delta->ending != ENDING_NONE;
    generation->n_open -= has_ended;
    delta->is_last = generation->n_open == 0;
    delta->usage = generation->usage;
    order->dialect->write(order->reply, &order->completion, delta, &generation->out);
    deliver(generation, delta->is_last);
    if (!has_ended) {
        return PROGRESS_MORE;
    }
    close_choice(&generation->choices[delta->choice]);
    return delta->is_last ? PROGRESS_REPLY_ENDED : PROGRESS_CHOICE_ENDED;
}

static void begin_text(const struct generation *generation, struct choice *choice) {
    const struct completion *completion = &generation->order.completion;
    struct text_view strings[COMPLETION_MAX_STOPS];
    for (int i = 0; i < completion->n_stops; i++) {
        strings[i] = (struct text_view){completion->stops[i].data, completion->stops[i].length};
    }
    struct text_stops stops = {.strings = strings,
                               .n_strings = (size_t)completion->n_stops,
                               .keep = completion->keep_stop,
                               .min_tokens = completion->min_tokens - choice->n_generated};
    text_stream_free(choice->text);
    choice->text = text_stream_new(generation->model->tokenizer, stops);
}

static void open_choice(struct generation *generation, int index) {
    const struct completion *completion = &generation->order.completion;
    struct choice *choice = &generation->choices[index];
    begin_text(generation, choice);
    if (completion->splits_reply) {
        choice->parts = reply_stream_new(completion->form);
    }
    if (completion->score_prompt) {
        /* The engine has no event for the first token, which nothing predicts. */
        struct token_logprob first = {.token = completion_prompt(completion, index)->tokens.ids[0]};
        struct delta delta = {.kind = DELTA_PROMPT,
                              .choice = index,
                              .index = choice->n_scored++,
                              .token = describe(generation, first),
                              .text = NO_TEXT};
        spell(generation, &delta);
    }
}

static enum ending find_ending(const struct generation *generation, const struct event *event) {
    if (event->finish == FINISH_GRAMMAR) {
        return ENDING_EOS;
    }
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

static enum text_position find_position(enum finish finish, enum ending ending, bool keep_stop) {
    if (finish == FINISH_STOP_TOKEN && (ending == ENDING_EOS || !keep_stop)) {
        return TEXT_EOS;
    }
    return ending == ENDING_NONE ? TEXT_MORE : TEXT_LAST;
}

static void split_reply(struct choice *choice, bool allows_many_calls, struct delta *delta) {
    struct text_view special = delta->token.is_special ? delta->token.text : NO_TEXT;
    delta->pieces =
        reply_stream_push(choice->parts, delta->text, special, delta->ending != ENDING_NONE);
    for (size_t i = 0; i < delta->pieces.count && !allows_many_calls; i++) {
        if (delta->pieces.pieces[i].part == REPLY_CALL && ++choice->n_calls > 1) {
            delta->pieces.count = i;
            delta->ending = ENDING_EOS;
        }
    }
}

static void add_text(struct generation *generation, const struct event *event,
                     struct delta *delta) {
    const struct completion *completion = &generation->order.completion;
    struct choice *choice = &generation->choices[delta->choice];
    enum ending ending = find_ending(generation, event);
    if (choice->is_at_marker) {
        begin_text(generation, choice);
    }
    choice->is_at_marker = choice->parts != NULL && delta->token.is_special &&
                           reply_stream_is_marker(delta->token.text);
    enum text_position position = find_position(event->finish, ending, completion->keep_stop);
    if (choice->is_at_marker && position == TEXT_MORE) {
        position = TEXT_LAST;
    }
    struct text_step step = text_stream_push(choice->text, delta->token.id, position);
    delta->token.text = step.token_text;
    delta->text = step.delta;
    delta->ending = step.hit_stop ? ENDING_STOP : ending;
    if (choice->parts != NULL) {
        split_reply(choice, completion->chat.allows_many_calls, delta);
    }
}

static enum progress take_token(struct generation *generation, int index,
                                const struct event *event) {
    struct choice *choice = &generation->choices[index];
    struct delta_token top[MAX_TOP_LOGPROBS];
    struct delta delta = {
        .choice = index,
        .token = describe(generation, event->result.chosen),
        .top = top,
        .n_top = generation->order.completion.sampling.n_top_logprobs,
        .text = NO_TEXT,
    };
    for (int i = 0; i < delta.n_top; i++) {
        top[i] = describe(generation, event->result.top[i]);
    }
    if (event->kind == EVENT_PROMPT_TOKEN) {
        delta.kind = DELTA_PROMPT;
        delta.index = choice->n_scored++;
    } else {
        delta.kind = DELTA_TOKEN;
        add_text(generation, event, &delta);
        delta.index = choice->n_generated++;
        generation->usage.completion_tokens++;
    }
    return spell(generation, &delta);
}

/* In a stream a failure is the last event, but one that never left the queue gets a status. */
static void fail(struct generation *generation, enum failure failure, const char *message) {
    if (generation->order.completion.stream && failure != FAILURE_OVERLOADED) {
        begin_stream_once(generation);
    }
    http_refuse(generation->exchange, failure, message);
}

static void take_failure(struct generation *generation, enum finish finish) {
    if (finish == FINISH_EXPIRED) {
        generation->record->outcome = OUTCOME_EXPIRED;
        fail(generation, FAILURE_OVERLOADED,
             "the request waited too long in the queue; try again shortly");
    } else if (finish == FINISH_GRAMMAR_LIMIT) {
        generation->record->outcome = OUTCOME_INVALID;
        /* Clients retry a failure of the server, and this one would come again. */
        fail(generation, FAILURE_INVALID,
             "following the grammar took more work or memory than a request may use, or needed a "
             "character that no token spells");
    } else if (finish == FINISH_GRAMMAR_BLOCKED) {
        generation->record->outcome = OUTCOME_INVALID;
        fail(generation, FAILURE_INVALID,
             "stop_token_ids holds a token that the grammar needs, and a stop token is allowed "
             "only where the text may end");
    } else {
        generation->record->outcome = OUTCOME_FAILED;
        fail(generation, FAILURE_GENERATION,
             finish == FINISH_BAD_LOGITS
                 ? "the model's logits were not finite, or left no token to choose"
                 : "the device has failed");
    }
}

enum progress generation_take(struct generation *generation, int choice, const struct event *event,
                              double now_seconds) {
    const struct completion *completion = &generation->order.completion;
    if (event->kind == EVENT_END) {
        take_failure(generation, event->finish);
        return PROGRESS_REPLY_ENDED;
    }
    if (generation->choices[choice].text == NULL) {
        /* The later choices hit what the first computes, which is no saving on the prompt. */
        bool is_first = choice % completion->n == 0;
        record_prompt(generation->record, completion_prompt(completion, choice)->tokens.count,
                      event->n_cached, is_first);
        generation->usage.cached_tokens = generation->record->cached_tokens;
        open_choice(generation, choice);
    }
    if (event->kind == EVENT_TOKEN && completion->max_tokens == 0) {
        struct delta end = {
            .kind = DELTA_END, .choice = choice, .text = NO_TEXT, .ending = ENDING_LENGTH};
        return spell(generation, &end);
    }
    if (event->kind == EVENT_TOKEN) {
        record_token(generation->record, now_seconds,
                     &generation->choices[choice].last_token_seconds);
    }
    return take_token(generation, choice, event);
}

struct generation *generation_new(const struct served_model *model, const struct order *order,
                                  struct exchange *exchange) {
    const struct completion *completion = &order->completion;
    struct generation *generation = memory_new(1, sizeof(*generation));
    generation->model = model;
    generation->order = *order;
    generation->exchange = exchange;
    generation->n_open = completion_count_choices(completion);
    generation->choices = memory_new((size_t)generation->n_open, sizeof(struct choice));
    for (int i = 0; i < completion->n_prompts; i++) {
        generation->usage.prompt_tokens += completion->prompts[i].tokens.count;
    }
    generation->record = http_record(exchange);
    generation->record->is_generation = true;
    generation->record->prompt_tokens = generation->usage.prompt_tokens;
    return generation;
}

void generation_free(struct generation *generation) {
    for (int i = 0; i < completion_count_choices(&generation->order.completion); i++) {
        close_choice(&generation->choices[i]);
    }
    free(generation->choices);
    order_free(&generation->order);
    buffer_free(&generation->out);
    free(generation);
}
