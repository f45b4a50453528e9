/* GPT-2: learned positions, LayerNorm, biases throughout, an ungated GELU MLP, and matrices that
 * are stored transposed. */
#include "engine/model/families/family.h"
#include "engine/model/spec/settings.h"
#include "engine/model/spec/transformer.h"

static const struct transformer_defaults DEFAULTS = {
    .n_layers = 12,
    .hidden = 768,
    .vocabulary = 50257,
    .max_positions = 1024,
    .heads = {.n_query = 12},
    .epsilon = 1e-5,
    .eos_token = 50256,
    .is_tied = true,
};

static const struct transformer_keys KEYS = {
    .n_layers = "n_layer",
    .hidden = "n_embd",
    .intermediate = "n_inner",
    .n_heads = "n_head",
    .max_positions = "n_positions",
    .epsilon = "layer_norm_epsilon",
};

static const struct layer_spec LAYER = {
    .mixer_branch = {.norm_before = "ln_1", .multiplier = 1},
    .attention.rope = NO_ROPE,
    .attention.qkv = {.names = {"attn.c_attn"}, .has_bias = true},
    .attention.out = {.names = {"attn.c_proj"}, .has_bias = true},
    .feed_forward_branch = {.norm_before = "ln_2", .multiplier = 1},
    .mlp.activation = ACTIVATION_GELU_TANH,
    .mlp.up = {.names = {"mlp.c_fc"}, .has_bias = true},
    .mlp.down = {.names = {"mlp.c_proj"}, .has_bias = true},
};

static const char *const ACTIVATIONS[] = {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", NULL};
/* attn.bias is the causal mask. */
static const char *const SKIPPED[] = {TRANSFORMER_SKIPPED, "*.attn.bias", "*.attn.masked_bias",
                                      "multiple_choice_head.*", NULL};

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    spec->has_layer_norms = true;
    spec->is_transposed = true;
    spec->roots[0] = (struct tensor_root){"transformer.", "lm_head"};
    spec->roots[1] = (struct tensor_root){"", "lm_head"};
    spec->token_embedding = "wte";
    spec->position_embedding = "wpe";
    spec->final_norm = "ln_f";
    spec->layer_list = "h";
    spec->skipped = SKIPPED;
    return settings_check_switch(json, "scale_attn_weights", true, error) &&
           settings_check_switch(json, "scale_attn_by_inverse_layer_idx", false, error) &&
           settings_check_switch(json, "add_cross_attention", false, error) &&
           settings_read_word(json, "activation_function", ACTIVATIONS[0], ACTIVATIONS, error) >=
               0 &&
           transformer_read_sizes(json, &KEYS, &DEFAULTS, &LAYER, spec, error);
}

const struct family GPT2_FAMILY = {"gpt2", describe};
