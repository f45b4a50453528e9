#include "tests/support/fake_model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "kernels/random.h"
#include "text/grammar/grammar.h"

/* An activation keeps its token in the lowest bits, then counts the layers that have seen poison.
 * The rest is the hash. */
enum {
    TOKEN_BITS = 0x1F,
    POISON_BITS = 0xE0,
    POISON_UNIT = 0x20,
    HASH_SHIFT = 8,
};

enum {
    CYCLE_STRIDE = 11,
    STRAY_ODDS = 8,
    MAX_BEAMS = REQUEST_MAX_BEAMS,
};

/* ---- The model ---- */

struct model *fake_model_new(void) {
    struct model model = {
        .hidden = 1,
        .vocabulary = FAKE_VOCABULARY,
        .max_context = FAKE_CONTEXT,
        .layers = memory_new(FAKE_LAYERS, sizeof(struct layer)),
        .n_layers = FAKE_LAYERS,
    };
    for (int i = 0; i < model.n_layers; i++) {
        model.layers[i].attention = (struct attention_layer){.heads = {1, 1, 1}, .rope = NO_ROPE};
        model.layers[i].mlp.intermediate = 1;
    }
    return memory_copy(&model, 1, sizeof(model));
}

void fake_model_make_recurrent(struct model *model, int layer) {
    model->layers[layer].mixer = MIXER_RECURRENT;
    model->layers[layer].attention = (struct attention_layer){0};
    model->layers[layer].recurrent.shape = (struct recurrent_shape){1, 1, 1, 1, 1};
}

void fake_model_free(struct model *model) {
    free(model->layers);
    free(model);
}

static uint32_t fold(uint32_t state, uint32_t value) {
    return random_mix32(state * 31 + value + 1);
}

int fake_first_visible(int position, int window) {
    return window > 0 && position >= window ? position + 1 - window : 0;
}

/* The lowest bit says that there was poison. */
uint32_t fake_see(uint32_t seen, uint32_t input) {
    return fold(seen, input) << 1 | (seen & 1) | ((input & TOKEN_BITS) == FAKE_POISON);
}

uint32_t fake_attend(uint32_t seen) {
    return seen >> HASH_SHIFT << HASH_SHIFT | (seen & 1) * POISON_UNIT;
}

uint32_t fake_mlp(uint32_t x) {
    return random_mix32(x) << HASH_SHIFT;
}

static struct token_logprob rate(uint32_t state, int32_t token) {
    return (struct token_logprob){token, -4 * random_unit(fold(state, 0), token)};
}

static int32_t pick_token(const struct fake_logits *logits, uint64_t key) {
    int32_t usual = (int32_t)((logits->x & TOKEN_BITS) + CYCLE_STRIDE) % FAKE_POISON;
    bool strays = random_key(key, 0) % STRAY_ODDS == 0;
    int32_t best = NO_TOKEN;
    float best_score = -INFINITY;
    for (int32_t token = 0; token < logits->vocabulary; token++) {
        float score = random_unit(key, token) + logits->biases[token];
        score += (float)(token == usual && !strays);
        if (token != FAKE_POISON && score > best_score) {
            best = token;
            best_score = score;
        }
    }
    return best;
}

static void list_best(uint32_t state, int n_top, struct token_logprob *top) {
    struct token_logprob sorted[FAKE_POISON];
    for (int32_t token = 0; token < FAKE_POISON; token++) {
        struct token_logprob next = rate(state, token);
        int place = token;
        for (; place > 0 && sorted[place - 1].logprob < next.logprob; place--) {
            sorted[place] = sorted[place - 1];
        }
        sorted[place] = next;
    }
    memcpy(top, sorted, n_top * sizeof(*top));
}

void fake_sample(const struct fake_logits *logits, const struct sample_row *row,
                 const int32_t *history, struct sample_result *result) {
    const struct sampling *sampling = &row->sampling;
    bool has_penalties = sampling->repetition_penalty != 1 || sampling->frequency_penalty != 0 ||
                         sampling->presence_penalty != 0;
    uint32_t state = logits->x;
    for (int i = 0; has_penalties && i <= row->position; i++) {
        state = fold(state, 2 * (uint32_t)history[i] + (i >= row->n_prompt));
    }
    int32_t token = row->scored_token;
    if (token == NO_TOKEN) {
        token = pick_token(logits, random_key(sampling->seed, 0) ^ state);
    }
    if (token == NO_TOKEN || (logits->x & POISON_BITS) != 0) {
        result->chosen = (struct token_logprob){NO_TOKEN, 0};
        return;
    }
    result->chosen = rate(state, token);
    if (sampling->n_top_logprobs > 0) {
        list_best(state, sampling->n_top_logprobs, result->top);
    }
}

/* ---- One request's answer ---- */

/* The model after some tokens. */
struct reading {
    const int *windows;
    int n_tokens;
    uint32_t inputs[FAKE_LAYERS][FAKE_CONTEXT];
    uint32_t seen[FAKE_LAYERS];
    uint32_t x;
};

static void read_token(struct reading *reading, int32_t token) {
    int position = reading->n_tokens++;
    reading->x = token;
    for (int i = 0; i < FAKE_LAYERS; i++) {
        reading->inputs[i][position] = reading->x;
        int at = position;
        if (reading->windows[i] > 0) {
            at = fake_first_visible(position, reading->windows[i]);
            reading->seen[i] = 0;
        }
        for (; at <= position; at++) {
            reading->seen[i] = fake_see(reading->seen[i], reading->inputs[i][at]);
        }
        reading->x += fake_attend(reading->seen[i]);
        reading->x += fake_mlp(reading->x);
    }
}

static bool is_stop(const struct request *request, int32_t token) {
    bool is_listed = false;
    for (int i = 0; i < request->n_stop_tokens; i++) {
        is_listed |= request->stop_tokens[i] == token;
    }
    return is_listed;
}

/* The request's biases, with -inf for every token that it does not allow here. */
static void weigh_tokens(const struct request *request, struct matcher matcher, int n_generated,
                         float *biases) {
    for (int i = 0; i < request->n_biases; i++) {
        biases[request->biases[i].token] = request->biases[i].bias;
    }
    for (int32_t token = 0; token < FAKE_VOCABULARY; token++) {
        struct matcher moved = matcher;
        bool is_allowed = !is_stop(request, token) || n_generated >= request->min_tokens;
        if (is_allowed && matcher.grammar != NULL) {
            is_allowed =
                is_stop(request, token) ? matcher_may_end(matcher) : matcher_advance(&moved, token);
        }
        biases[token] -= is_allowed ? 0 : INFINITY;
    }
}

static int answer_by_sampling(const struct request *request, const int *windows,
                              struct event *events) {
    int32_t tokens[FAKE_CONTEXT] = {0};
    memcpy(tokens, request->prompt, request->n_prompt * sizeof(int32_t));
    struct matcher matcher = {0};
    if (request->grammar != NULL) {
        matcher = matcher_start(request->grammar);
    }
    struct reading reading = {.windows = windows};
    int n_events = 0;
    for (int position = 0; n_events == 0 || !events[n_events - 1].finish; position++) {
        read_token(&reading, tokens[position]);
        int n_generated = position + 1 - request->n_prompt;
        if (n_generated < 0 && !request->score_prompt) {
            continue;
        }
        struct fake_logits logits = {.x = reading.x, .vocabulary = FAKE_VOCABULARY};
        weigh_tokens(request, matcher, n_generated, logits.biases);
        struct sample_row row = {.sampling = request->sampling,
                                 .position = position,
                                 .n_prompt = request->n_prompt,
                                 .scored_token = n_generated < 0 ? tokens[position + 1] : NO_TOKEN};
        struct event *event = &events[n_events++];
        *event = (struct event){.request_id = request->id, .kind = EVENT_TOKEN};
        fake_sample(&logits, &row, tokens, &event->result);
        int32_t token = tokens[position + 1] = event->result.chosen.token;
        if (token == NO_TOKEN) {
            event->kind = EVENT_END;
            event->finish = FINISH_BAD_LOGITS;
        } else if (n_generated < 0) {
            event->kind = EVENT_PROMPT_TOKEN;
        } else if (is_stop(request, token)) {
            event->finish = FINISH_STOP_TOKEN;
        } else if (matcher.grammar != NULL && matcher_advance(&matcher, token) &&
                   matcher_is_complete(matcher)) {
            event->finish = FINISH_GRAMMAR;
        } else if (n_generated + 1 == request->max_tokens) {
            event->finish = FINISH_LENGTH;
        }
    }
    return n_events;
}

/* ---- A beam search's answer ---- */

struct path {
    struct reading reading;
    float sum;
    int n_tokens;
    struct token_logprob tokens[FAKE_CONTEXT];
};

struct branch {
    int parent;
    struct token_logprob next;
    float sum;
};

struct plain_search {
    const struct request *request;
    struct path live[MAX_BEAMS];
    int n_live;
    float scores[FAKE_CONTEXT * MAX_BEAMS]; /* of every path that has ended */
    int n_scores;
    struct path best;
};

static float score_path(const struct request *request, const struct path *path) {
    return path->sum / (float)pow(path->n_tokens, request->length_penalty);
}

static int count_no_worse(const struct plain_search *search, const struct path *path) {
    float score = score_path(search->request, path);
    int count = 0;
    for (int i = 0; i < search->n_scores; i++) {
        count += search->scores[i] >= score;
    }
    return count;
}

static int compare_branches(const void *left, const void *right) {
    const struct branch *a = left;
    const struct branch *b = right;
    if (a->sum != b->sum) {
        return a->sum > b->sum ? -1 : 1;
    }
    if (a->parent != b->parent || a->next.logprob == b->next.logprob) {
        return (a->parent - b->parent) * FAKE_VOCABULARY + a->next.token - b->next.token;
    }
    return a->next.logprob > b->next.logprob ? -1 : 1;
}

/* Every allowed token after every live path, best first. Returns how many. */
static int rank_branches(const struct plain_search *search, struct branch *branches) {
    int count = 0;
    for (int i = 0; i < search->n_live; i++) {
        const struct path *path = &search->live[i];
        for (int32_t token = 0; token < FAKE_POISON; token++) {
            struct token_logprob next = rate(path->reading.x, token);
            if (!is_stop(search->request, token) || path->n_tokens >= search->request->min_tokens) {
                branches[count++] = (struct branch){i, next, path->sum + next.logprob};
            }
        }
    }
    qsort(branches, count, sizeof(*branches), compare_branches);
    return count;
}

static void extend_paths(struct plain_search *search) {
    const struct request *request = search->request;
    struct branch branches[MAX_BEAMS * FAKE_POISON];
    int n_branches = rank_branches(search, branches);
    struct path *parents = memory_copy(search->live, search->n_live, sizeof(*parents));
    search->n_live = 0;
    for (int rank = 0; rank < n_branches && search->n_live < request->n_beams; rank++) {
        struct branch branch = branches[rank];
        bool ends = is_stop(request, branch.next.token) ||
                    parents[branch.parent].n_tokens + 1 == request->max_tokens;
        if (ends && rank >= request->n_beams) {
            continue;
        }
        struct path path = parents[branch.parent];
        path.tokens[path.n_tokens++] = branch.next;
        path.sum = branch.sum;
        read_token(&path.reading, branch.next.token);
        if (!ends) {
            search->live[search->n_live++] = path;
            continue;
        }
        if (count_no_worse(search, &path) == 0) {
            search->best = path;
        }
        search->scores[search->n_scores++] = score_path(request, &path);
    }
    free(parents);
}

static int list_best_path(const struct request *request, const int *windows, struct event *events) {
    struct plain_search search = {
        .request = request, .live[0].reading.windows = windows, .n_live = 1};
    for (int i = 0; i < request->n_prompt; i++) {
        read_token(&search.live[0].reading, request->prompt[i]);
    }
    do {
        extend_paths(&search);
    } while (search.n_live > 0 && count_no_worse(&search, &search.live[0]) < request->n_beams);

    const struct path *best = &search.best;
    for (int i = 0; i < best->n_tokens; i++) {
        events[i] = (struct event){
            .request_id = request->id, .kind = EVENT_TOKEN, .result.chosen = best->tokens[i]};
    }
    struct event *last = &events[best->n_tokens - 1];
    last->finish = is_stop(request, last->result.chosen.token) ? FINISH_STOP_TOKEN : FINISH_LENGTH;
    return best->n_tokens;
}

int fake_answer(const struct request *request, const int *windows, struct event *events) {
    int n_events = answer_by_sampling(request, windows, events);
    if (request->n_beams <= 1 || events[n_events - 1].kind == EVENT_END) {
        return n_events;
    }
    int n_scored = request->score_prompt ? request->n_prompt - 1 : 0;
    return n_scored + list_best_path(request, windows, events + n_scored);
}
