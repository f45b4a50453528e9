#include "engine/schedule/queue.h"

#include <limits.h>
#include <sys/param.h>

enum {
    N_SHARES = 8,
    CLAIMANT_RANK = -1,
};

void queue_init(struct queue *queue, int n_slots) {
    *queue = (struct queue){.share_slots = MAX(n_slots / N_SHARES, 1)};
    TAILQ_INIT(&queue->parties);
}

static bool is_before(const struct party *party, const struct party *other) {
    return party->priority != other->priority ? party->priority < other->priority
                                              : party->turn < other->turn;
}

/* Among equal priorities, a party that is not the last has begun, so it passes few others. */
static void insert_party(struct queue *queue, struct party *party) {
    if (party->turn == 0) {
        party->turn = ++queue->n_turns;
    }
    const struct party *last = TAILQ_LAST(&queue->parties, party_list);
    if (last == NULL || is_before(last, party)) {
        TAILQ_INSERT_TAIL(&queue->parties, party, link);
        return;
    }
    struct party *later = TAILQ_FIRST(&queue->parties);
    while (is_before(later, party)) {
        later = TAILQ_NEXT(later, link);
    }
    TAILQ_INSERT_BEFORE(later, party, link);
}

/* `next` is NULL for the party's end. */
static void insert_before(struct queue *queue, struct sequence *sequence, struct sequence *next) {
    struct party *party = sequence->party;
    if (next != NULL) {
        TAILQ_INSERT_BEFORE(next, sequence, link);
    } else {
        TAILQ_INSERT_TAIL(&party->waiting, sequence, link);
    }
    if (party->n_waiting++ == 0) {
        insert_party(queue, party);
        queue->n_parties++;
    }
    queue->n_waiting++;
    queue->n_resuming += sequence->request.kinship.resumes != 0;
}

void queue_push(struct queue *queue, struct sequence *sequence) {
    struct sequence *next = NULL;
    if (sequence_has_begun(sequence)) {
        next = TAILQ_FIRST(&sequence->party->waiting);
        while (next != NULL && sequence_has_begun(next)) {
            next = TAILQ_NEXT(next, link);
        }
    }
    insert_before(queue, sequence, next);
}

void queue_push_front(struct queue *queue, struct sequence *sequence) {
    insert_before(queue, sequence, TAILQ_FIRST(&sequence->party->waiting));
}

void queue_remove(struct queue *queue, struct sequence *sequence) {
    struct party *party = sequence->party;
    TAILQ_REMOVE(&party->waiting, sequence, link);
    if (--party->n_waiting == 0) {
        TAILQ_REMOVE(&queue->parties, party, link);
        queue->n_parties--;
    }
    if (party->n_claims > 0) {
        party->n_claims--;
        queue->n_claims--;
    }
    queue->n_waiting--;
    queue->n_resuming -= sequence->request.kinship.resumes != 0;
}

void queue_claim(struct queue *queue, struct party *party) {
    party->n_claims++;
    queue->n_claims++;
}

void queue_send_back(struct queue *queue, struct party *party) {
    party->turn = ++queue->n_turns;
    if (party->n_waiting > 0) {
        TAILQ_REMOVE(&queue->parties, party, link);
        insert_party(queue, party);
    }
}

int queue_rank(const struct queue *queue, const struct party *party) {
    return party->n_claims > 0 ? CLAIMANT_RANK : party->n_slots / queue->share_slots;
}

/* Claims are made within the lookahead, and only a few parties can hold a share. */
struct sequence *queue_peek(const struct queue *queue, bool is_small_only) {
    int best_possible = queue->n_claims > 0 ? CLAIMANT_RANK : 0;
    int best_rank = INT_MAX;
    struct sequence *best = NULL;
    const struct party *party = TAILQ_FIRST(&queue->parties);
    for (int i = 0; party != NULL && i < QUEUE_LOOKAHEAD && best_rank > best_possible; i++) {
        if (queue_rank(queue, party) < best_rank &&
            !(is_small_only && queue_is_large(queue, party))) {
            best_rank = queue_rank(queue, party);
            best = TAILQ_FIRST(&party->waiting);
        }
        party = TAILQ_NEXT(party, link);
    }
    return best;
}
