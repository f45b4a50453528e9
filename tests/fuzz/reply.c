#include "tests/fuzz/reply.h"

#include <string.h>
#include <sys/param.h>

#include "tests/fuzz/harness.h"
#include "tests/fuzz/walk.h"

enum {
    /* Over all choices, each of which still gets one token. */
    MAX_GENERATED_TOKENS = 128,
    MAX_GUIDED_TOKENS = 24,
    /* An order with more would only be slow. */
    MAX_REPLY_TOKENS = 512,
};

struct player {
    struct order *order;
    struct text_view script;
    unsigned seed;
    struct usage usage;
    struct buffer out;
};

static struct delta_token describe(int32_t id) {
    struct delta_token token = {
        .id = id, .logprob = -0.25F, .is_special = tokenizer_is_special(walk_tokenizer(), id)};
    token.text.data = tokenizer_bytes(walk_tokenizer(), id, &token.text.length);
    return token;
}

static void write_delta(struct player *player, struct delta delta) {
    const struct completion *completion = &player->order->completion;
    struct delta_token top[MAX_TOP_LOGPROBS];
    if (delta.kind == DELTA_TOKEN || delta.index > 0) {
        delta.top = top;
        delta.n_top = completion->sampling.n_top_logprobs;
    }
    for (int i = 0; i < delta.n_top; i++) {
        top[i] = describe((delta.token.id + i * MAX_TOP_LOGPROBS) % TINY_SIZE);
    }
    player->usage.completion_tokens += delta.kind == DELTA_TOKEN;
    delta.usage = player->usage;
    delta.is_last =
        delta.ending != ENDING_NONE && delta.choice == completion_count_choices(completion) - 1;
    player->order->dialect->write(player->order->reply, completion, &delta, &player->out);
}

static void generate(struct player *player, int choice, int max_tokens) {
    const struct completion *completion = &player->order->completion;
    struct text_view strings[COMPLETION_MAX_STOPS];
    for (int i = 0; i < completion->n_stops; i++) {
        strings[i] = (struct text_view){completion->stops[i].data, completion->stops[i].length};
    }
    struct text_stops stops = {strings, (size_t)completion->n_stops, completion->keep_stop, 0};
    struct text_stream *text = text_stream_new(walk_tokenizer(), stops);
    struct reply_stream *parts =
        completion->splits_reply ? reply_stream_new(completion->form) : NULL;
    struct matcher matcher = {0};
    if (completion->grammar != NULL) {
        matcher = matcher_start(completion->grammar);
        max_tokens = MIN(max_tokens, MAX_GUIDED_TOKENS);
    }
    struct delta delta = {.kind = DELTA_TOKEN, .choice = choice};
    for (; delta.ending == ENDING_NONE; delta.index++) {
        int32_t id = -1;
        if (matcher.grammar != NULL) {
            id = walk_step(&matcher, &player->seed);
        } else if ((size_t)delta.index < player->script.length) {
            id = (unsigned char)player->script.data[delta.index];
        }
        bool is_last = id < 0 || delta.index + 1 >= max_tokens;
        delta.token = describe(id < 0 ? TINY_EOS : id);
        struct text_step step =
            text_stream_push(text, delta.token.id, is_last ? TEXT_LAST : TEXT_MORE);
        delta.token.text = step.token_text;
        delta.text = step.delta;
        if (step.hit_stop || is_last) {
            delta.ending = step.hit_stop ? ENDING_STOP : (id < 0 ? ENDING_EOS : ENDING_LENGTH);
        }
        if (parts != NULL) {
            struct text_view special = {step.token_text.data,
                                        step.is_special ? step.token_text.length : 0};
            delta.pieces =
                reply_stream_push(parts, step.delta, special, delta.ending != ENDING_NONE);
        }
        write_delta(player, delta);
    }
    reply_stream_free(parts);
    text_stream_free(text);
}

static void play_choice(struct player *player, int choice) {
    const struct completion *completion = &player->order->completion;
    const struct prompt *prompt = completion_prompt(completion, choice);
    struct delta delta = {.kind = DELTA_PROMPT, .choice = choice, .text = {"", 0}};
    for (; completion->score_prompt && delta.index < prompt->tokens.count; delta.index++) {
        delta.token = describe(prompt->tokens.ids[delta.index]);
        write_delta(player, delta);
    }
    if (completion->max_tokens == 0) {
        write_delta(player, (struct delta){.kind = DELTA_END,
                                           .choice = choice,
                                           .text = {"", 0},
                                           .ending = ENDING_LENGTH});
    } else {
        int share = MAX_GENERATED_TOKENS / completion_count_choices(completion);
        generate(player, choice, MIN(prompt->max_tokens, share));
    }
}

static void check_events(const char *text) {
    while (*text != '\0') {
        REQUIRE(strncmp(text, "data: ", strlen("data: ")) == 0);
        text += strlen("data: ");
        size_t length = strcspn(text, "\r\n");
        REQUIRE(strncmp(text + length, "\n\n", 2) == 0);
        if (strcmp(text, "[DONE]\n\n") != 0) {
            fuzz_check_json(text, length);
        }
        text += length + 2;
    }
}

void reply_check(struct order *order, struct text_view script, unsigned seed) {
    const struct completion *completion = &order->completion;
    struct player player = {.order = order, .script = script, .seed = seed};
    for (int i = 0; i < completion->n_prompts; i++) {
        player.usage.prompt_tokens += completion->prompts[i].tokens.count;
    }
    if (completion->score_prompt && player.usage.prompt_tokens * completion->n > MAX_REPLY_TOKENS) {
        return;
    }
    for (int choice = 0; choice < completion_count_choices(completion); choice++) {
        play_choice(&player, choice);
    }
    REQUIRE(player.out.length > 0 && strlen(player.out.data) == player.out.length);
    if (completion->stream) {
        check_events(player.out.data);
    } else {
        fuzz_check_json(player.out.data, player.out.length);
    }
    buffer_free(&player.out);
}
