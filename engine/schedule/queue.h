/* The waiting queue. It is fair between parties, a party being the sequences of one request.
 *
 * Slots are dealt a share at a time, a share being an eighth of them. The next sequence to be
 * admitted belongs to the party that holds the fewest whole shares, and among equals to the one
 * whose turn came first. A party's turn is its arrival, and moves to the back with each share that
 * it is given. So requests with a few choices are first come, first served, and run their choices
 * together on one copy of the prompt, while larger ones get max-min fairness. A lower `priority`
 * comes before an earlier turn. */
#ifndef GANNET_ENGINE_SCHEDULE_QUEUE_H
#define GANNET_ENGINE_SCHEDULE_QUEUE_H

#include "engine/schedule/sequence.h"

enum {
    /* Searches that could go through the whole queue stop after this many parties. */
    QUEUE_LOOKAHEAD = 256
};

/* It is not moved once initialised. */
struct queue {
    TAILQ_HEAD(party_list, party) parties; /* those with sequences waiting, by priority and turn */
    int n_parties;
    int n_waiting;
    int n_resuming; /* of those, beams between two rounds */
    int n_claims;   /* of all parties */
    int share_slots;
    uint64_t n_turns;
};

void queue_init(struct queue *queue, int n_slots);

/* Within its party, a sequence that has begun goes ahead of those that have not. */
void queue_push(struct queue *queue, struct sequence *sequence);
/* Puts a sequence back at the head of its party. */
void queue_push_front(struct queue *queue, struct sequence *sequence);
void queue_remove(struct queue *queue, struct sequence *sequence);
/* Promises one of the party's waiting sequences the next free slot. */
void queue_claim(struct queue *queue, struct party *party);
/* Gives the party the last turn. */
void queue_send_back(struct queue *queue, struct party *party);

static inline bool queue_is_large(const struct queue *queue, const struct party *party) {
    return party->size > queue->share_slots;
}

/* The lowest rank is served first. */
int queue_rank(const struct queue *queue, const struct party *party);
/* The sequence to admit next, of any party or of a small one. NULL if there is none. */
struct sequence *queue_peek(const struct queue *queue, bool is_small_only);

#endif
