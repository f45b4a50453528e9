#include <stdlib.h>

#include "base/memory.h"
#include "engine/model/config.h"
#include "tests/support/scratch_folder.h"
#include "tests/unit/suite.h"

static struct model_config read_config(const char *model_type, const char *settings) {
    scratch_write_text("config.json", "{'model_type': '%s'%s%s}", model_type,
                       settings[0] ? ", " : "", settings);
    struct model_config config;
    struct error error = {0};
    bool ok = model_config_read(scratch_folder(), &config, &error);
    ck_assert_msg(ok, "%s", error.message);
    return config;
}

static struct attention_spec read_attention(const char *model_type, const char *settings,
                                            int layer) {
    return read_config(model_type, settings).spec.layers[layer].attention;
}

START_TEST(each_family_has_its_own_defaults) {
    struct model_config gpt2 = read_config("gpt2", "");
    const struct layer_spec *layer = &gpt2.spec.layers[0];
    ck_assert(gpt2.spec.is_tied && layer->mlp.up.has_bias && layer->attention.rope == NO_ROPE);
    ck_assert_int_eq(layer->mlp.intermediate, 3072);
    ck_assert_int_eq(gpt2.eos_tokens[0], 50256);
    struct model_config qwen2 = read_config("qwen2", "");
    layer = &qwen2.spec.layers[0];
    ck_assert(layer->attention.qkv.has_bias && !layer->attention.out.has_bias &&
              !qwen2.spec.is_tied);
    ck_assert_int_eq(qwen2.n_eos_tokens, 0);
    ck_assert_int_eq(read_attention("qwen3", "'hidden_size': 1024", 0).heads.size, 128);
    ck_assert_int_eq(read_attention("llama", "'hidden_size': 1024", 0).heads.size, 32);
    ck_assert_int_eq(read_attention("mistral", "", 0).heads.n_kv, 8);
    ck_assert_int_eq(read_attention("mistral", "'num_key_value_heads': null", 0).heads.n_kv, 32);
}
END_TEST

static const struct {
    const char *model_type;
    const char *settings;
    int layer;
    int window;
} WINDOWS[] = {
    {"mistral", "", 0, 4096},
    {"mistral", "'sliding_window': null", 0, 0},
    {"llama", "'sliding_window': 8", 0, 0},
    {"qwen2", "'sliding_window': 8", 31, 0},
    {"qwen2", "'use_sliding_window': true", 27, 0},
    {"qwen2", "'use_sliding_window': true", 28, 4096},
    {"phi3", "", 0, 0},
    {"phi3", "'sliding_window': 2047", 0, 2047},
    {"olmo2", "'sliding_window': 8", 0, 0},
    {"olmo3", "", 2, 4096},
    {"olmo3", "", 3, 0},
    {"smollm3", "'sliding_window': 8", 3, 0},
    {"smollm3", "'sliding_window': 8, 'use_sliding_window': true", 2, 0},
    {"smollm3", "'sliding_window': 8, 'use_sliding_window': true", 3, 8},
    {"mistral3", "'text_config': {'sliding_window': 8}", 0, 8},
};

START_TEST(windows_follow_each_familys_rule) {
    struct attention_spec attention =
        read_attention(WINDOWS[_i].model_type, WINDOWS[_i].settings, WINDOWS[_i].layer);
    ck_assert_int_eq(attention.window, WINDOWS[_i].window);
}
END_TEST

START_TEST(the_outer_config_outranks_text_config_for_eos) {
    ck_assert_int_eq(read_config("mistral3", "'text_config': {}").eos_tokens[0], 2);
    ck_assert_int_eq(read_config("mistral3", "'text_config': {'eos_token_id': 5}").eos_tokens[0],
                     5);
    struct model_config both =
        read_config("mistral3", "'text_config': {'eos_token_id': 5}, 'eos_token_id': 6");
    ck_assert(both.n_eos_tokens == 1 && both.eos_tokens[0] == 6);
}
END_TEST

START_TEST(generation_config_outranks_config_for_eos) {
    ck_assert_int_eq(read_config("llama", "'eos_token_id': null").n_eos_tokens, 0);
    scratch_write_text("generation_config.json", "{'eos_token_id': null}");
    ck_assert_int_eq(read_config("llama", "'eos_token_id': 5").eos_tokens[0], 5);
    scratch_write_text("generation_config.json", "{'eos_token_id': [9, 7, 9, 32000]}");
    struct model_config config = read_config("llama", "'eos_token_id': 5");
    ck_assert_int_eq(config.n_eos_tokens, 2);
    ck_assert_int_eq(config.eos_tokens[0], 9);
    ck_assert_int_eq(config.eos_tokens[1], 7);
}
END_TEST

/* Frequencies and gains as transformers 5.17 computes them. */
static const struct {
    const char *scaling;
    float frequencies[8];
    float gain;
    int max_context;
} ROPES[] = {
    {"{'type': 'linear', 'factor': 2.5}",
     {0.400000006F, 0.0775691047F, 0.0150424121F, 0.00291706598F, 0.000565685390F, 0.000109699278F,
      2.12731829e-05F, 4.12535428e-06F},
     1,
     32768},
    {"{'rope_type': 'llama3', 'factor': 8.0, 'low_freq_factor': 1.0, "
     "'high_freq_factor': 4.0, 'original_max_position_embeddings': 8192}",
     {1.00000000F, 0.193922758F, 0.0376060307F, 0.00729266508F, 0.000524846022F, 3.42810235e-05F,
      6.64786967e-06F, 1.28917316e-06F},
     1,
     32768},
    {"{'rope_type': 'yarn', 'factor': 4.0}",
     {1.00000000F, 0.193922758F, 0.0376060307F, 0.00729266508F, 0.00106066011F, 0.000137124094F,
      1.32957393e-05F, 2.57834631e-06F},
     1.13862944F,
     131072},
};

START_TEST(rope_has_the_bits_of_transformers) {
    char *settings = memory_format("'head_dim': 16, 'rope_theta': 500000, "
                                   "'max_position_embeddings': 32768, 'rope_scaling': %s",
                                   ROPES[_i].scaling);
    struct model_config config = read_config("llama", settings);
    free(settings);
    ck_assert_mem_eq(config.spec.ropes[0].frequencies, ROPES[_i].frequencies,
                     sizeof(ROPES[_i].frequencies));
    ck_assert_float_eq(config.spec.ropes[0].gain, ROPES[_i].gain);
    ck_assert_int_eq(config.spec.max_context, ROPES[_i].max_context);
}
END_TEST

Suite *test_suite(void) {
    TCase *tests = tcase_create("config");
    tcase_add_checked_fixture(tests, scratch_setup, scratch_teardown);
    tcase_add_test(tests, each_family_has_its_own_defaults);
    tcase_add_loop_test(tests, windows_follow_each_familys_rule, 0, COUNT_OF(WINDOWS));
    tcase_add_test(tests, the_outer_config_outranks_text_config_for_eos);
    tcase_add_test(tests, generation_config_outranks_config_for_eos);
    tcase_add_loop_test(tests, rope_has_the_bits_of_transformers, 0, COUNT_OF(ROPES));
    Suite *suite = suite_create("model_config");
    suite_add_tcase(suite, tests);
    return suite;
}
