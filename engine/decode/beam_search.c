#include "engine/decode/beam_search.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/error.h"
#include "base/memory.h"

static size_t beam_index(const struct beam_search *search, int round, int beam) {
    return (size_t)round * search->request->n_beams + beam;
}

static float penalize(const struct beam_search *search, float sum, int n_tokens) {
    return sum / (float)pow(n_tokens, search->request->length_penalty);
}

/* A tie goes to the earlier hypothesis. */
static void add_hypothesis(struct beam_search *search, struct beam end, enum finish finish) {
    int n_tokens = search->round + 1;
    float score = penalize(search, end.sum, n_tokens);
    int place = search->n_scores;
    while (place > 0 && search->scores[place - 1] < score) {
        place--;
    }
    int n_beams = search->request->n_beams;
    if (place == n_beams) {
        return;
    }
    search->n_scores = MIN(search->n_scores + 1, n_beams);
    memmove(search->scores + place + 1, search->scores + place,
            (search->n_scores - 1 - place) * sizeof(score));
    search->scores[place] = score;
    if (place == 0) {
        search->best = (struct hypothesis){end, n_tokens, finish};
    }
}

/* One step of merging the live beams' sorted continuations, of which `n_taken` are behind. A tie
 * goes to the better beam. False once none is left that has any probability. */
static bool take_continuation(const struct beam_search *search, int *n_taken, struct beam *best) {
    const struct beam *live = &search->trail[beam_index(search, search->round, 0)];
    *best = (struct beam){.sum = -INFINITY};
    for (int beam = 0; beam < search->n_live; beam++) {
        if (n_taken[beam] < search->n_top) {
            struct token_logprob next = search->top[beam][n_taken[beam]];
            float sum = live[beam].sum + next.logprob;
            if (sum > best->sum) {
                *best = (struct beam){next, beam, sum};
            }
        }
    }
    n_taken[best->parent]++;
    return best->sum > -INFINITY;
}

static enum finish finish_after(const struct beam_search *search, int32_t token) {
    const struct request *request = search->request;
    if (request_stops_at(request, token)) {
        return FINISH_STOP_TOKEN;
    }
    return search->round + 1 == request->max_tokens ? FINISH_LENGTH : FINISH_NONE;
}

/* Turns the round's answers into hypotheses and the next round's beams. */
static void choose_beams(struct beam_search *search) {
    const struct request *request = search->request;
    search->trail = memory_grow(search->trail, &search->trail_capacity,
                                beam_index(search, search->round + 2, 0), sizeof(struct beam));
    struct beam *children = &search->trail[beam_index(search, search->round + 1, 0)];
    int n_children = 0;
    int n_ranked = 0;
    int n_taken[REQUEST_MAX_BEAMS] = {0};
    struct beam next;
    while (n_children < request->n_beams && take_continuation(search, n_taken, &next)) {
        enum finish finish = finish_after(search, next.last.token);
        if (finish == FINISH_STOP_TOKEN && search->round < request->min_tokens) {
            continue;
        }
        if (finish == FINISH_NONE) {
            children[n_children++] = next;
        } else if (n_ranked < request->n_beams) {
            add_hypothesis(search, next, finish);
        }
        n_ranked++;
    }
    search->round++;
    search->n_live = n_children;
}

/* The search goes on while its best beam, if it ended as it is, would displace a hypothesis. */
static bool may_improve(const struct beam_search *search) {
    if (search->n_live == 0) {
        return false;
    }
    float sum = search->trail[beam_index(search, search->round, 0)].sum;
    return search->n_scores < search->request->n_beams ||
           penalize(search, sum, search->round) > search->scores[search->n_scores - 1];
}

void beam_search_init(struct beam_search *search, const struct request *request, int vocabulary) {
    int n_wanted = request->n_beams + request->n_stop_tokens;
    REQUIRE(request->n_beams > 1 && request->n_beams <= REQUEST_MAX_BEAMS);
    *search = (struct beam_search){
        .request = request,
        .trail = memory_new(1, sizeof(struct beam)),
        .trail_capacity = 1,
        .n_live = 1,
        .n_top = MIN(n_wanted, vocabulary),
    };
}

void beam_search_free(struct beam_search *search) {
    free(search->trail);
}

bool beam_search_advance(struct beam_search *search) {
    choose_beams(search);
    return may_improve(search);
}

struct beam beam_search_live(const struct beam_search *search, int index) {
    return search->trail[beam_index(search, search->round, index)];
}

struct beam beam_search_parent(const struct beam_search *search, struct beam beam, int n_tokens) {
    return search->trail[beam_index(search, n_tokens - 1, beam.parent)];
}
