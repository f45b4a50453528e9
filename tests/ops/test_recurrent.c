/* The `recurrent` op. A few sequences each run whole, and are judged against FP64. Their tokens
 * then run again in every way that kernels/recurrent.h allows, and must keep their bits. A state's
 * bytes are opaque, so it is judged by the outputs that follow from it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/support/op_recurrent.h"
#include "tests/unit/suite.h"

enum {
    N_SEQUENCES = 3,
    N_STATES = 6,
    SHORT_RUN = 1 + MAX_DRAFT_TOKENS,
    /* Of every sequence but the first. */
    SHORT_LENGTH = 40,
    GRAPH_ROWS = 32,
    GRAPH_RUNS = 5,
    /* Tokens that show a state to be right: past the convolution's reach. */
    PROBE_ROWS = 5,
    /* Multiplications that a case spends on the reference of a sequence, roughly. */
    REFERENCE_BUDGET = 150000000,
    /* In roundings. The inputs of the convolution are rounded, and the norm of q S magnifies that
     * where its terms cancel. */
    TOLERANCE = 24,
};

/* Tensor cores keep about 13 bits of a sum of FP8 products. */
static const double FP8_SUM_ROUNDOFF = 0x1p-10;

struct recurrent_case {
    struct op_case base;
    struct recurrent_shape shape;
    int hidden;
    int n_rows; /* of the first sequence */
    bool is_grouped;
    bool is_fp8;
};

/* clang-format off */
static const struct recurrent_case CASES[] = {
    {{"tiny", CASE_QUICK | CASE_CPU_ONLY}, {2, 4, 16, 32, 4}, 32, 140, false, false},
    {{"odd sizes, grouped", CASE_QUICK | CASE_CPU_ONLY}, {3, 9, 7, 43, 3}, 21, 50, true, false},
    {{"one tap, FP8", CASE_CPU_ONLY}, {2, 2, 8, 8, 1}, 136, 50, false, true},
    {{"a long prefill", CASE_CPU_ONLY}, {2, 2, 16, 8, 4}, 16, 1100, true, true},
    {{"2 value heads a key head", 0}, {1, 2, 128, 128, 4}, 64, 70, false, false},
    {{"3 value heads a key head, grouped, FP8", CASE_GPU_ONLY | CASE_QUICK}, {2, 6, 128, 128, 4}, 256, 70, true, true},
    {{"1 value head a key head, grouped", CASE_GPU_ONLY}, {3, 3, 128, 128, 4}, 72, 1100, true, false},
    {{"Qwen3.5-35B's heads", CASE_GPU_ONLY | CASE_ONE_TYPE}, {16, 32, 128, 128, 4}, 128, 140, false, false},
    {{"Qwen3.5-27B's heads, FP8", CASE_GPU_ONLY | CASE_ONE_TYPE}, {16, 48, 128, 128, 4}, 256, 330, false, true},
};
/* clang-format on */

/* A run, by the tokens that it takes. */
struct part {
    int sequence;
    int position;
    int n_rows;
    int from;
    int to;
    int n_replayed;
    int n_tentative;
    int n_wrong; /* its last rows, which hold other tokens than the sequence's */
    int saved;
    int saved_after; /* 0 saves nothing */
};

struct world {
    struct rig *rig;
    struct recurrent_model model;
    int width; /* of the output */
    int max_rows;
    int lengths[N_SEQUENCES];
    float *inputs[N_SEQUENCES];
    const float *outputs[N_SEQUENCES]; /* of each sequence in one run */
    struct state_layer states;
    size_t state_bytes;
    /* On the device. */
    void *x;
    void *out;
    struct row *rows;
    struct span *spans;
    struct state_run *runs;
    struct batch batch;
    struct device_graph *graph; /* NULL launches each step as it is */
};

static void enqueue(void *context) {
    struct world *world = context;
    struct device *device = world->rig->device;
    device->ops->recurrent(device, &world->batch, &world->model.weights, world->x, &world->states,
                           world->out);
}

/* Uploads the parts, with padding up to the batch's counts. As in the engine, a short run is a span
 * for each row. */
static void write_batch(struct world *world, const struct part *parts, int n_parts) {
    struct rig *rig = world->rig;
    const struct batch *batch = &world->batch;
    size_t hidden = world->model.hidden;
    struct row *rows = rig_host(rig, batch->n_rows, sizeof *rows);
    struct span *spans = rig_host(rig, batch->n_spans, sizeof *spans);
    struct state_run *runs = rig_host(rig, batch->n_runs, sizeof *runs);
    float *x = rig_host(rig, batch->n_rows * hidden, sizeof *x);
    int row = 0;
    int n_spans = 0;
    for (int i = 0; i < n_parts; i++) {
        const struct part *part = &parts[i];
        REQUIRE(part->position + part->n_rows <= world->lengths[part->sequence]);
        runs[i] = (struct state_run){
            row,
            part->n_rows,
            part->from,
            part->to,
            part->n_replayed,
            part->n_tentative,
            part->saved_after > 0 ? part->saved : NO_STATE,
            part->saved_after,
        };
        for (int j = 0; j < part->n_rows; j++, row++) {
            int position = part->position + j;
            rows[row] = (struct row){.slot = i, .position = position};
            if (j == 0 || part->n_rows <= SHORT_RUN) {
                spans[n_spans++] = (struct span){.first_row = row, .position = position};
            }
            spans[n_spans - 1].n_rows++;
            float sign = j < part->n_rows - part->n_wrong ? 1 : -1;
            for (size_t k = 0; k < hidden; k++) {
                x[row * hidden + k] = sign * world->inputs[part->sequence][position * hidden + k];
            }
        }
    }
    for (; row < batch->n_rows; row++) {
        rows[row].slot = NO_SLOT;
        memset(x + row * hidden, POISON, hidden * sizeof *x);
    }
    rig_copy(rig, world->rows, rows, batch->n_rows * sizeof *rows);
    rig_copy(rig, world->spans, spans, batch->n_spans * sizeof *spans);
    rig_copy(rig, world->runs, runs, batch->n_runs * sizeof *runs);
    rig_write(rig, world->x, rig->device->activation_type, x, batch->n_rows * hidden);
}

/* Returns the outputs of the parts' rows. */
static const float *launch(struct world *world, const struct part *parts, int n_parts) {
    struct rig *rig = world->rig;
    enum dtype type = rig->device->activation_type;
    struct batch needed = {.rows = world->rows, .spans = world->spans, .runs = world->runs};
    for (; needed.n_runs < n_parts; needed.n_runs++) {
        int n_rows = parts[needed.n_runs].n_rows;
        needed.n_rows += n_rows;
        needed.n_spans += n_rows > SHORT_RUN ? 1 : n_rows;
        needed.has_long_spans |= n_rows > SHORT_RUN;
    }
    struct batch captured = world->batch;
    bool replays = world->graph && !needed.has_long_spans;
    world->batch = replays ? captured : needed;
    write_batch(world, parts, n_parts);
    size_t count = (size_t)needed.n_rows * world->width;
    rig_poison(rig, world->out, count * dtype_bytes(type));
    if (replays) {
        rig->device->calls->replay(rig->device, world->graph);
    } else {
        enqueue(world);
    }
    world->batch = captured;
    return rig_read(rig, world->out, type, count);
}

/* Runs a step whose rows must have the bits that they had in the whole sequences. */
static void step(struct world *world, const struct part *parts, int n_parts) {
    const float *got = launch(world, parts, n_parts);
    size_t width = world->width;
    for (const struct part *part = parts; part < parts + n_parts; part++) {
        char *name = memory_format(
            "run %td of %d (sequence %d from position %d: %d rows, %d replayed, %d tentative, "
            "state %d to %d%s)",
            part - parts, n_parts, part->sequence, part->position, part->n_rows, part->n_replayed,
            part->n_tentative, part->from, part->to, world->graph ? ", with graphs" : "");
        struct verdict verdict = {
            .rig = world->rig, .tensor = name, .head_size = world->model.shape.value_size};
        for (int i = 0; i < part->n_rows - part->n_wrong; i++) {
            verdict_same(&verdict, i, got + i * width,
                         world->outputs[part->sequence] + (part->position + i) * width, (int)width);
        }
        verdict_report(&verdict);
        free(name);
        got += part->n_rows * width;
    }
}

static void step_one(struct world *world, struct part part) {
    step(world, &part, 1);
}

/* Brings a sequence's first `n_rows` tokens into `state`. */
static void prefill(struct world *world, int sequence, int n_rows, int state) {
    step_one(world,
             (struct part){.sequence = sequence, .n_rows = n_rows, .from = NO_STATE, .to = state});
}

static struct part in_place(int sequence, int position, int n_rows, int state) {
    return (struct part){
        .sequence = sequence, .position = position, .n_rows = n_rows, .from = state, .to = state};
}

static void judge_whole(struct world *world, int sequence) {
    struct rig *rig = world->rig;
    struct recurrent_shape shape = world->model.shape;
    size_t width = world->width;
    int n_rows = world->lengths[sequence];
    rig_stage(rig, "sequence %d, whole", sequence);
    struct part whole = {.sequence = sequence, .n_rows = n_rows, .from = NO_STATE, .to = sequence};
    const float *got = world->outputs[sequence] = launch(world, &whole, 1);

    size_t row_cost =
        (recurrent_channels(shape) + width) * world->model.hidden + 2 * width * shape.key_size;
    int n_judged = (int)fmin(n_rows, (double)REFERENCE_BUDGET / (double)row_cost);
    double *wanted = rig_host(rig, n_judged * width, sizeof *wanted);
    double *doubts = rig_host(rig, n_judged, sizeof *doubts);
    exact_recurrent(&world->model, world->inputs[sequence], n_judged, wanted, doubts);
    double roundoff = rig_roundoff(rig->device->activation_type) +
                      (world->model.is_fp8 && rig->device->has_fp8_gemm ? FP8_SUM_ROUNDOFF : 0);
    struct verdict verdict = {.rig = rig, .tensor = "output", .head_size = shape.value_size};
    for (int row = 0; row < n_judged; row++) {
        struct allowance allowance = {TOLERANCE * (roundoff + doubts[row]), 0.25, 0};
        verdict_close(&verdict, row, 0, got + row * width, wanted + row * width, (int)width,
                      allowance);
    }
    verdict_report(&verdict);
}

/* All sequences advance together by random amounts, and sometimes move to their other state. */
static void cut_into_steps(struct world *world) {
    struct rig *rig = world->rig;
    rig_stage(rig, "random cuts");
    struct part last[N_SEQUENCES] = {0};
    for (int n_parts = N_SEQUENCES; n_parts > 0;) {
        struct part parts[N_SEQUENCES];
        bool has_long = rig_below(rig, 3) == 0;
        int first = rig_below(rig, N_SEQUENCES);
        n_parts = 0;
        for (int turn = 0; turn < N_SEQUENCES; turn++) {
            int i = (first + turn) % N_SEQUENCES;
            int position = last[i].position + last[i].n_rows;
            int most = has_long ? world->lengths[i] / 3 : rig_below(rig, 2) ? SHORT_RUN : 1;
            int n_rows = (int)fmin(1 + rig_below(rig, most), world->lengths[i] - position);
            last[i] = (struct part){.sequence = i,
                                    .position = position,
                                    .n_rows = n_rows,
                                    .from = position == 0 ? NO_STATE : last[i].to,
                                    .to = 2 * i + rig_below(rig, 2)};
            if (n_rows > 0) {
                parts[n_parts++] = last[i];
            }
        }
        if (n_parts > 0) {
            step(world, parts, n_parts);
        }
    }
}

static void fork_a_state(struct world *world) {
    rig_stage(world->rig, "runs that read one state");
    prefill(world, 1, 2, 0);
    for (int longest = 2; longest <= 20; longest += 18) {
        struct part forks[] = {in_place(1, 2, 1, 0), in_place(1, 2, longest, 0)};
        forks[0].to = 3;
        forks[1].to = 1;
        step(world, forks, 2);
        struct part next[] = {in_place(1, 2 + longest, PROBE_ROWS, 1),
                              in_place(1, 3, PROBE_ROWS, 3)};
        step(world, next, 2);
    }
    step_one(world, in_place(1, 2, PROBE_ROWS, 0));
}

/* Of a run's `n_tentative` draft tokens, the first `n_accepted` are the sequence's. */
static struct part with_drafts(struct part part, int n_tentative, int n_accepted) {
    part.n_rows += n_tentative;
    part.n_tentative = n_tentative;
    part.n_wrong = n_tentative - n_accepted;
    return part;
}

/* The replay is followed by a single row, by a long run and by new drafts, all from one state. */
static void replay_drafts(struct world *world, int n_tentative, int n_accepted) {
    rig_stage(world->rig, "%d of %d drafts accepted", n_accepted, n_tentative);
    int start = 1 + n_accepted % 4;
    int n_certain = n_tentative == 3 ? 2 : 1;
    prefill(world, 2, start, 0);
    step_one(world, with_drafts(in_place(2, start, n_certain, 0), n_tentative, n_accepted));

    int position = start + n_certain + n_accepted;
    int n_next = n_accepted % 3 + 1;
    struct part forks[] = {in_place(2, position, 1, 0),
                           with_drafts(in_place(2, position, 1, 0), 3, n_next),
                           in_place(2, position, SHORT_RUN + 3, 0)};
    for (int i = 0; i < 3; i++) {
        forks[i].n_replayed = n_accepted;
        forks[i].to = i + 1;
    }
    step(world, forks, 2);
    step(world, &forks[2], 1);
    struct part again = with_drafts(in_place(2, position, 1, 0), MAX_DRAFT_TOKENS, n_next);
    again.n_replayed = n_accepted;
    step_one(world, again);

    struct part probes[] = {in_place(2, position + 1 + n_next, PROBE_ROWS, 0),
                            in_place(2, position + 1, PROBE_ROWS, 1),
                            in_place(2, position + 1 + n_next, PROBE_ROWS, 2),
                            in_place(2, position + SHORT_RUN + 3, PROBE_ROWS, 3)};
    probes[0].n_replayed = probes[2].n_replayed = n_next;
    step(world, probes, COUNT_OF(probes));
}

static void run_only_tentative_rows(struct world *world) {
    rig_stage(world->rig, "runs whose rows are all tentative");
    struct part runs[] = {in_place(1, 0, 0, 1), in_place(1, 2, 0, 1), in_place(1, 3, 0, 1),
                          in_place(1, 3, 0, 1)};
    runs[0].from = NO_STATE;
    runs[1].n_replayed = 2;
    runs[2].n_replayed = 1;
    runs[3].to = 2;
    step_one(world, with_drafts(runs[0], 3, 2));
    step_one(world, with_drafts(runs[1], 1, 1));
    step_one(world, with_drafts(runs[2], 2, 1));
    step_one(world, with_drafts(runs[3], MAX_DRAFT_TOKENS, 6));
    struct part probes[] = {in_place(1, 3, PROBE_ROWS, 1), in_place(1, 9, PROBE_ROWS, 2)};
    probes[1].n_replayed = 6;
    step(world, probes, COUNT_OF(probes));
}

/* The journal grows by a token a step until it is full, and then loses its first few. */
static void journal_replayed_tokens(struct world *world) {
    rig_stage(world->rig, "replayed tokens that stay in the journal");
    prefill(world, 1, 2, 0);
    for (int i = 0; i < MAX_DRAFT_TOKENS; i++) {
        struct part run = in_place(1, 2 + i, 1, 0);
        run.n_replayed = i;
        run.n_tentative = i + 1;
        step_one(world, run);
    }
    struct part run = in_place(1, 2 + MAX_DRAFT_TOKENS, 2, 0);
    run.n_replayed = MAX_DRAFT_TOKENS;
    run.n_tentative = 6;
    step_one(world, run);
    run = in_place(1, run.position + 2, 1, 0);
    run.to = 1;
    run.n_replayed = 6;
    run.n_tentative = 7;
    step_one(world, run);
    struct part probes[] = {in_place(1, run.position, PROBE_ROWS, 0),
                            in_place(1, run.position + 1, PROBE_ROWS, 1)};
    probes[0].n_replayed = 6;
    probes[1].n_replayed = 7;
    step(world, probes, COUNT_OF(probes));
}

/* The run starts after `start` tokens and replays `n_replayed` more; a short one has drafts. */
static void save_a_state(struct world *world, int start, int n_replayed, int n_rows,
                         int saved_after) {
    rig_stage(world->rig, "saving after %d tokens of a run of %d replayed and %d rows, from %d",
              saved_after, n_replayed, n_rows, start);
    struct part run = in_place(0, start + n_replayed, n_rows, 4);
    if (start == 0) {
        run.from = NO_STATE;
    } else {
        struct part before = {.n_rows = start, .from = NO_STATE, .to = 4};
        step_one(world, with_drafts(before, n_replayed, n_replayed));
    }
    run.n_replayed = n_replayed;
    run.saved = 2;
    run.saved_after = saved_after;
    int n_accepted = n_rows + 2 <= SHORT_RUN ? 1 : 0;
    step_one(world, with_drafts(run, 2 * n_accepted, n_accepted));
    struct part probes[] = {in_place(0, start + saved_after, PROBE_ROWS, 2),
                            in_place(0, run.position + n_rows + n_accepted, PROBE_ROWS, 4)};
    probes[1].n_replayed = n_accepted;
    step(world, probes, COUNT_OF(probes));
}

static void save_states(struct world *world) {
    int longest = world->lengths[0] - 2 * PROBE_ROWS - 3;
    const int runs[][4] = {
        {0, 0, longest, 1},
        {0, 0, longest, longest - 3},
        {3, 0, longest, longest},
        {2, 4, longest, 2},
        {2, 4, longest, 4},
        {2, 4, 20, 17},
        {0, 0, 3, 2},
        {5, 0, 1, 1},
        {1, 7, 1, 1},
        {1, 7, 1, 7},
        {3, 3, 1, 4},
        {3, 2, SHORT_RUN, 6},
    };
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        save_a_state(world, runs[i][0], runs[i][1], runs[i][2], runs[i][3]);
    }
}

/* Padding runs name state 0, with all their fields zero. */
static void leave_other_states(struct world *world) {
    struct rig *rig = world->rig;
    rig_stage(rig, "states that no run writes");
    size_t stride = world->states.stride;
    prefill(world, 0, 3, 0);
    prefill(world, 1, 3, 2);
    char *before = rig_host(rig, N_STATES, stride);
    char *after = rig_host(rig, N_STATES, stride);
    rig_copy(rig, before, world->states.data, N_STATES * stride);
    for (int n_rows = 2; n_rows <= 20; n_rows += 18) {
        struct part parts[] = {in_place(1, 3, n_rows, 2), with_drafts(in_place(1, 3, 1, 2), 7, 7)};
        parts[0].to = 1;
        parts[1].to = 3;
        step(world, parts, COUNT_OF(parts));
    }
    rig_copy(rig, after, world->states.data, N_STATES * stride);
    for (size_t state = 0; state < N_STATES; state++) {
        size_t first = state * stride + (state == 1 || state == 3 ? world->state_bytes : 0);
        if (memcmp(before + first, after + first, (state + 1) * stride - first) != 0) {
            rig_fail(rig, "state %zu, or the gap after it, has changed", state);
        }
    }
    rig_stage(rig, "a copy of a state's bytes");
    char *states = world->states.data;
    rig_copy(rig, states + 5 * stride, states + 3 * stride, world->state_bytes);
    struct part probe = in_place(1, 8, PROBE_ROWS, 5);
    probe.n_replayed = 4;
    step_one(world, probe);
}

static void run_scenarios(struct world *world) {
    rig_poison(world->rig, world->states.data, N_STATES * world->states.stride);
    cut_into_steps(world);
    fork_a_state(world);
    for (int n_accepted = 0; n_accepted <= MAX_DRAFT_TOKENS; n_accepted++) {
        replay_drafts(world, world->graph ? MAX_DRAFT_TOKENS : n_accepted + !n_accepted,
                      n_accepted);
    }
    run_only_tentative_rows(world);
    journal_replayed_tokens(world);
    save_states(world);
    leave_other_states(world);
}

static void open_world(struct world *world, int first_length) {
    struct rig *rig = world->rig;
    enum dtype type = rig->device->activation_type;
    for (int i = 0; i < N_SEQUENCES; i++) {
        world->lengths[i] = i == 0 ? first_length : SHORT_LENGTH;
        world->inputs[i] =
            rig_values(rig, (size_t)world->lengths[i] * world->model.hidden, 0.2F, 1, type);
    }
    world->state_bytes = recurrent_state_bytes(world->model.shape, type);
    world->states.stride = world->state_bytes + STATE_ALIGNMENT;
    world->states.data = rig_untouched(rig, N_STATES * world->states.stride);
    rig_poison(rig, world->states.data, N_STATES * world->states.stride);
    world->x = rig_inputs(rig, world->max_rows, world->model.hidden);
    world->out = rig_inputs(rig, world->max_rows, world->width);
    world->rows = rig_untouched(rig, world->max_rows * sizeof(struct row));
    world->spans = rig_untouched(rig, world->max_rows * sizeof(struct span));
    world->runs = rig_untouched(rig, GRAPH_RUNS * sizeof(struct state_run));
}

static void run_case(struct rig *rig, const void *test_case) {
    const struct recurrent_case *test = test_case;
    struct world world = {
        .rig = rig,
        .model = {.rig = rig, .shape = test->shape, .hidden = test->hidden, .is_fp8 = test->is_fp8},
        .width = test->shape.n_value_heads * test->shape.value_size,
        .max_rows = test->n_rows,
    };
    struct workload workload = {
        .hidden = test->hidden,
        .intermediate = 64,
        .vocabulary = 64,
        .n_groups = 1,
        .heads = {{1, 1, 64}},
        .max_context = test->n_rows,
        .max_rows = test->n_rows,
        .max_spans = GRAPH_ROWS,
        .max_logit_rows = GRAPH_ROWS,
        .recurrent = test->shape,
    };
    if (!rig_reserve(rig, &workload) || !recurrent_model_load(&world.model, test->is_grouped)) {
        return;
    }
    open_world(&world, test->n_rows);
    for (int i = 0; i < N_SEQUENCES; i++) {
        judge_whole(&world, i);
    }
    run_scenarios(&world);

    world.batch = (struct batch){.n_rows = GRAPH_ROWS,
                                 .n_spans = GRAPH_ROWS,
                                 .rows = world.rows,
                                 .spans = world.spans,
                                 .n_runs = GRAPH_RUNS,
                                 .runs = world.runs};
    world.graph = rig->device->calls->capture(rig->device, enqueue, &world);
    run_scenarios(&world);
}

START_TEST(the_recurrence_is_right_and_keeps_its_bits) {
    rig_run(CASES, COUNT_OF(CASES), sizeof *CASES, run_case);
}
END_TEST

Suite *test_suite(void) {
    return rig_suite("ops_recurrent", the_recurrence_is_right_and_keeps_its_bits);
}
