#include "server/observe/metrics.h"

#include <inttypes.h>
#include <string.h>

#include "base/escape.h"
#include "base/log.h"
#include "base/memory.h"

/* From a fraction of a GPU's step to past the longest wait in the queue. One set serves all the
 * histograms, since a step on a CPU, or a preemption, can take as long as a queue. */
static const double BOUNDS[] = {0.0005, 0.001, 0.0015, 0.002, 0.003, 0.005, 0.0075, 0.01,
                                0.015,  0.025, 0.05,   0.1,   0.25,  0.5,   1,      2.5,
                                5,      10,    20,     40,    80,    160,   320,    640};
_Static_assert(COUNT_OF(BOUNDS) == HISTOGRAM_N_BOUNDS, "one bound a bucket");

static const char *const OUTCOME_NAMES[N_OUTCOMES] = {
    [OUTCOME_COMPLETED] = "completed",       [OUTCOME_INVALID] = "invalid",
    [OUTCOME_UNAUTHORIZED] = "unauthorized", [OUTCOME_OVERLOADED] = "overloaded",
    [OUTCOME_EXPIRED] = "expired",           [OUTCOME_UNAVAILABLE] = "unavailable",
    [OUTCOME_INTERRUPTED] = "interrupted",   [OUTCOME_DISCONNECTED] = "disconnected",
    [OUTCOME_TOO_SLOW] = "too_slow",         [OUTCOME_FAILED] = "failed",
};

const char *metrics_outcome_name(enum outcome outcome) {
    return OUTCOME_NAMES[outcome];
}

void metrics_observe(struct histogram *histogram, double seconds) {
    int bucket = 0;
    while (bucket < HISTOGRAM_N_BOUNDS && seconds > BOUNDS[bucket]) {
        bucket++;
    }
    histogram->counts[bucket]++;
    histogram->sum += seconds;
}

/* ---- The text format ---- */

static void write_head(struct buffer *out, const char *name, const char *type, const char *help) {
    buffer_format(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_counter(struct buffer *out, const char *name, uint64_t value, const char *help) {
    write_head(out, name, "counter", help);
    buffer_format(out, "%s %" PRIu64 "\n", name, value);
}

static void write_gauge(struct buffer *out, const char *name, const char *labels, double value,
                        const char *help) {
    write_head(out, name, "gauge", help);
    buffer_format(out, "%s%s %.15g\n", name, labels, value);
}

static void write_histogram(struct buffer *out, const char *name, const struct histogram *histogram,
                            const char *help) {
    write_head(out, name, "histogram", help);
    uint64_t count = 0;
    for (int i = 0; i < HISTOGRAM_N_BOUNDS; i++) {
        count += histogram->counts[i];
        buffer_format(out, "%s_bucket{le=\"%g\"} %" PRIu64 "\n", name, BOUNDS[i], count);
    }
    count += histogram->counts[HISTOGRAM_N_BOUNDS];
    buffer_format(out, "%s_bucket{le=\"+Inf\"} %" PRIu64 "\n", name, count);
    buffer_format(out, "%s_sum %.6f\n%s_count %" PRIu64 "\n", name, histogram->sum, name, count);
}

/* The format has escapes for a backslash, a quote and a line feed alone, and refuses JSON's others.
 * So the value is the name as the log shows it, with those escapes escaped. */
static void append_label_value(struct buffer *out, const char *text) {
    struct buffer shown = {0};
    escape_append(&shown, text, strlen(text), "");
    escape_append(out, shown.data, shown.length, "\"\\");
    buffer_free(&shown);
}

/* ---- The metrics ---- */

static void write_load(struct buffer *out, const struct engine_status *status, const char *labels) {
    write_gauge(out, "vllm:num_requests_waiting", labels, status->n_waiting,
                "Sequences that wait to run.");
    write_gauge(out, "vllm:num_requests_running", labels, status->n_running,
                "Sequences in the batch.");
    write_gauge(out, "vllm:kv_cache_usage_perc", labels,
                (double)status->n_pages_held / status->n_pages,
                "Share of the KV pool that sequences hold, from 0 to 1.");
}

static void write_engine(struct buffer *out, struct engine *engine, const char *model_name) {
    const struct engine_info *info = engine_info(engine);
    struct engine_status status = engine_status(engine);
    struct buffer labels = {0};
    buffer_append_text(&labels, "{model_name=\"");
    append_label_value(&labels, model_name);
    buffer_append_text(&labels, "\"}");
    write_load(out, &status, labels.data);
    labels.length--; /* reopens the braces */
    buffer_format(&labels, ",device=\"%s\",dtype=\"%s\"}", info->device, dtype_name(info->dtype));
    write_gauge(out, "gannet_model_info", labels.data, 1, "The model, once it has loaded.");
    buffer_free(&labels);

    write_gauge(out, "gannet_engine_healthy", "", !status.failed && !status.stuck,
                "0 if the engine is stuck or its device has failed, and otherwise 1.");
    write_gauge(out, "gannet_max_batch", "", info->max_batch, "Sequences that may run at once.");
    write_gauge(out, "gannet_max_queue", "", info->max_queue,
                "Sequences that may wait beyond the batch.");
    write_gauge(out, "gannet_kv_pages", "", status.n_pages, "Pages in the KV pool.");
    write_gauge(out, "gannet_kv_pages_held", "", status.n_pages_held, "Pages that sequences hold.");
    write_gauge(out, "gannet_kv_pages_cached", "", status.n_pages_cached,
                "Pages kept for prefix hits until they are needed.");
    write_counter(out, "gannet_steps_total", status.n_steps, "Steps of the engine.");
    write_counter(out, "gannet_preemptions_total", status.n_preemptions,
                  "Times that a sequence gave up its pages, to be computed again.");
    write_counter(out, "gannet_guesses_total", status.n_draft_tokens,
                  "Draft tokens that speculation proposed.");
    write_counter(out, "gannet_guesses_kept_total", status.n_accepted_tokens,
                  "Draft tokens that were accepted.");
}

static void write_requests(struct buffer *out, const struct metrics *metrics) {
    write_head(out, "gannet_requests_total", "counter",
               "Requests that have ended, without probes and scrapes.");
    for (int i = 0; i < N_OUTCOMES; i++) {
        buffer_format(out, "gannet_requests_total{outcome=\"%s\"} %" PRIu64 "\n", OUTCOME_NAMES[i],
                      metrics->n_requests[i]);
    }
    write_counter(out, "gannet_prompt_tokens_total", metrics->n_prompt_tokens,
                  "Tokens of the prompts that have run, each prompt once.");
    write_counter(out, "gannet_generated_tokens_total", metrics->n_generated_tokens,
                  "Tokens generated for clients.");
    write_counter(out, "gannet_prefix_cache_queried_tokens_total", metrics->n_queried_tokens,
                  "Prompt tokens of the sequences that have run.");
    write_counter(out, "gannet_prefix_cache_hit_tokens_total", metrics->n_hit_tokens,
                  "Queried tokens that the prefix cache spared.");
    write_histogram(out, "gannet_first_token_seconds", &metrics->first_token,
                    "From a request's arrival to its first generated token.");
    write_histogram(out, "gannet_between_tokens_seconds", &metrics->between_tokens,
                    "From one token of a sequence to its next.");
    write_histogram(out, "gannet_request_seconds", &metrics->total,
                    "From arrival to the end of the reply, for completed generations.");
}

void metrics_write(const struct metrics *metrics, const char *version, struct engine *engine,
                   const char *model_name, struct buffer *out) {
    write_head(out, "gannet_build_info", "gauge", "The server's version.");
    buffer_format(out, "gannet_build_info{version=\"%s\"} 1\n", version);
    if (engine != NULL) {
        write_engine(out, engine, model_name);
    }
    write_requests(out, metrics);
    write_counter(out, "gannet_log_lines_dropped_total", log_count_dropped(),
                  "Lines of the log that standard error did not take.");
}
