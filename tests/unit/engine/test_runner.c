#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "engine/schedule/sequence.h"
#include "tests/support/trial.h"
#include "tests/unit/suite.h"

enum {
    HIDDEN = 32,
    HEAD_SIZE = 16,
    N_TRIALS = 24,
    N_NUMBERS = 8192,
    LONG_SPAN = MAX_DRAFT_TOKENS + 2, /* the shortest that is not packed row by row */
};

START_TEST(single_rows_replay_one_graph_for_each_bucket) {
    static const int buckets[][2] = {{1, 1},     {2, 2},     {3, 4},     {4, 4},
                                     {5, 8},     {9, 16},    {16, 16},   {17, 24},
                                     {121, 128}, {129, 144}, {144, 144}, {145, 150}};
    struct model *model = fake_model_new();
    struct device *device = fake_device_open(FAKE_LAZY);
    struct core *core = trial_open_core(
        model, device,
        (struct engine_options){.max_batch = 150, .max_step_tokens = 150 * LONG_SPAN});
    struct trial *trials = memory_new(150, sizeof(*trials));
    for (size_t i = 0; i < COUNT_OF(buckets); i++) {
        int n_rows = buckets[i][0];
        for (int id = 0; id < n_rows; id++) {
            trial_init(&trials[id], id, LONG_SPAN, 4);
        }
        struct fake_counts before = fake_device_counts(device);
        trial_run(trials, core, 0, n_rows);
        struct fake_counts after = fake_device_counts(device);
        bool is_new_bucket = i > 0 && buckets[i][1] != buckets[i - 1][1];
        ck_assert_int_eq(after.last_n_rows, buckets[i][1]);
        ck_assert_int_eq(after.n_graphs - before.n_graphs, is_new_bucket);
        ck_assert_int_eq(after.n_replays - before.n_replays, 3);
        ck_assert_int_eq(after.n_copies - before.n_copies, 4);
        ck_assert_uint_le(after.last_copy_bytes, 160 * (size_t)buckets[i][1]);
        trial_compare_with_fake(&trials[n_rows - 1]);
    }
    free(trials);
    trial_close_core(core);
    fake_model_free(model);
}
END_TEST

START_TEST(short_spans_replay_too_but_not_on_the_host) {
    static struct trial trial;
    struct model *model = fake_model_new();
    struct device *device = fake_device_open(_i);
    struct core *core = trial_open_core(model, device, (struct engine_options){0});
    for (int n_rows = 2; n_rows <= LONG_SPAN; n_rows++) {
        trial_init(&trial, 0, n_rows, 1);
        int n_replays = fake_device_counts(device).n_replays;
        trial_run(&trial, core, 0, 1);
        bool replays = _i != FAKE_HOST && n_rows < LONG_SPAN;
        ck_assert_int_eq(fake_device_counts(device).n_replays - n_replays, replays);
        trial_compare_with_fake(&trial);
    }
    trial_close_core(core);
    fake_model_free(model);
}
END_TEST

START_TEST(mixed_steps_replay_from_the_third_of_a_shape_but_not_on_the_host) {
    static struct trial trials[6];
    struct model *model = fake_model_new();
    struct device *device = fake_device_open(_i);
    struct core *core = trial_open_core(model, device, (struct engine_options){0});
    trial_init(&trials[0], 0, 1, 100);
    core_add(core, sequence_new(&trials[0].request));
    trial_advance(trials, core);
    for (int id = 1; id < (int)COUNT_OF(trials); id++) {
        trial_init(&trials[id], id, 40 + id, 1);
        int n_replays = fake_device_counts(device).n_replays;
        core_add(core, sequence_new(&trials[id].request));
        trial_advance(trials, core);
        bool replays = _i != FAKE_HOST && id >= 3;
        ck_assert_int_eq(fake_device_counts(device).n_replays - n_replays, replays);
        if (id <= 3) {
            ck_assert_int_eq(fake_device_counts(device).last_n_rows, replays ? 64 : 41 + id);
        }
    }
    trial_run(trials, core, 0, 0);
    for (size_t id = 0; id < COUNT_OF(trials); id++) {
        trial_compare_with_fake(&trials[id]);
    }
    trial_close_core(core);
    fake_model_free(model);
}
END_TEST

/* Steps of one decode and `n_prompts` prompts, of n_rows in all. Returns how many were replays. */
static int run_mixed_steps(struct core *core, struct device *device, int n_steps, int n_prompts,
                           int n_rows) {
    struct trial *trials = memory_new(1 + n_prompts, sizeof(*trials));
    int n_replayed = 0;
    for (int step = 0; step < n_steps; step++) {
        trial_init(&trials[0], 0, 1, 2);
        core_add(core, sequence_new(&trials[0].request));
        trial_advance(trials, core);
        for (int id = 1; id <= n_prompts; id++) {
            trial_init(&trials[id], id, (n_rows - 1) / n_prompts, 1);
        }
        n_replayed -= fake_device_counts(device).n_replays;
        trial_run(trials, core, 1, n_prompts);
        n_replayed += fake_device_counts(device).n_replays;
        trial_compare_with_fake(&trials[n_prompts]);
    }
    free(trials);
    return n_replayed;
}

START_TEST(a_new_mixed_shape_takes_the_graph_of_an_idle_one) {
    enum {
        N_GRAPHS = 48,
        N_PROMPTS = 16,
    };
    struct model *model = fake_model_new();
    struct device *device = fake_device_open(FAKE_LAZY);
    struct core *core =
        trial_open_core(model, device, (struct engine_options){.max_step_tokens = 4096});
    for (int i = 0; i < N_GRAPHS; i++) {
        ck_assert_int_eq(run_mixed_steps(core, device, 3, N_PROMPTS, 64 * (3 + i)), 1);
    }
    int n_graphs = fake_device_counts(device).n_graphs;
    ck_assert_int_eq(run_mixed_steps(core, device, 500, 1, 64), 0);
    ck_assert_int_gt(run_mixed_steps(core, device, 500, 1, 64), 100);
    ck_assert_int_eq(fake_device_counts(device).n_graphs, n_graphs);
    trial_close_core(core);
    fake_model_free(model);
}
END_TEST

START_TEST(a_full_device_runs_without_graphs) {
    struct model *model = fake_model_new();
    struct device *device = fake_device_open(FAKE_LAZY);
    struct core *core = trial_open_core(model, device, (struct engine_options){0});
    int n_graphs = fake_device_counts(device).n_graphs;
    fake_device_fill(device);
    run_mixed_steps(core, device, 4, 2, 50);
    ck_assert_int_eq(fake_device_counts(device).n_graphs, n_graphs);
    trial_close_core(core);
    fake_model_free(model);
}
END_TEST

/* The fake device checks that what the prefixes claim is true. */
START_TEST(decodes_with_one_prompt_share_its_pages_but_not_on_the_host) {
    static struct trial trials[4];
    struct model *model = fake_model_new();
    struct device *device = fake_device_open(_i);
    struct core *core =
        trial_open_core(model, device, (struct engine_options){.caches_prefixes = true});
    for (int id = 0; id < 4; id++) {
        trial_init(&trials[id], id < 2 ? id : 2, 2 * PAGE_TOKENS + 20, 8);
        trials[id].request.id = id;
    }
    trial_run(trials, core, 0, 2);
    ck_assert_int_eq(fake_device_counts(device).n_sharing_passes, 0);
    trial_run(trials, core, 2, 2);
    ck_assert_int_eq(fake_device_counts(device).n_sharing_passes > 0, _i != FAKE_HOST);
    for (int id = 0; id < 4; id++) {
        trial_compare_with_fake(&trials[id]);
    }
    trial_close_core(core);
    fake_model_free(model);
}
END_TEST

START_TEST(a_hit_uploads_its_tokens_only_under_penalties) {
    static struct trial trials[3];
    struct model *model = fake_model_new();
    struct device *device = fake_device_open(_i);
    struct core *core =
        trial_open_core(model, device, (struct engine_options){.caches_prefixes = true});
    for (int id = 0; id < 3; id++) {
        trial_init(&trials[id], 0, 2 * PAGE_TOKENS + 1, 1);
        trials[id].request.id = id;
        trials[id].request.sampling.presence_penalty = (float)(id == 2);
        int n_copies = fake_device_counts(device).n_copies;
        trial_run(trials, core, id, 1);
        ck_assert_int_eq(fake_device_counts(device).n_copies - n_copies, id == 2 ? 2 : 1);
        ck_assert_int_eq(trials[id].events[0].n_cached, id > 0 ? 2 * PAGE_TOKENS : 0);
        trial_compare_with_fake(&trials[id]);
    }
    trial_close_core(core);
    fake_model_free(model);
}
END_TEST

static struct weight pick_weight(const float *numbers, uint64_t *state, int n_rows, int n_columns) {
    const float *data = numbers + trial_random(state, N_NUMBERS - n_rows * n_columns);
    return (struct weight){.parts = {{.data = data, .type = DTYPE_F32, .n_rows = n_rows}},
                           .n_parts = 1,
                           .n_rows = n_rows,
                           .n_columns = n_columns};
}

static struct norm pick_norm(const float *numbers, uint64_t *state) {
    return (struct norm){.scale = pick_weight(numbers, state, HIDDEN, 1), .epsilon = 1e-5F};
}

/* Turns the fake model into a small real one, whose weights are windows on `numbers`. */
static struct model *make_real_model(float *numbers) {
    uint64_t state = 1;
    for (int i = 0; i < N_NUMBERS; i++) {
        numbers[i] = (float)trial_random(&state, 2001) / 2000 - 0.5F;
    }
    struct model *model = fake_model_new();
    model->hidden = HIDDEN;
    model->ropes[model->n_ropes++] = (struct rope_table){.n_rotated = HEAD_SIZE, .gain = 1};
    memcpy(model->ropes[0].frequencies, numbers, sizeof(float[HEAD_SIZE / 2]));
    model->embedding.tokens = pick_weight(numbers, &state, FAKE_VOCABULARY, HIDDEN);
    model->head.matrix = pick_weight(numbers, &state, FAKE_VOCABULARY, HIDDEN);
    model->embedding.scale = model->head.scale = 1;
    model->head.norm = pick_norm(numbers, &state);
    for (int i = 0; i < model->n_layers; i++) {
        struct attention_layer *attention = &model->layers[i].attention;
        struct mlp_layer *mlp = &model->layers[i].mlp;
        *attention = (struct attention_layer){.heads = {2, 1, HEAD_SIZE}, .score_scale = 0.25F};
        mlp->intermediate = HIDDEN;
        attention->qkv.norm = pick_norm(numbers, &state);
        attention->qkv.linear.matrix = pick_weight(numbers, &state, 4 * HEAD_SIZE, HIDDEN);
        attention->out.linear.matrix = pick_weight(numbers, &state, HIDDEN, HIDDEN);
        attention->qkv.linear.matrix.pair_distance = HEAD_SIZE / 2;
        attention->out.residual.scale = mlp->down.residual.scale = 1;
        mlp->up.norm = pick_norm(numbers, &state);
        mlp->up.linear.matrix = pick_weight(numbers, &state, 2 * HIDDEN, HIDDEN);
        mlp->up.linear.matrix.pair_distance = HIDDEN;
        mlp->down.linear.matrix = pick_weight(numbers, &state, HIDDEN, HIDDEN);
    }
    return model;
}

static struct trial *make_sampling_trials(void) {
    struct trial *trials = memory_new(N_TRIALS, sizeof(*trials));
    uint64_t state = 2;
    for (int i = 0; i < N_TRIALS; i++) {
        trial_init_random(&trials[i], i, &state, FAKE_CONTEXT);
        struct sampling *sampling = &trials[i].request.sampling;
        sampling->temperature = (float)trial_random(&state, 3);
        sampling->frequency_penalty = 0.1F * (float)trial_random(&state, 2);
        sampling->n_top_logprobs = trial_random(&state, 4);
    }
    return trials;
}

START_TEST(padding_graphs_drafts_and_launching_ahead_change_no_bit) {
    static float numbers[N_NUMBERS];
    struct error error;
    struct model *model = make_real_model(numbers);
    model->layers[1].attention.window = model->layers[2].attention.window = _i * 20;
    struct trial *alone = make_sampling_trials();
    struct core *core = trial_open_core(model, cpu_open(1, DTYPE_F32, &error),
                                        (struct engine_options){.max_batch = 1});
    for (int i = 0; i < N_TRIALS; i++) {
        trial_run(alone, core, i, 1);
    }
    trial_close_core(core);

    struct trial *together = make_sampling_trials();
    struct device *device = cpu_open(1, DTYPE_F32, &error);
    device->is_host = false;
    struct engine_options crowded = {.max_batch = 11,
                                     .max_step_tokens = 37,
                                     .kv_tokens = (int64_t)(14 - 6 * _i) * PAGE_TOKENS,
                                     .caches_prefixes = true,
                                     .max_draft_tokens = MAX_DRAFT_TOKENS};
    core = trial_open_core(model, device, crowded);
    trial_run(together, core, 0, N_TRIALS);
    ck_assert_uint_gt(scheduler_counts(core->scheduler).n_preemptions, 0);
    ck_assert_uint_gt(scheduler_counts(core->scheduler).n_accepted_tokens, 0);
    for (int i = 0; i < N_TRIALS; i++) {
        ck_assert_int_ne(trial_finish(&alone[i]), FINISH_BAD_LOGITS);
        trial_compare(&together[i], alone[i].events, alone[i].n_events);
    }
    trial_close_core(core);
    free(together);
    free(alone);
    fake_model_free(model);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("runner");
    TCase *cases = tcase_create("runner");
    tcase_add_test(cases, single_rows_replay_one_graph_for_each_bucket);
    tcase_add_loop_test(cases, short_spans_replay_too_but_not_on_the_host, 0, FAKE_TIMINGS);
    tcase_add_loop_test(cases, mixed_steps_replay_from_the_third_of_a_shape_but_not_on_the_host, 0,
                        FAKE_TIMINGS);
    tcase_add_test(cases, a_new_mixed_shape_takes_the_graph_of_an_idle_one);
    tcase_add_test(cases, a_full_device_runs_without_graphs);
    tcase_add_loop_test(cases, decodes_with_one_prompt_share_its_pages_but_not_on_the_host, 0,
                        FAKE_TIMINGS);
    tcase_add_loop_test(cases, a_hit_uploads_its_tokens_only_under_penalties, 0, FAKE_TIMINGS);
    tcase_add_loop_test(cases, padding_graphs_drafts_and_launching_ahead_change_no_bit, 0, 2);
    suite_add_tcase(suite, cases);
    return suite;
}
