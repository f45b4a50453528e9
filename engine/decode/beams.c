/* The search is transformers' with its defaults. A round ranks every beam's continuations by their
 * FP32 sums of logprobs. Those of the first n_beams that end become hypotheses, and the first
 * n_beams that do not end are the next beams, so n_beams + n_stop_tokens from each beam suffice. */
#include "engine/decode/beams.h"

#include <math.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/error.h"
#include "base/memory.h"
#include "engine/schedule/sequence.h"

enum {
    MAX_BEAMS = MAX_TOP_LOGPROBS
};

/* A beam's last token, and which beam of the round before it continues. */
struct beam {
    struct token_logprob last;
    int parent;
    float sum; /* of all its logprobs */
};

struct hypothesis {
    struct beam end;
    int n_tokens;
    enum finish finish;
};

struct search {
    uint64_t request_id;
    /* Beam b of round r has the id first_id + r * n_beams + b. */
    uint64_t first_id;
    uint64_t end_id;
    struct sequence *sequence; /* the client's; each round writes its beams after the prompt */
    int n_top;
    int n_cached;

    int round;          /* how many tokens each live beam has */
    struct beam *trail; /* [round + 1][n_beams]; round 0 has one beam, which is empty */
    size_t trail_capacity;
    int n_live;
    int n_answered;
    struct token_logprob top[MAX_BEAMS][MAX_TOP_LOGPROBS];
    enum finish failure;
    struct search *next_due;

    struct hypothesis best;
    float scores[MAX_BEAMS]; /* of the best hypotheses, descending */
    int n_scores;
};

struct beams {
    struct scheduler *scheduler;
    int vocabulary;
    uint64_t next_id;
    /* Two tsearch trees of the same searches. */
    void *by_request;
    void *by_round;

    struct event *events;
    size_t n_events;
    size_t events_capacity;
};

static int compare_requests(const void *left, const void *right) {
    uint64_t a = ((const struct search *)left)->request_id;
    uint64_t b = ((const struct search *)right)->request_id;
    return (a > b) - (a < b);
}

/* Ranges of ids are equal if they overlap. */
static int compare_rounds(const void *left, const void *right) {
    const struct search *a = left;
    const struct search *b = right;
    return (a->first_id >= b->end_id) - (b->first_id >= a->end_id);
}

static size_t beam_index(const struct search *search, int round, int beam) {
    return (size_t)round * search->sequence->request.n_beams + beam;
}

static uint64_t beam_id(const struct search *search, int round, int beam) {
    return search->first_id + beam_index(search, round, beam);
}

/* Names come round again, so that the pages of beams that had no child do not fill the cache. */
static uint64_t page_name(const struct search *search, int round, int beam) {
    return beam_id(search, round % 2, beam);
}

/* `round` is the beam's own. */
static struct beam parent_of(const struct search *search, struct beam beam, int round) {
    return search->trail[beam_index(search, round - 1, beam.parent)];
}

/* ---- Ranking ---- */

static float penalize(const struct search *search, float sum, int n_tokens) {
    return sum / (float)pow(n_tokens, search->sequence->request.length_penalty);
}

/* A tie goes to the earlier hypothesis. */
static void add_hypothesis(struct search *search, struct beam end, enum finish finish) {
    int n_tokens = search->round + 1;
    float score = penalize(search, end.sum, n_tokens);
    int place = search->n_scores;
    while (place > 0 && search->scores[place - 1] < score) {
        place--;
    }
    int n_beams = search->sequence->request.n_beams;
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
static bool take_continuation(const struct search *search, int *n_taken, struct beam *best) {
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

static enum finish finish_after(const struct search *search, int32_t token) {
    const struct request *request = &search->sequence->request;
    if (sequence_stops_at(search->sequence, token)) {
        return FINISH_STOP_TOKEN;
    }
    return search->round + 1 == request->max_tokens ? FINISH_LENGTH : FINISH_NONE;
}

/* Turns the round's answers into hypotheses and the next round's beams. */
static void choose_beams(struct search *search) {
    const struct request *request = &search->sequence->request;
    search->trail = memory_grow(search->trail, &search->trail_capacity,
                                beam_index(search, search->round + 2, 0), sizeof(struct beam));
    struct beam *children = &search->trail[beam_index(search, search->round + 1, 0)];
    int n_children = 0;
    int n_ranked = 0;
    int n_taken[MAX_BEAMS] = {0};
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
static bool may_improve(const struct search *search) {
    if (search->n_live == 0) {
        return false;
    }
    float sum = search->trail[beam_index(search, search->round, 0)].sum;
    return search->n_scores < search->sequence->request.n_beams ||
           penalize(search, sum, search->round) > search->scores[search->n_scores - 1];
}

/* ---- Rounds ---- */

static void begin_round(struct beams *beams, struct search *search) {
    const struct request *client = &search->sequence->request;
    int32_t *generated = search->sequence->tokens + client->n_prompt;
    int round = search->round;
    for (int i = 0; i < search->n_live; i++) {
        struct beam beam = search->trail[beam_index(search, round, i)];
        struct request request = {
            .id = beam_id(search, round, i),
            .prompt = search->sequence->tokens,
            .n_prompt = client->n_prompt + round,
            .max_tokens = 1,
            .score_prompt = client->score_prompt && round == 0,
            .sampling = {.repetition_penalty = 1, .top_p = 1, .n_top_logprobs = search->n_top},
            .cache_salt = client->cache_salt,
            .kinship.family = search->first_id,
            .kinship.leaves = page_name(search, round, i),
            .kinship.resumes = round == 0 ? 0 : page_name(search, round - 1, beam.parent),
        };
        for (int length = round; length > 0; length--) {
            generated[length - 1] = beam.last.token;
            beam = parent_of(search, beam, length);
        }
        scheduler_add(beams->scheduler, sequence_new(&request));
    }
    search->n_answered = 0;
}

static struct event *append_events(struct beams *beams, size_t n_events) {
    beams->n_events += n_events;
    beams->events =
        memory_grow(beams->events, &beams->events_capacity, beams->n_events, sizeof(struct event));
    return beams->events + beams->n_events - n_events;
}

static void drop_search(struct beams *beams, struct search *search) {
    tdelete(search, &beams->by_request, compare_requests);
    tdelete(search, &beams->by_round, compare_rounds);
    sequence_free(search->sequence);
    free(search->trail);
    free(search);
}

static void end_early(struct beams *beams, struct search *search, enum finish finish) {
    for (int i = 0; i < search->n_live; i++) {
        scheduler_cancel(beams->scheduler, beam_id(search, search->round, i));
    }
    *append_events(beams, 1) = (struct event){
        .request_id = search->request_id,
        .kind = EVENT_END,
        .finish = finish,
        .result.chosen.token = NO_TOKEN,
        .n_cached = search->n_cached,
    };
    drop_search(beams, search);
}

static void end_with_best(struct beams *beams, struct search *search) {
    const struct hypothesis *best = &search->best;
    struct event *events = append_events(beams, best->n_tokens);
    struct beam beam = best->end;
    for (int length = best->n_tokens; length > 0; length--) {
        events[length - 1] = (struct event){
            .request_id = search->request_id,
            .kind = EVENT_TOKEN,
            .finish = length == best->n_tokens ? best->finish : FINISH_NONE,
            .result.chosen = beam.last,
            .n_cached = search->n_cached,
        };
        beam = parent_of(search, beam, length);
    }
    drop_search(beams, search);
}

static void end_round(struct beams *beams, struct search *search) {
    if (search->failure != FINISH_NONE) {
        end_early(beams, search, search->failure);
        return;
    }
    choose_beams(search);
    if (may_improve(search)) {
        begin_round(beams, search);
    } else if (search->n_scores > 0) {
        end_with_best(beams, search);
    } else {
        end_early(beams, search, FINISH_BAD_LOGITS);
    }
}

/* Takes an event of a round's request. Returns its search if that ends the round. */
static struct search *note_event(struct beams *beams, const struct event *event) {
    struct search key;
    key.first_id = event->request_id;
    key.end_id = event->request_id + 1;
    struct search **entry = tfind(&key, &beams->by_round, compare_rounds);
    if (entry == NULL || (*entry)->failure != FINISH_NONE) {
        return NULL;
    }
    struct search *search = *entry;
    if (search->round == 0) {
        search->n_cached = event->n_cached;
    }
    if (event->kind == EVENT_PROMPT_TOKEN) {
        *append_events(beams, 1) = (struct event){
            .request_id = search->request_id,
            .kind = EVENT_PROMPT_TOKEN,
            .result.chosen = event->result.chosen,
            .n_cached = search->n_cached,
        };
        return NULL;
    }
    if (event->kind == EVENT_END) {
        search->failure = event->finish;
        return search;
    }
    uint64_t beam = event->request_id - beam_id(search, search->round, 0);
    REQUIRE(beam < (uint64_t)search->n_live);
    memcpy(search->top[beam], event->result.top, sizeof(search->top[beam]));
    return ++search->n_answered == search->n_live ? search : NULL;
}

static bool has_round_events(const struct event *events, size_t n_events) {
    for (size_t i = 0; i < n_events; i++) {
        if (events[i].request_id >= BEAMS_FIRST_ID) {
            return true;
        }
    }
    return false;
}

/* ---- The interface ---- */

struct beams *beams_new(struct scheduler *scheduler, int vocabulary) {
    struct beams *beams = memory_new(1, sizeof(*beams));
    beams->scheduler = scheduler;
    beams->vocabulary = vocabulary;
    beams->next_id = BEAMS_FIRST_ID;
    return beams;
}

void beams_free(struct beams *beams) {
    /* A node of a tree starts with the pointer to its item. */
    while (beams->by_request != NULL) {
        drop_search(beams, *(struct search **)beams->by_request);
    }
    free(beams->events);
    free(beams);
}

void beams_add(struct beams *beams, struct sequence *sequence) {
    const struct request *request = &sequence->request;
    int n_wanted = request->n_beams + request->n_stop_tokens;
    REQUIRE(request->n_beams > 1 && n_wanted <= MAX_TOP_LOGPROBS);
    struct search *search = memory_new(1, sizeof(*search));
    search->request_id = request->id;
    search->sequence = sequence;
    search->first_id = beams->next_id;
    search->end_id = beams->next_id = beam_id(search, request->max_tokens, 0);
    search->n_top = MIN(n_wanted, beams->vocabulary);
    search->trail = memory_new(1, sizeof(struct beam));
    search->trail_capacity = 1;
    search->n_live = 1;
    struct search **entry = tsearch(search, &beams->by_request, compare_requests);
    REQUIRE(entry != NULL && *entry == search);
    entry = tsearch(search, &beams->by_round, compare_rounds);
    REQUIRE(entry != NULL && *entry == search);
    begin_round(beams, search);
}

void beams_cancel(struct beams *beams, uint64_t request_id) {
    struct search key;
    key.request_id = request_id;
    struct search **entry = tfind(&key, &beams->by_request, compare_requests);
    if (entry != NULL) {
        end_early(beams, *entry, FINISH_CANCELLED);
    }
}

void beams_end_all(struct beams *beams, enum finish finish) {
    while (beams->by_request != NULL) {
        end_early(beams, *(struct search **)beams->by_request, finish);
    }
}

const struct event *beams_take_events(struct beams *beams, size_t *n_events) {
    const struct event *events = scheduler_take_events(beams->scheduler, n_events);
    if (beams->n_events == 0 && !has_round_events(events, *n_events)) {
        return events;
    }
    /* Ending a round calls the scheduler, so it waits until all the events have been read. */
    struct search *due = NULL;
    struct search **last_due = &due;
    for (size_t i = 0; i < *n_events; i++) {
        if (events[i].request_id < BEAMS_FIRST_ID) {
            *append_events(beams, 1) = events[i];
            continue;
        }
        struct search *search = note_event(beams, &events[i]);
        if (search != NULL) {
            search->next_due = NULL;
            *last_due = search;
            last_due = &search->next_due;
        }
    }
    while (due != NULL) {
        struct search *search = due;
        due = search->next_due;
        end_round(beams, search);
    }
    *n_events = beams->n_events;
    beams->n_events = 0;
    return beams->events;
}
