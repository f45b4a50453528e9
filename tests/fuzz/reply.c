#include "tests/fuzz/reply.h"

#include <string.h>
#include <sys/param.h>

#include "server/generate/generation.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/walk.h"

enum {
    /* Over all choices, each of which still gets one token. */
    MAX_GENERATED_TOKENS = 128,
    MAX_GUIDED_TOKENS = 24,
    /* A request with more would only be slow. */
    MAX_REPLY_TOKENS = 512,
};

struct player {
    const struct dialect *dialect;
    void *state;
    struct generation *generation;
    struct record record;
    struct text_view script;
    unsigned seed;
    struct json_writer json;
    struct buffer out;
};

static void read_json(struct player *player) {
    while (!json_writer_read(&player->json, 1 + player->seed % 64, &player->out)) {
    }
}

static void write_ready_events(struct player *player) {
    struct transcript *transcript = &player->generation->transcript;
    struct delta delta;
    while (transcript_next(transcript, &delta)) {
        player->dialect->write_events(player->state, transcript, &delta, &player->json);
        read_json(player);
    }
}

/* Returns whether the choice goes on. The reader of a stream is sometimes behind. */
static bool play(struct player *player, int choice, struct event event, int32_t id) {
    event.result.chosen = (struct token_logprob){.token = id, .logprob = -0.25F};
    for (int i = 0; i < MAX_TOP_LOGPROBS; i++) {
        event.result.top[i] = event.result.chosen;
        event.result.top[i].token = (id + i * MAX_TOP_LOGPROBS) % TINY_SIZE;
    }
    enum progress progress =
        generation_take(player->generation, choice, &event, &player->record, 1);
    if (id % 2 == 0) {
        write_ready_events(player);
    }
    return progress == PROGRESS_MORE;
}

static void play_choice(struct player *player, int choice) {
    const struct completion *completion = player->generation->transcript.completion;
    struct request request = completion_request(completion, choice, 1);
    for (int i = 1; request.score_prompt && i < request.n_prompt; i++) {
        play(player, choice, (struct event){.kind = EVENT_PROMPT_TOKEN}, request.prompt[i]);
    }
    int max_tokens =
        MIN(request.max_tokens, MAX_GENERATED_TOKENS / completion_count_choices(completion));
    struct matcher matcher = {0};
    if (completion->grammar != NULL) {
        matcher = matcher_start(completion->grammar);
        max_tokens = MIN(max_tokens, MAX_GUIDED_TOKENS);
    }
    bool goes_on = true;
    for (int i = 0; goes_on; i++) {
        int32_t id = -1;
        if (matcher.grammar != NULL) {
            id = walk_step(&matcher, &player->seed);
        } else if ((size_t)i < player->script.length) {
            id = (unsigned char)player->script.data[i];
        }
        enum finish finish = i + 1 >= max_tokens ? FINISH_LENGTH : FINISH_NONE;
        struct event event = {.kind = EVENT_TOKEN, .finish = id < 0 ? FINISH_STOP_TOKEN : finish};
        goes_on = play(player, choice, event, id < 0 ? TINY_EOS : id);
    }
}

static void check_events(const char *text) {
    while (*text != '\0') {
        if (strncmp(text, "event: ", strlen("event: ")) == 0) {
            text += strcspn(text, "\n") + 1;
        }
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

static void play_reply(struct player *player) {
    const struct transcript *transcript = &player->generation->transcript;
    /* Last first, so that a choice can be ahead of its prompt's scores. */
    for (int choice = transcript->n_choices - 1; choice >= 0; choice--) {
        play_choice(player, choice);
    }
    if (transcript->completion->stream) {
        write_ready_events(player);
    } else {
        player->dialect->write_whole(player->state, transcript, &player->json);
        read_json(player);
    }
    REQUIRE(player->out.length > 0 && strlen(player->out.data) == player->out.length);
    if (transcript->completion->stream) {
        check_events(player->out.data);
    } else {
        fuzz_check_json(player->out.data, player->out.length);
    }
}

void reply_check(const struct dialect *dialect, void *state, const struct served_model *model,
                 const struct completion *completion, struct text_view script, unsigned seed) {
    struct metrics metrics = {0};
    struct player player = {.dialect = dialect,
                            .state = state,
                            .generation = generation_new(model, completion),
                            .record.metrics = &metrics,
                            .script = script,
                            .seed = seed};
    int n_prompt_tokens = player.generation->transcript.usage.prompt_tokens;
    if (!completion->score_prompt || n_prompt_tokens * completion->n <= MAX_REPLY_TOKENS) {
        play_reply(&player);
    }
    generation_free(player.generation);
    json_writer_free(&player.json);
    buffer_free(&player.out);
}
