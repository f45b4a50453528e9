/* Every figure covers the requests that succeeded; the others are counted beside them. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/json.h"
#include "base/memory.h"
#include "bench/programs/load.h"

struct samples {
    double *values;
    size_t count;
    size_t capacity;
};

static void add_sample(struct samples *samples, double seconds) {
    samples->values =
        memory_grow(samples->values, &samples->capacity, samples->count + 1, sizeof(double));
    samples->values[samples->count++] = seconds * 1000;
}

static int compare_samples(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

/* Percentiles are by nearest rank. Frees the samples. */
static void print_samples(const char *name, struct samples *samples) {
    static const size_t percents[] = {50, 90, 99};
    printf(" \"%s\": ", name);
    if (samples->count == 0) {
        printf("null,\n");
        return;
    }
    qsort(samples->values, samples->count, sizeof(double), compare_samples);
    double sum = 0;
    for (size_t i = 0; i < samples->count; i++) {
        sum += samples->values[i];
    }
    printf("{\"mean\": %.4f", sum / samples->count);
    for (size_t i = 0; i < COUNT_OF(percents); i++) {
        size_t rank = howmany(percents[i] * samples->count, 100);
        printf(", \"p%zu\": %.4f", percents[i], samples->values[rank - 1]);
    }
    printf(", \"max\": %.4f},\n", samples->values[samples->count - 1]);
    free(samples->values);
}

static void print_totals(const struct record *records, int n_records) {
    struct samples first_token = {0};
    struct samples between_tokens = {0};
    struct samples per_token = {0}; /* each request's mean gap, which merged events do not bend */
    struct samples whole = {0};
    long long n_prompt_tokens = 0;
    long long n_tokens = 0;
    double stop = records[0].start;
    for (const struct record *record = records; record < records + n_records; record++) {
        if (record->failure != NULL) {
            continue;
        }
        double end = record->arrivals[record->n_tokens - 1];
        add_sample(&first_token, record->arrivals[0] - record->start);
        add_sample(&whole, end - record->start);
        if (record->n_tokens > 1) {
            add_sample(&per_token, (end - record->arrivals[0]) / (record->n_tokens - 1));
        }
        for (int i = 1; i < record->n_tokens; i++) {
            add_sample(&between_tokens, record->arrivals[i] - record->arrivals[i - 1]);
        }
        n_prompt_tokens += record->n_prompt;
        n_tokens += record->n_tokens;
        stop = fmax(stop, end);
    }
    double seconds = stop - records[0].start;
    printf(" \"seconds\": %.6f, \"prompt_tokens\": %lld, \"output_tokens\": %lld,\n"
           " \"output_tokens_per_s\": %.3f,\n",
           seconds, n_prompt_tokens, n_tokens, n_tokens > 0 ? n_tokens / seconds : 0);
    print_samples("first_token_ms", &first_token);
    print_samples("between_tokens_ms", &between_tokens);
    print_samples("per_token_ms", &per_token);
    print_samples("request_ms", &whole);
}

int load_report(const struct load_options *options, const struct record *records) {
    int n_requests = options->n_requests;
    int n_failed = 0;
    struct buffer first_failure = {0};
    for (int i = 0; i < n_requests; i++) {
        if (records[i].failure != NULL && n_failed++ == 0) {
            json_write_string(&first_failure, records[i].failure, strlen(records[i].failure));
        }
    }
    printf("{\"clients\": %d, \"requests\": %d, \"failed\": %d, \"first_failure\": %s,\n",
           options->n_clients, n_requests, n_failed, n_failed > 0 ? first_failure.data : "null");
    print_totals(records, n_requests);
    printf(" \"window\": ");
    struct window window;
    if (n_failed == 0 && n_requests <= options->n_clients &&
        load_find_window(records, n_requests, &window)) {
        printf("{\"streams\": %d, \"steps\": %d, \"mean_context\": %.2f, \"seconds\": %.6f, "
               "\"tokens_per_s\": %.3f}",
               n_requests, window.n_steps, window.mean_context, window.seconds,
               window.tokens_per_s);
    } else {
        printf("null");
    }
    printf("}\n");
    if (n_failed > 0) {
        fprintf(stderr, "load: %d of %d requests failed, the first with %s\n", n_failed, n_requests,
                first_failure.data);
    }
    buffer_free(&first_failure);
    return n_failed;
}
