#include "server/generate/generation.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/memory.h"

static const struct text_view NO_TEXT = {"", 0};

/* Its streams exist only from its first event to its last, so a long queue holds none. */
struct choice {
    struct text_stream *text;
    struct text_stream *prompt_text; /* in the choice that scores its prompt */
    struct reply_stream *parts;      /* under splits_reply */
    double last_token_seconds;
    /* A marker that is a special token ends one text and begins another, or it would overtake what
     * is held back as the possible start of a stop string. */
    bool is_at_marker;
};

static void close_choice(struct choice *choice) {
    text_stream_free(choice->text);
    text_stream_free(choice->prompt_text);
    reply_stream_free(choice->parts);
    *choice = (struct choice){0};
}

static void begin_text(struct generation *generation, int index) {
    const struct transcript *transcript = &generation->transcript;
    const struct completion *completion = transcript->completion;
    struct choice *choice = &generation->choices[index];
    struct text_view strings[COMPLETION_MAX_STOPS];
    for (int i = 0; i < completion->n_stops; i++) {
        strings[i] = (struct text_view){completion->stops[i].data, completion->stops[i].length};
    }
    struct text_stops stops = {.strings = strings,
                               .n_strings = (size_t)completion->n_stops,
                               .keep = completion->keep_stop,
                               .min_tokens =
                                   completion->min_tokens - transcript->choices[index].n_tokens};
    text_stream_free(choice->text);
    choice->text = text_stream_new(transcript->model->tokenizer, stops);
}

static void take_score(struct generation *generation, int index,
                       const struct sample_result *result) {
    struct transcript *transcript = &generation->transcript;
    int n_left = completion_prompt(transcript->completion, index)->tokens.count -
                 transcript_prompt(transcript, index)->scores.count;
    struct text_step step =
        text_stream_push(generation->choices[index].prompt_text, result->chosen.token,
                         n_left > 1 ? TEXT_MORE : TEXT_LAST);
    transcript_add_score(transcript, index / transcript->completion->n, result, step.token_text);
}

static void open_choice(struct generation *generation, int index, int n_cached,
                        struct record *record) {
    struct transcript *transcript = &generation->transcript;
    const struct completion *completion = transcript->completion;
    struct token_list prompt = completion_prompt(completion, index)->tokens;
    struct choice *choice = &generation->choices[index];
    /* The later choices hit what the first computes, which is no saving on the prompt. */
    bool is_first = index % completion->n == 0;
    record_prompt(record, prompt.count, n_cached, is_first);
    transcript->usage.cached_tokens = record->cached_tokens;
    begin_text(generation, index);
    if (completion->splits_reply) {
        choice->parts = reply_stream_new(completion->form);
    }
    if (completion->score_prompt && is_first) {
        choice->prompt_text = text_stream_new(transcript->model->tokenizer, (struct text_stops){0});
        /* The engine has no event for the first token, which nothing predicts. */
        take_score(generation, index, &(struct sample_result){.chosen.token = prompt.ids[0]});
    }
}

static enum ending find_ending(const struct engine_info *info, const struct event *event) {
    if (event->finish == FINISH_GRAMMAR) {
        return ENDING_EOS;
    }
    if (event->finish != FINISH_STOP_TOKEN) {
        return event->finish == FINISH_LENGTH ? ENDING_LENGTH : ENDING_NONE;
    }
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

/* Returns false at a call that is one too many. */
static bool add_pieces(struct transcript *transcript, int index, struct reply_pieces pieces) {
    for (size_t i = 0; i < pieces.count; i++) {
        if (pieces.pieces[i].part == REPLY_CALL && transcript->choices[index].n_calls > 0 &&
            !transcript->completion->chat.allows_many_calls) {
            return false;
        }
        transcript_add_piece(transcript, index, pieces.pieces[i]);
    }
    return true;
}

static void take_token(struct generation *generation, int index, const struct event *event) {
    struct transcript *transcript = &generation->transcript;
    const struct tokenizer *tokenizer = transcript->model->tokenizer;
    struct choice *choice = &generation->choices[index];
    int32_t id = event->result.chosen.token;
    struct text_view special = NO_TEXT;
    if (tokenizer_is_special(tokenizer, id)) {
        special.data = tokenizer_bytes(tokenizer, id, &special.length);
    }
    if (choice->is_at_marker) {
        begin_text(generation, index);
    }
    choice->is_at_marker =
        choice->parts != NULL && special.length > 0 && reply_stream_is_marker(special);
    enum ending ending = find_ending(transcript->model->info, event);
    enum text_position position =
        find_position(event->finish, ending, transcript->completion->keep_stop);
    if (choice->is_at_marker && position == TEXT_MORE) {
        position = TEXT_LAST;
    }
    struct text_step step = text_stream_push(choice->text, id, position);
    ending = step.hit_stop ? ENDING_STOP : ending;
    if (choice->parts == NULL) {
        transcript_add_piece(transcript, index, (struct reply_piece){REPLY_CONTENT, step.delta});
    } else if (!add_pieces(
                   transcript, index,
                   reply_stream_push(choice->parts, step.delta, special, ending != ENDING_NONE))) {
        ending = ENDING_EOS;
    }
    transcript_add_token(transcript, index, &event->result, step.token_text, ending);
}

enum progress generation_take(struct generation *generation, int choice, const struct event *event,
                              struct record *record, double now_seconds) {
    struct transcript *transcript = &generation->transcript;
    if (event->kind == EVENT_END) {
        generation->failure = event->finish;
        return PROGRESS_REPLY_ENDED;
    }
    if (generation->choices[choice].text == NULL) {
        open_choice(generation, choice, event->n_cached, record);
    }
    if (event->kind == EVENT_PROMPT_TOKEN) {
        take_score(generation, choice, &event->result);
    } else if (transcript->completion->max_tokens == 0) {
        transcript_add_token(transcript, choice, NULL, NO_TEXT, ENDING_LENGTH);
    } else {
        record_token(record, now_seconds, &generation->choices[choice].last_token_seconds);
        take_token(generation, choice, event);
    }
    if (transcript->choices[choice].ending == ENDING_NONE) {
        return PROGRESS_MORE;
    }
    close_choice(&generation->choices[choice]);
    return transcript->n_open == 0 ? PROGRESS_REPLY_ENDED : PROGRESS_CHOICE_ENDED;
}

size_t generation_count_working_bytes(const struct generation *generation) {
    const struct transcript *transcript = &generation->transcript;
    const struct completion *completion = transcript->completion;
    size_t n_stop_bytes = 0;
    for (int i = 0; i < completion->n_stops; i++) {
        n_stop_bytes += completion->stops[i].length;
    }
    /* A matcher has a copy of its string, and a table with an entry for each byte. */
    size_t n_running = (size_t)MIN(transcript->n_choices, transcript->model->info->max_batch);
    return n_running * n_stop_bytes * (1 + sizeof(size_t));
}

struct generation *generation_new(const struct served_model *model,
                                  const struct completion *completion) {
    struct generation *generation = memory_new(1, sizeof(*generation));
    generation->transcript = transcript_new(model, completion);
    generation->choices =
        memory_new((size_t)generation->transcript.n_choices, sizeof(struct choice));
    return generation;
}

void generation_free(struct generation *generation) {
    if (generation == NULL) {
        return;
    }
    for (int i = 0; i < generation->transcript.n_choices; i++) {
        close_choice(&generation->choices[i]);
    }
    free(generation->choices);
    transcript_free(&generation->transcript);
    free(generation);
}
