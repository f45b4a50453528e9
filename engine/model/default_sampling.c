#include "engine/model/default_sampling.h"

#include <limits.h>
#include <stdlib.h>

#include "base/folder.h"
#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"

static const double MAX_FACTOR = 1000;

static void warn_unless(bool ok, const struct error *error) {
    if (!ok) {
        log_warning(FILE_GENERATION_CONFIG ": %s, so it is ignored", error->message);
    }
}

static void read_float(const cJSON *value, double min, double max, float *out) {
    struct error error;
    double number = *out;
    warn_unless(json_double(value, min, max, &number, &error), &error);
    *out = (float)number;
}

static void read_settings(const cJSON *json, struct sampling *sampling) {
    read_float(json_get(json, "temperature"), 0, MAX_FACTOR, &sampling->temperature);
    read_float(json_get(json, "top_p"), 0, 1, &sampling->top_p);
    read_float(json_get(json, "min_p"), 0, 1, &sampling->min_p);
    read_float(json_get(json, "repetition_penalty"), 1 / MAX_FACTOR, MAX_FACTOR,
               &sampling->repetition_penalty);
    struct error error;
    warn_unless(json_int(json_get(json, "top_k"), -1, INT_MAX, &sampling->top_k, &error), &error);
    if (sampling->top_k < 0) {
        sampling->top_k = 0;
    }
    bool do_sample = true;
    warn_unless(json_bool(json_get(json, "do_sample"), &do_sample, &error), &error);
    if (!do_sample) {
        sampling->temperature = 0;
    }
}

struct sampling default_sampling_neutral(void) {
    return (struct sampling){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
}

struct sampling default_sampling_read(const char *folder) {
    struct sampling sampling = default_sampling_neutral();
    if (folder_has(folder, FILE_GENERATION_CONFIG)) {
        char *path = memory_format("%s/" FILE_GENERATION_CONFIG, folder);
        struct error error;
        cJSON *json = json_read_file(path, &error);
        warn_unless(json != NULL, &error);
        read_settings(json, &sampling);
        cJSON_Delete(json);
        free(path);
    }
    return sampling;
}
