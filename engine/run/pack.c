#include "engine/run/pack.h"

#include <string.h>
#include <sys/param.h>

enum {
    ARRAY_ALIGNMENT = 16,
    MTP_ARRAYS = sizeof(struct mtp_rows) / sizeof(int32_t *),
};

struct offsets {
    size_t spans;
    size_t prefixes;
    size_t runs;
    size_t mtp;
    size_t mtp_bytes; /* of each of its arrays */
    size_t adapters;
    size_t logit_rows;
    size_t sample_rows;
    size_t filters;
    size_t pages;
};

static size_t array_bytes(size_t count, size_t item_bytes) {
    return roundup(count * item_bytes, ARRAY_ALIGNMENT);
}

static struct offsets lay_out(struct pack_shape shape) {
    struct offsets at = {.spans = array_bytes(shape.n_rows, shape.n_groups * sizeof(struct row))};
    at.prefixes = at.spans + array_bytes(shape.n_spans, shape.n_groups * sizeof(struct span));
    size_t n_prefixes = shape.shared_groups != 0 ? shape.n_groups * shape.n_spans : 0;
    at.runs = at.prefixes + array_bytes(n_prefixes, sizeof(struct shared_prefix));
    at.mtp = at.runs + array_bytes(shape.n_runs, sizeof(struct state_run));
    at.mtp_bytes = array_bytes(shape.first_mtp_row > 0 ? shape.n_rows : 0, sizeof(int32_t));
    at.adapters = at.mtp + MTP_ARRAYS * at.mtp_bytes;
    size_t n_adapters = shape.has_adapters ? shape.n_rows + shape.n_logit_rows : 0;
    at.logit_rows = at.adapters + array_bytes(n_adapters, sizeof(int32_t));
    at.sample_rows = at.logit_rows + array_bytes(shape.n_logit_rows, sizeof(int32_t));
    at.filters = at.sample_rows + array_bytes(shape.n_logit_rows, sizeof(struct sample_row));
    at.pages = at.filters + array_bytes(shape.n_logit_rows, sizeof(struct sample_filter));
    return at;
}

size_t pack_max_bytes(const struct step_limits *limits, const struct cache_groups *groups) {
    struct pack_shape largest = {
        .n_rows = limits->max_rows,
        .n_spans = limits->max_logit_rows,
        .n_logit_rows = limits->max_logit_rows,
        .n_groups = groups->count,
        .n_runs = limits->max_logit_rows,
        .first_mtp_row = mtp_first_step_row(limits->max_spans),
        .has_adapters = true,
        .shared_groups = 1,
    };
    size_t n_spans = limits->max_spans;
    int n_pages = groups_count_peak(groups, 0, limits->max_context, limits->max_rows);
    return lay_out(largest).pages + array_bytes(n_spans * n_pages, sizeof(int32_t)) +
           n_spans * (REQUEST_MAX_BIASES + REQUEST_MAX_STOP_TOKENS) * sizeof(struct token_bias);
}

struct pack_arrays pack_locate(char *buffer, struct pack_shape shape) {
    struct offsets at = lay_out(shape);
    return (struct pack_arrays){
        .rows = (struct row *)buffer,
        .spans = (struct span *)(buffer + at.spans),
        .prefixes = (struct shared_prefix *)(buffer + at.prefixes),
        .runs = (struct state_run *)(buffer + at.runs),
        .mtp = {(int32_t *)(buffer + at.mtp), (int32_t *)(buffer + at.mtp + at.mtp_bytes),
                (int32_t *)(buffer + at.mtp + 2 * at.mtp_bytes)},
        .adapters = shape.has_adapters ? (int32_t *)(buffer + at.adapters) : NULL,
        .logit_rows = (int32_t *)(buffer + at.logit_rows),
        .sample_rows = (struct sample_row *)(buffer + at.sample_rows),
        .filters = (struct sample_filter *)(buffer + at.filters),
        .pages = (int32_t *)(buffer + at.pages),
    };
}

void pack_describe_batches(const struct pack_arrays *arrays, struct pack_shape shape,
                           struct batch *batches) {
    for (int group = 0; group < shape.n_groups; group++) {
        batches[group] = (struct batch){
            .n_rows = shape.n_rows,
            .n_spans = shape.n_spans,
            .has_long_spans = shape.has_long_spans,
            .rows = arrays->rows + (size_t)group * shape.n_rows,
            .spans = arrays->spans + (size_t)group * shape.n_spans,
            .pages = arrays->pages,
            .prefixes = shape.shared_groups >> group & 1
                            ? arrays->prefixes + (size_t)group * shape.n_spans
                            : NULL,
            .max_context = shape.max_context,
            .group = group,
            .n_runs = shape.n_runs,
            .runs = arrays->runs,
        };
    }
}

/* Packs one cache group's rows and spans, and its page tables from entry `n_pages` on, less the
 * pages behind its window. Returns where they end. */
static int pack_group(const struct pack_arrays *arrays, struct pack_shape shape,
                      const struct step *step, int group, int n_pages) {
    struct row *rows = arrays->rows + (size_t)group * shape.n_rows;
    struct span *spans = arrays->spans + (size_t)group * shape.n_spans;
    int n_rows = 0;
    for (int i = 0; i < step->n_spans; i++) {
        const struct step_span *span = &step->spans[i];
        const struct group_table *table = &span->table->groups[group];
        int first_page = n_pages - table->first;
        if (shape.has_long_spans) {
            spans[i] = (struct span){n_rows, span->n_rows, span->position, first_page};
        }
        for (int j = 0; j < span->n_rows; j++) {
            int position = span->position + j;
            if (!shape.has_long_spans) {
                spans[n_rows] = (struct span){n_rows, 1, position, first_page};
            }
            rows[n_rows++] = (struct row){
                .token = span->tokens != NULL ? span->tokens[j] : TOKEN_FROM_HISTORY,
                .slot = span->slot,
                .position = position,
                .page = table->pages[position / PAGE_TOKENS],
            };
        }
        int n_span_pages = step_count_pages(span->position + span->n_rows) - table->first;
        memcpy(arrays->pages + n_pages, table->pages + table->first,
               n_span_pages * sizeof(int32_t));
        n_pages += n_span_pages;
    }
    for (int i = step->n_rows; i < shape.n_rows; i++) {
        rows[i] = (struct row){.slot = NO_SLOT};
    }
    for (int i = shape.has_long_spans ? step->n_spans : step->n_rows; i < shape.n_spans; i++) {
        spans[i] = (struct span){.first_row = step->n_rows};
    }
    return n_pages;
}

static void pack_prefixes(struct shared_prefix *to, struct pack_shape shape,
                          const struct step *step, const struct shared_prefix *found) {
    int n_found = shape.has_long_spans ? step->n_spans : step->n_rows;
    for (int i = 0; i < shape.n_spans; i++) {
        to[i] = i < n_found ? found[i] : (struct shared_prefix){.span = i};
    }
}

static void pack_runs(struct state_run *runs, int n_runs, const struct step *step) {
    static const struct state_run padding = {.from = NO_STATE, .to = NO_STATE, .saved = NO_STATE};
    int first_row = 0;
    for (int i = 0; i < n_runs; i++) {
        runs[i] = i < step->n_spans ? step->spans[i].run : padding;
        runs[i].first_row = first_row;
        first_row += runs[i].n_rows;
    }
}

static void pack_mtp_rows(const struct mtp_rows *rows, struct pack_shape shape,
                          const struct step *step) {
    for (int row = 0; row < shape.n_rows; row++) {
        rows->embeddings[row] = MTP_ZERO_ROW;
        rows->previous[row] = MTP_ZERO_ROW;
        rows->kept[row] = NO_ROW;
    }
    int row = 0;
    for (const struct step_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        for (int j = 0; j < span->n_rows; j++, row++) {
            int own = shape.first_mtp_row + row;
            if (j > 0 || !span->is_first) {
                rows->embeddings[row] = own;
                rows->previous[row] =
                    j > 0 ? own - 1 : mtp_ring_row(span->slot, span->position - 1);
            }
            if (span->n_rows - j <= MTP_RING_ROWS) {
                rows->kept[row] = mtp_ring_row(span->slot, span->position + j);
            }
        }
    }
}

static struct sample_row describe_sample(const struct step_span *span, int position,
                                         int first_bias) {
    const struct request *request = span->request;
    bool samples = position + 1 >= request->n_prompt;
    return (struct sample_row){
        .sampling = request->sampling,
        .slot = span->slot,
        .position = position,
        .n_prompt = request->n_prompt,
        .scored_token = samples ? NO_TOKEN : request->prompt[position + 1],
        .first_bias = first_bias,
        .n_biases = samples ? span->n_biases : 0,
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
            bool samples = n_after <= span->n_draft_tokens;
            arrays->filters[n_logit_rows] = (struct sample_filter){
                .mask = samples && span->is_masked ? n_masks++ : NO_MASK,
                .typical_p = span->request->typical_p,
                .reports_processed = span->request->reports_processed,
                .verifies_draft = samples && n_after > 0,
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

static void pack_adapters(const struct pack_arrays *arrays, struct pack_shape shape,
                          const struct step *step) {
    int32_t *next = arrays->adapters;
    for (const struct step_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        for (int j = 0; j < span->n_rows; j++) {
            *next++ = span->lora_slot;
        }
    }
    for (int i = step->n_rows; i < shape.n_rows; i++) {
        *next++ = NO_ADAPTER;
    }
    for (int i = 0; i < shape.n_logit_rows; i++) {
        *next++ = arrays->adapters[arrays->logit_rows[i]];
    }
}

struct pack_extent pack_step(char *buffer, struct pack_shape shape, const struct step *step,
                             const struct pack_prefixes *prefixes) {
    struct pack_arrays arrays = pack_locate(buffer, shape);
    int n_pages = 0;
    for (int group = 0; group < shape.n_groups; group++) {
        n_pages = pack_group(&arrays, shape, step, group, n_pages);
        if (shape.shared_groups >> group & 1) {
            pack_prefixes(arrays.prefixes + (size_t)group * shape.n_spans, shape, step,
                          prefixes->groups[group]);
        }
    }
    pack_runs(arrays.runs, shape.n_runs, step);
    if (shape.first_mtp_row > 0) {
        pack_mtp_rows(&arrays.mtp, shape, step);
    }
    size_t biases_offset = lay_out(shape).pages + array_bytes(n_pages, sizeof(int32_t));
    size_t n_biases = pack_samples(&arrays, (struct token_bias *)(buffer + biases_offset), step);
    for (int i = step->n_logit_rows; i < shape.n_logit_rows; i++) {
        arrays.logit_rows[i] = 0;
    }
    if (shape.has_adapters) {
        pack_adapters(&arrays, shape, step);
    }
    return (struct pack_extent){biases_offset,
                                biases_offset + n_biases * sizeof(struct token_bias)};
}
