#include <check.h>
#include <sys/param.h>

#include "engine/schedule/scheduler_state.h"
#include "tests/support/sim.h"
#include "text/grammar/grammar.h"

enum {
    MAX_PAGES = FAKE_LAYERS * MAX_FULL_PAGES,
    MAX_STATES = 32,
};

/* Each page is free, cached or held, and by just the running sequences that name it. */
static void check_pages(const struct scheduler *scheduler) {
    const struct page_pool *pool = &scheduler->pool;
    int n_holders[MAX_PAGES] = {0};
    int n_places[MAX_PAGES] = {0};
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        int n_held = 0;
        for (int group = 0; group < pool->groups.count; group++) {
            const struct group_table *table = &sequence->table.groups[group];
            for (int i = table->first; i < sequence->table.n_pages; i++, n_held++) {
                n_holders[table->pages[i]]++;
            }
            sim.sights[TRIMMED_PAGE] += table->first > 0;
        }
        REQUIRE(n_held == sequence->table.n_held);
    }
    for (int i = 0; i < pool->n_free; i++) {
        n_places[pool->free_pages[i]]++;
        REQUIRE(pool->pages[pool->free_pages[i]].node == NULL);
    }
    int n_cached = 0;
    const struct page *page;
    TAILQ_FOREACH(page, &pool->cached, link) {
        n_places[page - pool->pages]++;
        n_cached++;
        REQUIRE(page->node != NULL);
    }
    REQUIRE(n_cached == pool->n_cached);
    for (int i = 0; i < pool->n_pages; i++) {
        page = &pool->pages[i];
        REQUIRE(page->n_holders == n_holders[i] && n_places[i] + (n_holders[i] > 0) == 1);
        REQUIRE(page->node == NULL || page->node->pages[page->group] == i);
    }
}

/* Each state is free, saved on one node, or held by the one running sequence that names it. */
static void check_states(const struct scheduler *scheduler) {
    const struct state_pool *pool = &scheduler->pool.states;
    REQUIRE(pool->count <= MAX_STATES);
    int n_holders[MAX_STATES] = {0};
    for (const struct sequence *sequence = TAILQ_FIRST(&scheduler->running);
         sequence != NULL && pool->count > 0; sequence = TAILQ_NEXT(sequence, link)) {
        const struct recurrence *recurrence = &sequence->recurrence;
        n_holders[recurrence->own]++;
        n_holders[recurrence->saved] += recurrence->saved_position > 0;
        sim.sights[HELD_STATE]++;
        if (recurrence->position < sequence->n_planned) {
            sim.sights[scheduler->limits.min_deferring_rows > 0 ? DEFERRED_WRITE : JOURNAL]++;
        }
    }
    int n_held = 0;
    int n_saved = 0;
    for (int i = 0; i < pool->count; i++) {
        const struct state *state = &pool->items[i];
        REQUIRE(n_holders[i] == state->is_held);
        REQUIRE(state->node == NULL || (state->node->state == i && !state->is_held));
        n_held += state->is_held;
        n_saved += state->node != NULL;
    }
    REQUIRE(n_held == pool->n_held && n_saved == pool->n_saved);
}

/* What the parties and the queue count is what their lists hold. */
static void check_parties(const struct scheduler *scheduler) {
    int n_large_running = 0;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        int n_slots = 0;
        int n_running = 0;
        const struct sequence *other;
        TAILQ_FOREACH(other, &scheduler->running, link) {
            n_slots += other->party == sequence->party;
            n_running += other->party == sequence->party && other->state == SEQUENCE_RUNNING;
        }
        REQUIRE(sequence->party->n_slots == n_slots && sequence->party->n_running == n_running);
        n_large_running += sequence->state == SEQUENCE_RUNNING &&
                           queue_is_large(&scheduler->queue, sequence->party);
    }
    REQUIRE(n_large_running == scheduler->n_large_running);
    int n_waiting = 0;
    int n_claims = 0;
    uint64_t turn = 0;
    const struct party *party;
    TAILQ_FOREACH(party, &scheduler->queue.parties, link) {
        REQUIRE(party->turn > turn && party->n_waiting >= MAX(party->n_claims, 1));
        turn = party->turn;
        n_waiting += party->n_waiting;
        n_claims += party->n_claims;
    }
    REQUIRE(n_waiting == scheduler->queue.n_waiting && n_claims == scheduler->queue.n_claims);
    sim.sights[DISPLACEMENT] += n_claims > 0;
}

/* The device has been sent the adapter of each running sequence, in its slot. */
static void check_adapters(const struct core *core) {
    const struct scheduler *scheduler = core->scheduler;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        uint64_t id = adapter_id(sequence->request.adapter);
        int slot = sequence->lora_slot;
        REQUIRE(slot < core->limits.max_loras);
        REQUIRE(id == (slot == NO_ADAPTER ? 0 : core->forward.lora.ids[slot]));
    }
    const struct party *party;
    TAILQ_FOREACH(party, &scheduler->queue.parties, link) {
        sim.sights[ADAPTER_WAIT] +=
            !lora_slots_allow(&scheduler->lora_slots, TAILQ_FIRST(&party->waiting), false);
    }
}

void sim_check_accounts(const struct core *core, bool may_cache) {
    struct scheduler_counts counts = scheduler_counts(core->scheduler);
    int n_pages = counts.n_pages_free + counts.n_pages_cached + counts.n_pages_held;
    int most_held =
        counts.n_running * groups_count_peak(&core->scheduler->pool.groups, 0,
                                             core->limits.max_context, core->limits.max_rows);
    if (n_pages != core->forward.cache.n_pages || n_pages > MAX_PAGES ||
        counts.n_pages_held < counts.n_running || counts.n_pages_held > most_held ||
        (counts.n_pages_cached > 0 && !may_cache) || counts.n_running > core->limits.max_spans) {
        ck_abort_msg("%d sequences hold %d pages of %d, with %d cached and %d free",
                     counts.n_running, counts.n_pages_held, core->forward.cache.n_pages,
                     counts.n_pages_cached, counts.n_pages_free);
    }
    check_pages(core->scheduler);
    check_states(core->scheduler);
    check_parties(core->scheduler);
    check_adapters(core);
}

/* The most of its prompt that another request with the same salt and adapter can have computed. */
static int count_shareable(const struct trial *trial) {
    int most = 0;
    for (const struct trial *other = sim.trials; other < sim.trials + sim.n_added; other++) {
        int32_t text[FAKE_CONTEXT];
        int length = MIN(trial_read_text(other, text), trial->request.n_prompt - 1);
        int n_same = 0;
        while (n_same < length && text[n_same] == trial->prompt[n_same]) {
            n_same++;
        }
        if (other != trial && other->request.cache_salt == trial->request.cache_salt &&
            other->request.adapter == trial->request.adapter) {
            most = MAX(most, n_same);
        }
    }
    return most;
}

static void check_hits(const struct trial *trial) {
    int id = (int)trial->request.id;
    int n_cached = trial->events[0].n_cached;
    bool may_hit = (sim.features & CACHE) != 0 && !trial->request.score_prompt;
    if (n_cached % PAGE_TOKENS != 0 || n_cached > (may_hit ? count_shareable(trial) : 0)) {
        ck_abort_msg("request %d found %d tokens cached", id, n_cached);
    }
    sim.sights[HIT] += n_cached > 0;
    sim.sights[HIT_ON_ANSWER] += sim.n_findable[id] > 0 && n_cached > sim.first_generated[id];
    sim.sights[EVICTION] +=
        may_hit && trial->events[0].kind == EVENT_TOKEN && n_cached < sim.n_findable[id];
}

void sim_check_answers(void) {
    for (const struct trial *trial = sim.trials; trial < sim.trials + sim.n_added; trial++) {
        trial_compare_with_fake(trial);
        check_hits(trial);
        enum finish finish = trial_finish(trial);
        sim.sights[LENGTH_END] += finish == FINISH_LENGTH;
        sim.sights[STOP_END] += finish == FINISH_STOP_TOKEN;
        sim.sights[GRAMMAR_END] += finish == FINISH_GRAMMAR;
        sim.sights[CANCEL] += finish == FINISH_CANCELLED;
        sim.sights[BAD_LOGITS] += finish == FINISH_BAD_LOGITS;
        sim.sights[WHOLE_SEARCH] += trial->request.n_beams > 1 && finish == FINISH_LENGTH;
        grammar_release(trial->request.grammar);
    }
    struct scheduler_counts counts = scheduler_counts(sim.core->scheduler);
    sim.sights[FORK] += fake_device_counts(sim.core->forward.device).n_page_copies;
    sim.sights[PREEMPTION] += counts.n_preemptions;
    sim.sights[ACCEPTED_DRAFT] += counts.n_accepted_tokens;
    sim.sights[REJECTED_DRAFT] += counts.n_draft_tokens - counts.n_accepted_tokens;
}
