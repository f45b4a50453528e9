#include "engine/run/pack.h"

#include <string.h>
#include <sys/param.h>

enum {
    ARRAY_ALIGNMENT = 16
};

struct offsets {
    size_t spans;
    size_t logit_rows;
    size_t sample_rows;
    size_t filters;
    size_t pages;
};

static size_t array_bytes(size_t count, size_t item_bytes) {
    return roundup(count * item_bytes, ARRAY_ALIGNMENT);
}

static struct offsets lay_out(struct pack_shape shape) {
    struct offsets at = {.spans = array_bytes(shape.n_rows, sizeof(struct row))};
    at.logit_rows = at.spans + array_bytes(shape.n_spans, sizeof(struct span));
    at.sample_rows = at.logit_rows + array_bytes(shape.n_logit_rows, sizeof(int32_t));
    at.filters = at.sample_rows + array_bytes(shape.n_logit_rows, sizeof(struct sample_row));
    at.pages = at.filters + array_bytes(shape.n_logit_rows, sizeof(struct sample_filter));
    return at;
}

size_t pack_max_bytes(const struct step_limits *limits) {
    struct pack_shape largest = {limits->max_rows, limits->max_logit_rows, limits->max_logit_rows,
                                 true};
    size_t n_spans = limits->max_spans;
    return lay_out(largest).pages +
           array_bytes(n_spans * step_count_pages(limits->max_context), sizeof(int32_t)) +
           n_spans * (REQUEST_MAX_BIASES + REQUEST_MAX_STOP_TOKENS) * sizeof(struct token_bias);
}

struct pack_arrays pack_locate(char *block, struct pack_shape shape) {
    struct offsets at = lay_out(shape);
    return (struct pack_arrays){
        .rows = (struct row *)block,
        .spans = (struct span *)(block + at.spans),
        .logit_rows = (int32_t *)(block + at.logit_rows),
        .sample_rows = (struct sample_row *)(block + at.sample_rows),
        .filters = (struct sample_filter *)(block + at.filters),
        .pages = (int32_t *)(block + at.pages),
    };
}

/* Returns the number of entries in all the page tables. */
static size_t pack_spans(const struct pack_arrays *arrays, bool has_long_spans,
                         const struct step *step) {
    int n_rows = 0;
    int n_pages = 0;
    for (int i = 0; i < step->n_spans; i++) {
        const struct step_span *span = &step->spans[i];
        if (has_long_spans) {
            arrays->spans[i] = (struct span){n_rows, span->n_rows, span->position, n_pages};
        }
        for (int j = 0; j < span->n_rows; j++) {
            int position = span->position + j;
            if (!has_long_spans) {
                arrays->spans[n_rows] = (struct span){n_rows, 1, position, n_pages};
            }
            arrays->rows[n_rows++] = (struct row){
                .token = span->tokens != NULL ? span->tokens[j] : TOKEN_FROM_HISTORY,
                .slot = span->slot,
                .position = position,
                .page = span->pages[position / PAGE_TOKENS],
            };
        }
        int n_span_pages = step_count_pages(span->position + span->n_rows);
        memcpy(arrays->pages + n_pages, span->pages, n_span_pages * sizeof(int32_t));
        n_pages += n_span_pages;
    }
    return n_pages;
}

static struct sample_row describe_sample(const struct step_span *span, int position,
                                         int first_bias) {
    const struct request *request = span->request;
    bool draws = position + 1 >= request->n_prompt;
    return (struct sample_row){
        .sampling = request->sampling,
        .slot = span->slot,
        .position = position,
        .n_prompt = request->n_prompt,
        .scored_token = draws ? NO_TOKEN : request->prompt[position + 1],
        .first_bias = first_bias,
        .n_biases = draws ? span->n_biases : 0,
    };
}

/* Returns the number of biases. */
static size_t pack_samples(const struct pack_arrays *arrays, struct token_bias *biases,
                           const struct step *step) {
    int n_logit_rows = 0;
    int n_biases = 0;
    int n_masks = 0;
    int first_row = 0;
    for (int i = 0; i < step->n_spans; i++) {
        const struct step_span *span = &step->spans[i];
        for (int j = span->n_rows - span->n_logit_rows; j < span->n_rows; j++) {
            arrays->logit_rows[n_logit_rows] = first_row + j;
            int n_after = span->n_rows - 1 - j;
            bool draws = n_after <= span->n_guesses;
            arrays->filters[n_logit_rows] = (struct sample_filter){
                .mask = draws && span->is_masked ? n_masks++ : NO_MASK,
                .typical_p = span->request->typical_p,
                .checks_guess = draws && n_after > 0,
            };
            arrays->sample_rows[n_logit_rows++] =
                describe_sample(span, span->position + j, n_biases);
        }
        first_row += span->n_rows;
        for (int j = 0; j < span->n_biases; j++) {
            biases[n_biases++] = span->biases[j];
        }
    }
    return n_biases;
}

static void pad(const struct pack_arrays *arrays, struct pack_shape shape,
                const struct step *step) {
    for (int i = step->n_rows; i < shape.n_rows; i++) {
        arrays->rows[i] = (struct row){.slot = NO_SLOT};
    }
    for (int i = shape.has_long_spans ? step->n_spans : step->n_rows; i < shape.n_spans; i++) {
        arrays->spans[i] = (struct span){.first_row = step->n_rows};
    }
    for (int i = step->n_logit_rows; i < shape.n_logit_rows; i++) {
        arrays->logit_rows[i] = 0;
    }
}

struct pack_extent pack_step(char *block, struct pack_shape shape, const struct step *step) {
    struct pack_arrays arrays = pack_locate(block, shape);
    size_t n_pages = pack_spans(&arrays, shape.has_long_spans, step);
    size_t biases_offset = lay_out(shape).pages + array_bytes(n_pages, sizeof(int32_t));
    size_t n_biases = pack_samples(&arrays, (struct token_bias *)(block + biases_offset), step);
    pad(&arrays, shape, step);
    return (struct pack_extent){biases_offset,
                                biases_offset + n_biases * sizeof(struct token_bias)};
}
