#include "tests/support/op_attention.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/support/op_batch.h"

enum {
    MAX_SINGLES = 256,
    GRAPH_ROWS = 8,
    MAX_SHARERS = 60,
    WINDOW_GROUP = 2, /* as group 0, but its plan knows the window */
    /* Multiplications that a case may spend on the reference beyond the rows that it must judge. */
    REFERENCE_BUDGET = 20000000,
};

/* A case's data. Its rows are those of its pieces, one piece after another. */
struct world {
    struct rig *rig;
    const struct attention_case *test;
    struct piece *pieces;
    int n_pieces;
    int *first_rows;    /* by sequence */
    struct piece *rows; /* each row as a piece */
    int n_rows;
    int width;
    int max_context;
    struct paging paging;
    struct pages pages;
    float *queries;
    int n_bias_heads;
    float *biases; /* [sequences, n_bias_heads, max_context] */
    float *gates;  /* optional, like the sinks */
    float *sink_values;
    struct weight sinks;
    float *outputs;
};

struct launch {
    struct device *device;
    struct batch batch;
    const struct kv_layer *kv;
    float scale;
    struct attention_mask mask;
    struct attention_extras extras;
    void *query;
    void *out;
    void *other_query; /* of the layer before */
    void *other_out;
};

static void list_rows(struct world *world) {
    const struct attention_case *test = world->test;
    world->pieces = rig_host(world->rig, MAX_LISTED + test->n_random, sizeof *world->pieces);
    for (int i = 0; i < MAX_LISTED && test->spans[i][0] + test->spans[i][1] > 0; i++) {
        world->pieces[world->n_pieces++] = (struct piece){i, test->spans[i][0], test->spans[i][1]};
    }
    for (int i = 0; i < test->n_random; i++, world->n_pieces++) {
        int position = rig_below(world->rig, test->random_below);
        world->pieces[world->n_pieces] = (struct piece){world->n_pieces, position, 1};
    }
    world->first_rows = rig_host(world->rig, world->n_pieces, sizeof(int));
    for (int i = 0; i < world->n_pieces; i++) {
        int end = world->pieces[i].position + world->pieces[i].n_rows;
        world->max_context = end > world->max_context ? end : world->max_context;
        world->first_rows[i] = world->n_rows;
        world->n_rows += world->pieces[i].n_rows;
    }
    world->rows = rig_host(world->rig, world->n_rows, sizeof *world->rows);
    for (int i = 0; i < world->n_pieces; i++) {
        for (int j = 0; j < world->pieces[i].n_rows; j++) {
            world->rows[world->first_rows[i] + j] =
                (struct piece){i, world->pieces[i].position + j, 1};
        }
    }
}

static int row_of(const struct world *world, const struct piece *piece) {
    return world->first_rows[piece->sequence] + piece->position -
           world->pieces[piece->sequence].position;
}

/* In FP8, neighbouring heads differ in their scales, and some keys are zero. */
static float head_factor(struct rig *rig, bool is_key) {
    if (rig->device->kv_type != DTYPE_F8) {
        return 1;
    }
    return is_key ? (float)rig_below(rig, 16) / 10 : ldexpf(1, rig_below(rig, 4) - 2);
}

/* Pages wholly behind a window may have gone to other sequences, so they stay poisoned. */
static int first_held_position(const struct world *world, int sequence) {
    int window = world->test->window;
    int first_key = window > 0 ? world->pieces[sequence].position + 1 - window : 0;
    return first_key > 0 ? first_key / PAGE_TOKENS * PAGE_TOKENS : 0;
}

/* Their entries in the page table would lead far outside the cache. */
static void spoil_freed_entries(const struct world *world) {
    for (int i = 0; i < world->n_pieces; i++) {
        int32_t *table = (int32_t *)world->paging.device_tables + world->paging.table_starts[i];
        for (int page = 0; page < first_held_position(world, i) / PAGE_TOKENS; page++) {
            rig_copy(world->rig, table + page, &(int32_t){INT32_MAX}, sizeof *table);
        }
    }
}

static void fill_cache(struct world *world, float deviation) {
    struct rig *rig = world->rig;
    struct heads heads = world->test->heads;
    size_t count = world->paging.n_used_elements;
    float *cache = memset(memory_new(count, sizeof *cache), POISON, count * sizeof *cache);
    for (int i = 0; i < world->n_pieces; i++) {
        int first = first_held_position(world, i);
        for (int at = first; at < world->pieces[i].position + world->pieces[i].n_rows; at++) {
            for (int head = 0; head < 2 * heads.n_kv; head++) {
                float *to = cache + paging_offset(&world->paging, i, at, head);
                float factor = head_factor(rig, head < heads.n_kv);
                for (int j = 0; j < heads.size; j++) {
                    to[j] = head < heads.n_kv ? factor * deviation * rig_normal(rig)
                                              : world->test->value_mean + factor * rig_normal(rig);
                }
            }
        }
    }
    paging_write(rig, &world->paging, cache);
    free(cache);
    world->pages = paging_read(rig, &world->paging);
}

/* The masks take turns: scattered holes, a hidden start that is longer than a segment, everything
 * hidden, and everything hidden after the start. */
static void fill_biases(struct world *world) {
    size_t n_masks = (size_t)world->n_pieces * world->n_bias_heads;
    world->biases = rig_values(world->rig, n_masks * world->max_context, 0, 1, DTYPE_F32);
    for (size_t mask = 0; mask < n_masks; mask++) {
        const struct piece *piece = &world->pieces[mask / world->n_bias_heads];
        for (int at = 0; at < world->max_context; at++) {
            bool is_hidden[] = {rig_below(world->rig, 4) == 0, at<270, true, at> 40};
            float *bias = &world->biases[mask * world->max_context + at];
            if (at >= piece->position + piece->n_rows) {
                *bias = NAN;
            } else if (is_hidden[mask % COUNT_OF(is_hidden)]) {
                *bias = -INFINITY;
            }
        }
    }
}

/* Most compete with the scores. The others outweigh them all or vanish, and overflow if they are
 * exponentiated as they are. */
static bool load_sinks(struct world *world) {
    static const float SINKS[] = {2.03F, 1e4F, 5.013F, -1e4F, -0.7F, 95, 7.51F, -3e38F, 0, 3e38F};
    int count = world->test->heads.n_query;
    world->sink_values = rig_host(world->rig, count, sizeof(float));
    for (int i = 0; i < count; i++) {
        world->sink_values[i] = SINKS[i % COUNT_OF(SINKS)] + (float)i / 64;
    }
    world->sinks = (struct weight){
        .parts = {{.data = world->sink_values, .type = DTYPE_F32, .n_rows = count}},
        .n_parts = 1,
        .n_rows = count,
        .n_columns = 1,
        .is_precise = true,
    };
    return rig_load(world->rig, &(struct weight *){&world->sinks}, 1);
}

/* A few are wide open or shut. */
static void fill_gates(struct world *world) {
    size_t count = (size_t)world->n_rows * world->width;
    world->gates = rig_values(world->rig, count, 0, 2, world->rig->device->activation_type);
    for (size_t i = 0; i < count; i += 37) {
        world->gates[i] = i % 2 ? 200 : -200;
    }
}

static float scale_of(const struct attention_case *test) {
    return test->scale > 0 ? test->scale : 1 / sqrtf((float)test->heads.size);
}

static struct launch launch_open(const struct world *world, int n_rows, int n_spans,
                                 bool has_long_spans) {
    struct rig *rig = world->rig;
    struct launch launch = {
        .device = rig->device,
        .batch = batch_open(rig, &world->paging, n_rows, n_spans, has_long_spans),
        .kv = &world->paging.kv,
        .scale = scale_of(world->test),
        .mask = {.window = world->test->window},
        .query = rig_rows(rig, n_rows, world->width, rig->device->activation_type),
        .out = rig_rows(rig, n_rows, world->width, rig->device->activation_type),
    };
    enum dtype type = rig->device->activation_type;
    launch.other_query = rig_rows(rig, n_rows, world->width, type);
    launch.other_out = rig_rows(rig, n_rows, world->width, type);
    if (world->sink_values) {
        launch.extras.sinks = &world->sinks;
    }
    if (world->gates) {
        launch.extras.gate = rig_rows(rig, n_rows, world->width, rig->device->activation_type);
    }
    if (world->biases) {
        launch.mask.n_bias_heads = world->n_bias_heads;
        launch.mask.bias_stride = world->max_context;
        launch.mask.bias =
            rig_rows(rig, n_spans, (size_t)world->n_bias_heads * world->max_context, DTYPE_F32);
    }
    return launch;
}

static void enqueue(void *context) {
    struct launch *launch = context;
    struct device *device = launch->device;
    /* The plan of another cache group must leave this one's alone. */
    struct batch other = launch->batch;
    other.group = 1;
    device->ops->plan_attention(device, &launch->batch);
    device->ops->plan_attention(device, &other);
    /* A layer before must leave the plan fit for this one, and its queries of NaN leave partial
     * results that show if they are read. */
    device->ops->attention(device, &launch->batch, launch->other_query, launch->kv, launch->scale,
                           &launch->mask, launch->extras, launch->other_out);
    device->ops->attention(device, &launch->batch, launch->query, launch->kv, launch->scale,
                           &launch->mask, launch->extras, launch->out);
}

/* Gives the launch the pieces' rows of `all`, and NaN for padding. */
static void write_rows(const struct world *world, const struct launch *launch, void *device_rows,
                       const float *all, const struct piece *pieces, int n_pieces) {
    size_t width = world->width;
    size_t count = launch->batch.n_rows * width;
    float *rows = memset(memory_new(count, sizeof(float)), POISON, count * sizeof(float));
    float *to = rows;
    for (int i = 0; i < n_pieces; to += pieces[i++].n_rows * width) {
        memcpy(to, all + row_of(world, &pieces[i]) * width, pieces[i].n_rows * width * sizeof *to);
    }
    rig_write(world->rig, device_rows, launch->device->activation_type, rows, count);
    free(rows);
}

static float *launch_run(const struct world *world, struct launch *launch,
                         struct device_graph *graph, const struct piece *pieces, int n_pieces) {
    struct rig *rig = world->rig;
    enum dtype type = rig->device->activation_type;
    size_t count = (size_t)launch->batch.n_rows * world->width;
    size_t n_biases = (size_t)world->n_bias_heads * world->max_context;
    for (int i = 0; world->biases && i < n_pieces; i++) {
        rig_copy(rig, (float *)launch->mask.bias + i * n_biases,
                 world->biases + pieces[i].sequence * n_biases, n_biases * sizeof(float));
    }
    write_rows(world, launch, launch->query, world->queries, pieces, n_pieces);
    if (world->gates) {
        write_rows(world, launch, (void *)launch->extras.gate, world->gates, pieces, n_pieces);
    }
    rig_poison(rig, launch->out, count * dtype_bytes(type));
    batch_write(rig, &launch->batch, &world->paging, pieces, n_pieces, NULL);
    if (graph) {
        rig->device->calls->replay(rig->device, graph);
    } else {
        enqueue(launch);
    }
    return rig_read(rig, launch->out, type, count);
}

/* Returns how far FP32's rounding of large scores may move the result, relative to the values. */
static double attend_exactly(const struct world *world, int row, int head, double *scores,
                             double *out) {
    const struct attention_case *test = world->test;
    struct piece at = world->rows[row];
    int size = test->heads.size;
    int kv_head = head / (test->heads.n_query / test->heads.n_kv);
    int first =
        test->window > 0 && at.position >= test->window ? at.position + 1 - test->window : 0;
    size_t offset = (size_t)row * world->width + head * size;
    const float *query = world->queries + offset;
    double peak = -INFINITY;
    for (int key = first; key <= at.position; key++) {
        const float *k =
            world->pages.values + paging_offset(&world->paging, at.sequence, key, kv_head);
        double score = 0;
        for (int i = 0; i < size; i++) {
            score += (double)query[i] * k[i];
        }
        scores[key] = score * scale_of(world->test);
        if (world->biases) {
            size_t mask = at.sequence * world->n_bias_heads + head % world->n_bias_heads;
            scores[key] += world->biases[mask * world->max_context + key];
        }
        peak = fmax(peak, scores[key]);
    }
    memset(out, 0, size * sizeof *out);
    if (peak == -INFINITY) {
        return 0;
    }
    double total = world->sink_values ? exp(world->sink_values[head] - peak) : 0;
    for (int key = first; key <= at.position; key++) {
        double weight = exp(scores[key] - peak);
        const float *v = world->pages.values + paging_offset(&world->paging, at.sequence, key,
                                                             test->heads.n_kv + kv_head);
        for (int i = 0; i < size; i++) {
            out[i] += weight * v[i];
        }
        total += weight;
    }
    for (int i = 0; i < size; i++) {
        out[i] /= total;
        if (world->gates) {
            out[i] /= 1 + exp(-(double)world->gates[offset + i]);
        }
    }
    return fabs(peak) * rig_roundoff(DTYPE_F32) * (1 - 1 / total);
}

/* The ends of a span, and both sides of every 256th key as a row or its window meets it. */
static bool is_edge_row(const struct world *world, int row) {
    struct piece at = world->rows[row];
    const struct piece *piece = &world->pieces[at.sequence];
    return at.position == piece->position || at.position == piece->position + piece->n_rows - 1 ||
           (at.position + 1) % 256 < 2 || abs(at.position + 1 - world->test->window) % 256 < 2;
}

static void judge_against_reference(const struct world *world) {
    struct rig *rig = world->rig;
    int size = world->test->heads.size;
    double *scores = rig_host(rig, world->max_context, sizeof *scores);
    double *wanted = rig_host(rig, size, sizeof *wanted);
    double cost = 0;
    for (int row = 0; row < world->n_rows; row++) {
        cost += 2.0 * world->width * (world->rows[row].position + 1);
    }
    int one_in = (int)(cost / REFERENCE_BUDGET) + 1;

    /* A sink can make an output too small for FP16. */
    double least_scale = world->sink_values ? 0x1p-12 : 0;
    struct verdict verdict = {.rig = rig, .tensor = "output", .head_size = size};
    for (int row = 0; row < world->n_rows; row++) {
        const float *got = world->outputs + (size_t)row * world->width;
        if (rig_below(rig, one_in) != 0 && !is_edge_row(world, row)) {
            verdict_finite(&verdict, row, got, world->width);
            continue;
        }
        for (int head = 0; head < world->test->heads.n_query; head++) {
            double tolerance = attend_exactly(world, row, head, scores, wanted);
            /* A small head's own size says less about the size of its errors. */
            tolerance += ((size < 64 ? 8 : 4) + (world->gates ? 2 : 0)) *
                         rig_roundoff(rig->device->activation_type);
            verdict_close(&verdict, row, head * size, got + head * size, wanted, size,
                          (struct allowance){.tolerance = tolerance, .least_scale = least_scale});
        }
    }
    verdict_report(&verdict);
}

/* Rows are reported by their position. */
static void judge_same(const struct world *world, const float *got, const struct piece *pieces,
                       int n_pieces) {
    struct verdict verdict = {
        .rig = world->rig,
        .tensor = "bits (a row is named by its position)",
        .head_size = world->test->heads.size,
    };
    for (int i = 0; i < n_pieces; i++) {
        for (int j = 0; j < pieces[i].n_rows; j++, got += world->width) {
            size_t row = row_of(world, &pieces[i]) + j;
            verdict_same(&verdict, pieces[i].position + j, got, world->outputs + row * world->width,
                         world->width);
        }
    }
    verdict_report(&verdict);
}

static void run_in_chunks(const struct world *world) {
    static const int LENGTHS[] = {3, 1, 37, 2, 129, 1, 17, 301, 64};
    struct piece *chunks = rig_host(world->rig, world->n_rows, sizeof *chunks);
    int n_chunks = 0;
    for (int i = world->n_pieces - 1; i >= 0; i--) {
        for (struct piece rest = world->pieces[i]; rest.n_rows > 0; n_chunks++) {
            int length = LENGTHS[n_chunks % COUNT_OF(LENGTHS)];
            length = length < rest.n_rows ? length : rest.n_rows;
            chunks[n_chunks] = (struct piece){i, rest.position, length};
            rest.position += length;
            rest.n_rows -= length;
        }
    }
    rig_stage(world->rig, "%d odd chunks", n_chunks);
    struct launch launch = launch_open(world, world->n_rows, n_chunks, true);
    judge_same(world, launch_run(world, &launch, NULL, chunks, n_chunks), chunks, n_chunks);
}

/* The case's last row, then rows by chance, every other one from an edge if that comes quickly. */
static struct piece *pick_singles(const struct world *world, int count) {
    struct piece *singles = rig_host(world->rig, count, sizeof *singles);
    for (int i = 0; i < count; i++) {
        int row = i == 0 ? world->n_rows - 1 : rig_below(world->rig, world->n_rows);
        for (int tries = 0; i % 2 == 1 && tries < 200 && !is_edge_row(world, row); tries++) {
            row = rig_below(world->rig, world->n_rows);
        }
        singles[i] = world->rows[row];
    }
    return singles;
}

static void run_as_singles(const struct world *world) {
    const int counts[] = {1, 3, world->n_rows < MAX_SINGLES ? world->n_rows : MAX_SINGLES};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        rig_stage(world->rig, "a batch of %d one-row spans", counts[i]);
        const struct piece *singles = pick_singles(world, counts[i]);
        struct launch launch = launch_open(world, counts[i], counts[i], false);
        launch.batch.group = i == 1 ? 0 : WINDOW_GROUP;
        launch.batch.max_context = i == 0 ? singles->position + 1 : 0;
        judge_same(world, launch_run(world, &launch, NULL, singles, counts[i]), singles, counts[i]);
    }
}

/* Rows of one sequence have all their pages in common, and a third of them claim fewer. */
static const struct shared_prefix *
list_prefixes(const struct world *world, const struct piece *pieces, int n_pieces, int n_spans) {
    struct shared_prefix *prefixes = rig_host(world->rig, n_spans, sizeof *prefixes);
    int count = 0;
    for (int sequence = world->n_pieces - 1; sequence >= 0; sequence--) {
        int before = 0;
        for (int i = 0; i < n_pieces; i++) {
            if (pieces[i].sequence == sequence) {
                int own = pieces[i].n_rows == 1 ? pieces[i].position : 0;
                int most = own < before ? own : before;
                bool claims_all = rig_below(world->rig, 3) > 0 || count < MAX_SHARERS / 2;
                prefixes[count++] =
                    (struct shared_prefix){i, claims_all ? most : rig_below(world->rig, most + 1)};
                before = own;
            }
        }
    }
    for (; count < n_spans; count++) {
        prefixes[count].span = count;
    }
    return rig_upload(world->rig, prefixes, n_spans * sizeof *prefixes);
}

static void run_sharing(const struct world *world, bool has_long_span) {
    int count = world->n_rows < MAX_SHARERS ? world->n_rows + 2 : MAX_SHARERS;
    struct piece *pieces = pick_singles(world, count);
    int n_rows = count + 1;
    for (int i = 0; i < world->n_pieces && has_long_span; i++) {
        if (world->pieces[i].n_rows > pieces[1].n_rows) {
            n_rows += world->pieces[i].n_rows - pieces[1].n_rows;
            pieces[1] = world->pieces[i];
        }
    }
    rig_stage(world->rig, "%d spans of %d rows that share prefixes", count, n_rows - 1);
    struct launch launch = launch_open(world, n_rows, count + 1, has_long_span);
    launch.batch.prefixes = list_prefixes(world, pieces, count, count + 1);
    struct device *device = launch.device;
    struct device_graph *graph = device->calls->capture(device, enqueue, &launch);
    judge_same(world, launch_run(world, &launch, graph, pieces, count), pieces, count);
    device->calls->discard(device, graph);
}

static void run_captured(const struct world *world) {
    static const int COUNTS[] = {2, GRAPH_ROWS, 5};
    struct launch *launch = rig_host(world->rig, 1, sizeof *launch);
    *launch = launch_open(world, GRAPH_ROWS, GRAPH_ROWS, false);
    struct device_graph *graph = launch->device->calls->capture(launch->device, enqueue, launch);
    for (size_t i = 0; i < COUNT_OF(COUNTS); i++) {
        rig_stage(world->rig, "replay with %d of %d rows", COUNTS[i], GRAPH_ROWS);
        const struct piece *singles = pick_singles(world, COUNTS[i]);
        judge_same(world, launch_run(world, launch, graph, singles, COUNTS[i]), singles, COUNTS[i]);
    }
}

void attention_run_case(struct rig *rig, const void *test_case) {
    const struct attention_case *test = test_case;
    struct world world = {
        .rig = rig, .test = test, .width = test->heads.n_query * test->heads.size};
    list_rows(&world);
    struct workload workload = {
        .hidden = 64,
        .intermediate = 64,
        .vocabulary = 64,
        .n_groups = 3,
        .heads = {test->heads, {2, 2, 16}, test->heads},
        .windows[WINDOW_GROUP] = test->window,
        .max_context = world.max_context,
        .max_rows = world.n_rows + MAX_SHARERS,
        .max_spans = world.n_rows < MAX_SINGLES ? world.n_rows + GRAPH_ROWS : MAX_SINGLES,
        .max_logit_rows = 1,
        .has_attention_gates = test->has_gate,
    };
    if (!rig_reserve(rig, &workload) || (test->has_sinks && !load_sinks(&world))) {
        return;
    }
    float deviation = test->deviation > 0 ? test->deviation : 1;
    world.paging = paging_open(rig, test->heads, world.pieces, world.n_pieces,
                               PAGING_WHOLE | (test->is_far ? PAGING_FAR : 0));
    fill_cache(&world, deviation);
    spoil_freed_entries(&world);
    world.queries = rig_values(rig, (size_t)world.n_rows * world.width, 0, deviation,
                               rig->device->activation_type);
    if (test->has_gate) {
        fill_gates(&world);
    }
    if (test->bias != BIAS_NONE) {
        world.n_bias_heads = test->bias == BIAS_SHARED ? 1 : test->heads.n_query;
        fill_biases(&world);
    }

    rig_stage(rig, "whole spans");
    bool has_long_spans = false;
    for (int i = 0; i < world.n_pieces; i++) {
        has_long_spans |= world.pieces[i].n_rows > 1;
    }
    int n_padding = has_long_spans ? 3 : 0;
    struct launch launch =
        launch_open(&world, world.n_rows + n_padding, world.n_pieces + n_padding, has_long_spans);
    world.outputs = launch_run(&world, &launch, NULL, world.pieces, world.n_pieces);
    judge_against_reference(&world);
    run_in_chunks(&world);
    run_as_singles(&world);
    if (test->window == 0 && test->bias == BIAS_NONE) {
        run_sharing(&world, false);
        run_sharing(&world, true);
    }
    run_captured(&world);
    pages_free(&world.pages);
}
