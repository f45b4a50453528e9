#include "server/observe/record.h"

#include <microhttpd.h>
#include <sys/random.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/system.h"

enum {
    ID_DIGITS = 16
};

/* Odd, so no id comes twice, and large, so that neighbours look unlike. The start is random. */
static const uint64_t ID_STRIDE = 0x9E3779B97F4A7C15;
static const double MICROSECONDS_PER_SECOND = 1e6;

struct record record_begin(struct metrics *metrics) {
    struct record record = {.metrics = metrics, .arrived_seconds = system_seconds()};
    if (metrics->last_id == 0) {
        REQUIRE(getrandom(&metrics->last_id, sizeof(uint64_t), 0) == sizeof(uint64_t));
    }
    metrics->last_id += ID_STRIDE;
    for (int i = 0; i < ID_DIGITS; i++) {
        record.id[i] = "0123456789abcdef"[(metrics->last_id >> (4 * i)) & 0xF];
    }
    return record;
}

void record_prompt(struct record *record, int n_tokens, int n_cached, bool is_first_choice) {
    struct metrics *metrics = record->metrics;
    metrics->n_queried_tokens += (uint64_t)n_tokens;
    metrics->n_hit_tokens += (uint64_t)n_cached;
    if (is_first_choice) {
        metrics->n_prompt_tokens += (uint64_t)n_tokens;
        record->cached_tokens += n_cached;
    }
}

void record_token(struct record *record, double now_seconds, double *last_seconds) {
    struct metrics *metrics = record->metrics;
    metrics->n_generated_tokens++;
    if (record->generated_tokens++ == 0) {
        record->first_token_seconds = now_seconds;
        metrics_observe(&metrics->first_token, now_seconds - record->arrived_seconds);
    }
    if (*last_seconds > 0) {
        metrics_observe(&metrics->between_tokens, now_seconds - *last_seconds);
    }
    *last_seconds = now_seconds;
}

void record_sequence(struct record *record, struct ended_sequence sequence) {
    struct metrics *metrics = record->metrics;
    double decode_seconds = sequence.end_seconds - sequence.first_token_seconds;
    metrics->n_cut_at_length += sequence.is_cut_at_length;
    metrics->n_stopped += !sequence.is_cut_at_length;
    metrics_observe(&metrics->queue, sequence.admitted_seconds - record->arrived_seconds);
    metrics_observe(&metrics->prefill, sequence.first_token_seconds - sequence.admitted_seconds);
    metrics_observe(&metrics->decode, decode_seconds);
    if (sequence.n_generated_tokens > 1) {
        metrics_observe(&metrics->per_token, decode_seconds / (sequence.n_generated_tokens - 1));
    }
    metrics_observe_tokens(&metrics->prompt_tokens, sequence.n_prompt_tokens);
    metrics_observe_tokens(&metrics->generated_tokens, sequence.n_generated_tokens);
    if (sequence.n_generated_tokens > record->longest_choice_tokens) {
        record->longest_choice_tokens = sequence.n_generated_tokens;
    }
}

static enum outcome find_outcome(const struct record *record) {
    if (record->outcome != OUTCOME_COMPLETED) {
        return record->outcome;
    }
    switch (record->status) {
    case 0:
        return OUTCOME_DISCONNECTED;
    case MHD_HTTP_UNAUTHORIZED:
    case MHD_HTTP_FORBIDDEN:
        return OUTCOME_UNAUTHORIZED;
    case MHD_HTTP_REQUEST_TIMEOUT:
        return OUTCOME_TOO_SLOW;
    case MHD_HTTP_TOO_MANY_REQUESTS:
        return OUTCOME_OVERLOADED;
    case MHD_HTTP_SERVICE_UNAVAILABLE:
        return OUTCOME_UNAVAILABLE;
    case MHD_HTTP_FAILED_DEPENDENCY:
    case MHD_HTTP_INTERNAL_SERVER_ERROR:
        return OUTCOME_FAILED;
    default:
        return record->status < MHD_HTTP_BAD_REQUEST ? OUTCOME_COMPLETED : OUTCOME_INVALID;
    }
}

static struct log_field milliseconds(const char *name, double seconds) {
    return (struct log_field){
        .name = name, .number = (uint64_t)(seconds * MICROSECONDS_PER_SECOND), .n_decimals = 3};
}

static void log_request(const struct record *record, enum outcome outcome, double total_seconds) {
    const struct log_field fields[] = {
        {.name = "id", .word = record->id},
        {.name = "route", .word = record->route},
        {.name = "status", .number = (uint64_t)record->status},
        {.name = "outcome", .word = metrics_outcome_name(outcome)},
        {.name = "prompt_tokens", .number = (uint64_t)record->prompt_tokens},
        {.name = "cached_tokens", .number = (uint64_t)record->cached_tokens},
        {.name = "generated_tokens", .number = (uint64_t)record->generated_tokens},
        milliseconds("total_ms", total_seconds),
        milliseconds("first_token_ms", record->generated_tokens > 0
                                           ? record->first_token_seconds - record->arrived_seconds
                                           : 0),
    };
    log_fields("request", fields, COUNT_OF(fields) - (record->generated_tokens > 0 ? 0 : 1));
}

void record_end(const struct record *record) {
    if (record->route == NULL) {
        return;
    }
    enum outcome outcome = find_outcome(record);
    double total_seconds = system_seconds() - record->arrived_seconds;
    record->metrics->n_requests[outcome]++;
    if (record->is_generation && outcome == OUTCOME_COMPLETED) {
        metrics_observe(&record->metrics->total, total_seconds);
        metrics_observe_tokens(&record->metrics->longest_choice, record->longest_choice_tokens);
    }
    log_request(record, outcome, total_seconds);
}
