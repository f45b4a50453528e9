#include "engine/model/spec/rope.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"

static const double DEFAULT_THETA = 10000;
static const double SMALLEST = 1e-6;
static const double LARGEST = 1e15;

struct settings {
    const cJSON *config;
    const cJSON *parameters; /* may be NULL */
    double theta;
    int head_size;
    int max_positions;
};

/* The parameters outrank the top level, where transformers 4 keeps some of them. */
static const cJSON *find(const struct settings *settings, const char *key) {
    const cJSON *value = json_get(settings->parameters, key);
    return value ? value : json_get(settings->config, key);
}

static bool read_optional(const struct settings *settings, const char *key, double *out,
                          struct error *error) {
    return json_double(json_get(settings->parameters, key), 0, LARGEST, out, error);
}

static bool read_required(const struct settings *settings, const char *key, double *out,
                          struct error *error) {
    const cJSON *value = json_get(settings->parameters, key);
    if (!value) {
        return error_set(error, "the RoPE scaling lacks \"%s\"", key);
    }
    return json_double(value, SMALLEST, LARGEST, out, error);
}

static bool read_original_context(const struct settings *settings, int *out, struct error *error) {
    const char *key = "original_max_position_embeddings";
    *out = settings->max_positions;
    return json_int(json_get(settings->parameters, key), 1, ROPE_MAX_CONTEXT, out, error) &&
           json_int(json_get(settings->config, key), 1, ROPE_MAX_CONTEXT, out, error);
}

static float period(const struct settings *settings, int pair) {
    return powf((float)settings->theta, (float)(2 * pair) / (float)settings->head_size);
}

static bool fill_default(const struct settings *settings, struct rope_table *table,
                         struct error *error) {
    (void)error;
    for (int i = 0; i < settings->head_size / 2; i++) {
        table->frequencies[i] = 1 / period(settings, i);
    }
    return true;
}

static bool fill_linear(const struct settings *settings, struct rope_table *table,
                        struct error *error) {
    double factor = 1;
    if (!read_required(settings, "factor", &factor, error)) {
        return false;
    }
    for (int i = 0; i < settings->head_size / 2; i++) {
        table->frequencies[i] = 1 / period(settings, i) / (float)factor;
    }
    return true;
}

static bool fill_llama3(const struct settings *settings, struct rope_table *table,
                        struct error *error) {
    double factor = 1;
    double low = 0;
    double high = 0;
    int original = 0;
    if (!read_required(settings, "factor", &factor, error) ||
        !read_required(settings, "low_freq_factor", &low, error) ||
        !read_required(settings, "high_freq_factor", &high, error) ||
        !read_original_context(settings, &original, error)) {
        return false;
    }
    if (high < low) {
        return error_set(error, "high_freq_factor is below low_freq_factor");
    }
    for (int i = 0; i < settings->head_size / 2; i++) {
        float frequency = 1 / period(settings, i);
        /* PyTorch divides a number by a tensor as a reciprocal and a product. */
        float wavelength = 1 / frequency * (float)(2 * M_PI);
        if (wavelength > (float)(original / low)) {
            frequency /= (float)factor;
        } else if (wavelength >= (float)(original / high) && high > low) {
            float kept = (1 / wavelength * (float)original - (float)low) / (float)(high - low);
            frequency = (1 - kept) * frequency / (float)factor + kept * frequency;
        }
        table->frequencies[i] = frequency;
    }
    return true;
}

static double yarn_gain(double factor, double strength) {
    return factor <= 1 ? 1 : 0.1 * strength * log(factor) + 1;
}

static bool read_yarn_gain(const struct settings *settings, double factor, float *out,
                           struct error *error) {
    double above = 0;
    double below = 0;
    if (!read_optional(settings, "mscale", &above, error) ||
        !read_optional(settings, "mscale_all_dim", &below, error)) {
        return false;
    }
    double gain = above > 0 && below > 0 ? yarn_gain(factor, above) / yarn_gain(factor, below)
                                         : yarn_gain(factor, 1);
    bool ok = read_optional(settings, "attention_factor", &gain, error);
    *out = (float)gain;
    return ok;
}

/* The index, not a whole number, of the pair that turns so many times within the context. */
static double pair_with_turns(const struct settings *settings, double turns, int context) {
    return settings->head_size * log(context / (turns * 2 * M_PI)) / (2 * log(settings->theta));
}

static bool fill_yarn(const struct settings *settings, struct rope_table *table,
                      struct error *error) {
    int original = 1;
    if (!read_original_context(settings, &original, error)) {
        return false;
    }
    double factor = (double)settings->max_positions / original;
    double fast = 0;
    double slow = 0;
    bool truncate = true;
    if (!json_double(json_get(settings->parameters, "factor"), SMALLEST, LARGEST, &factor, error) ||
        !read_optional(settings, "beta_fast", &fast, error) ||
        !read_optional(settings, "beta_slow", &slow, error) ||
        !json_bool(json_get(settings->parameters, "truncate"), &truncate, error) ||
        !read_yarn_gain(settings, factor, &table->gain, error)) {
        return false;
    }
    double first = pair_with_turns(settings, fast > 0 ? fast : 32, original);
    double last = pair_with_turns(settings, slow > 0 ? slow : 1, original);
    first = fmax(truncate ? floor(first) : first, 0);
    last = fmin(truncate ? ceil(last) : last, settings->head_size - 1);
    float width = first == last ? 0.001F : (float)(last - first);
    for (int i = 0; i < settings->head_size / 2; i++) {
        float kept = 1 - fminf(fmaxf(((float)i - (float)first) / width, 0), 1);
        float plain = 1 / period(settings, i);
        float stretched = 1 / ((float)factor * period(settings, i));
        table->frequencies[i] = stretched * (1 - kept) + plain * kept;
    }
    /* Qwen's instructions add the scaling and leave max_position_embeddings as it was. */
    table->max_context = (int)fmin(fmax(original * factor, table->max_context), ROPE_MAX_CONTEXT);
    return true;
}

static const struct {
    const char *name;
    bool (*fill)(const struct settings *settings, struct rope_table *table, struct error *error);
} TYPES[] = {
    {"default", fill_default},
    {"linear", fill_linear},
    {"llama3", fill_llama3},
    {"yarn", fill_yarn},
};

static bool find_parameters(const cJSON *config, const cJSON **out, struct error *error) {
    const cJSON *parameters = json_get(config, "rope_scaling");
    if (!parameters || (cJSON_IsObject(parameters) && !parameters->child)) {
        parameters = json_get(config, "rope_parameters");
    }
    if (parameters && !cJSON_IsObject(parameters)) {
        return error_set(error, "%s must be an object", parameters->string);
    }
    if (json_get(parameters, "full_attention") || json_get(parameters, "sliding_attention")) {
        return error_set(error, "rope_parameters that differ by layer type are not supported");
    }
    *out = parameters;
    return true;
}

bool rope_read(const cJSON *config, int head_size, int max_positions, struct rope_table *table,
               struct error *error) {
    if (head_size % 2 != 0 || head_size > ROPE_MAX_HEAD_SIZE) {
        return error_set(error, "the head size is %d, but RoPE needs an even one of at most %d",
                         head_size, ROPE_MAX_HEAD_SIZE);
    }
    struct settings settings = {config, NULL, DEFAULT_THETA, head_size, max_positions};
    const char *type = "default";
    double turned = 1;
    if (!find_parameters(config, &settings.parameters, error) ||
        !json_string(json_get(settings.parameters, "type"), &type, error) ||
        !json_string(json_get(settings.parameters, "rope_type"), &type, error) ||
        !json_double(find(&settings, "rope_theta"), 2, LARGEST, &settings.theta, error) ||
        !json_double(find(&settings, "partial_rotary_factor"), 0, 1, &turned, error)) {
        return false;
    }
    if (turned != 1) {
        return error_set(error, "partial_rotary_factor %g is not supported", turned);
    }
    table->gain = 1;
    table->max_context = max_positions;
    for (size_t i = 0; i < COUNT_OF(TYPES); i++) {
        if (strcmp(type, TYPES[i].name) == 0) {
            return TYPES[i].fill(&settings, table, error);
        }
    }
    return error_set(error,
                     "the RoPE type \"%s\" is not supported (default, linear, llama3 and yarn are)",
                     type);
}
