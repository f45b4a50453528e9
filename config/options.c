#include "config/options.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "kernels/ops.h"

#define VARIABLE_PREFIX "GANNET_"

enum {
    DAY_SECONDS = 86400
};

enum option_type {
    OPTION_TEXT,
    OPTION_CHOICE, /* text that is one of the words of `placeholder` */
    OPTION_INTEGER,
    OPTION_NUMBER,
    OPTION_SWITCH, /* its bare flag sets it, and it has no placeholder */
};

struct option {
    const char *name;
    const char *placeholder;
    const char *initial; /* as it would be typed */
    enum option_type type;
    size_t offset;
    double min;
    double max;
    const char *help;
};

static const struct option OPTIONS[] = {
    {"model", "FOLDER|ID", "HuggingFaceTB/SmolLM2-135M-Instruct", OPTION_TEXT,
     offsetof(struct options, model), 0, 0, "A checkpoint's folder, or its Hugging Face Hub id."},
    {"chat-template", "FILE", NULL, OPTION_TEXT, offsetof(struct options, chat_template), 0, 0,
     "A Jinja template that turns messages into a prompt, in place of the model's own."},
    {"host", "ADDRESS", "127.0.0.1", OPTION_TEXT, offsetof(struct options, host), 0, 0,
     "Where to listen; 0.0.0.0 or :: opens the server to other machines."},
    {"port", "N", "8080", OPTION_INTEGER, offsetof(struct options, port), 0, 65535,
     "The TCP port; 0 picks a free one, which the log names."},
    {"device", "auto|cuda|cpu", "auto", OPTION_CHOICE, offsetof(struct options, device), 0, 0,
     "Where the model runs; auto takes a GPU if one can be used."},
    {"dtype", "auto|bfloat16|float16|float32", "auto", OPTION_CHOICE,
     offsetof(struct options, dtype), 0, 0,
     "The type of weights and KV cache on a GPU, and of the KV cache on the CPU."},
    {"quantize", "none|fp8", "none", OPTION_CHOICE, offsetof(struct options, quantize), 0, 0,
     "fp8 converts the layers' matrices while loading; an FP8 checkpoint needs no flag."},
    {"kv-dtype", "auto|fp8", "auto", OPTION_CHOICE, offsetof(struct options, kv_dtype), 0, 0,
     "fp8 keeps the KV cache in one byte a value; auto follows --dtype."},
    {"threads", "N", "0", OPTION_INTEGER, offsetof(struct options, threads), 0, 1024,
     "CPU compute threads; 0 takes every core that the process may use."},
    {"max-context", "N", "0", OPTION_INTEGER, offsetof(struct options, max_context), 0, 1 << 24,
     "Most tokens in a request, prompt and output; 0 takes what model and pool allow."},
    {"max-batch", "N", "0", OPTION_INTEGER, offsetof(struct options, max_batch), 0, 1 << 12,
     "Most requests running at once; 0 suits the device."},
    {"max-step-tokens", "N", "0", OPTION_INTEGER, offsetof(struct options, max_step_tokens), 0,
     1 << 16, "Most tokens in one step, which bounds a prompt's chunks; 0 suits the device."},
    {"max-queue", "N", "4096", OPTION_INTEGER, offsetof(struct options, max_queue), 0, 1 << 20,
     "Most requests waiting beyond the batch; one more gets status 429."},
    {"kv-tokens", "N", "0", OPTION_INTEGER, offsetof(struct options, kv_tokens), 0, INT_MAX,
     "Tokens in the KV cache's pool; 0 sizes it from the memory at hand."},
    {"gpu-memory-fraction", "X", "0.9", OPTION_NUMBER,
     offsetof(struct options, gpu_memory_fraction), 0.01, 1,
     "The share of the GPU's memory for the weights and the pool."},
    {"no-prefix-cache", NULL, NULL, OPTION_SWITCH, offsetof(struct options, no_prefix_cache), 0, 0,
     "Compute every prompt in full, sharing no pages between requests."},
    {"no-speculation", NULL, NULL, OPTION_SWITCH, offsetof(struct options, no_speculation), 0, 0,
     "Turn speculative decoding off."},
    {"max-guesses", "N", "7", OPTION_INTEGER, offsetof(struct options, max_guesses), 1,
     MAX_DRAFT_TOKENS, "Most draft tokens for a request in one step."},
    {"draft-model", "FOLDER|ID", NULL, OPTION_TEXT, offsetof(struct options, draft_model), 0, 0,
     "A small model with the same tokenizer, which drafts in place of prompt lookup."},
    {"max-new-tokens", "N", "0", OPTION_INTEGER, offsetof(struct options, max_new_tokens), 0,
     1 << 24, "Most tokens for a request that states no number; 0 leaves each route its default."},
    {"max-body-bytes", "N", "4194304", OPTION_INTEGER, offsetof(struct options, max_body_bytes), 1,
     1 << 30, "The largest request body; a larger one gets status 413."},
    {"max-held-bytes", "N", "1073741824", OPTION_INTEGER, offsetof(struct options, max_held_bytes),
     1, INT_MAX, "Most bytes of all bodies, prompts and unsent replies; past it, status 429."},
    {"max-backlog-bytes", "N", "16777216", OPTION_INTEGER,
     offsetof(struct options, max_backlog_bytes), 1, INT_MAX,
     "A request that holds more is cut if its client stops reading."},
    {"max-connections", "N", "16384", OPTION_INTEGER, offsetof(struct options, max_connections), 1,
     1 << 20, "Most open connections; a request on one more gets status 429."},
    {"max-upload-seconds", "X", "60", OPTION_NUMBER, offsetof(struct options, max_upload_seconds),
     0.1, DAY_SECONDS, "The time for a body to arrive; a slower one gets status 408."},
    {"max-queue-seconds", "X", "600", OPTION_NUMBER, offsetof(struct options, max_queue_seconds), 0,
     DAY_SECONDS, "How long a request may wait to begin before it gets status 429; 0 is no limit."},
    {"stall-seconds", "X", "0", OPTION_NUMBER, offsetof(struct options, stall_seconds), 0,
     DAY_SECONDS, "How long one step may take before /health fails; 0 suits the device."},
    {"drain-seconds", "X", "120", OPTION_NUMBER, offsetof(struct options, drain_seconds), 0,
     DAY_SECONDS, "How long open requests get to finish once new ones are refused."},
    {"drain-delay-seconds", "X", "0", OPTION_NUMBER, offsetof(struct options, drain_delay_seconds),
     0, DAY_SECONDS, "How long new requests are still served after SIGTERM, while /ready fails."},
    {"api-key", "KEY", NULL, OPTION_TEXT, offsetof(struct options, api_key), 0, 0,
     "The key that requests must send as \"Authorization: Bearer KEY\"."},
    {"api-key-file", "FILE", NULL, OPTION_TEXT, offsetof(struct options, api_key_file), 0, 0,
     "A file of such keys, one a line."},
    {"cors-origins", "LIST", NULL, OPTION_TEXT, offsetof(struct options, cors_origins), 0, 0,
     "Origins whose pages may call the server, with commas between them, or *."},
    {"log-format", "text|json", "text", OPTION_CHOICE, offsetof(struct options, log_format), 0, 0,
     "The form of the log's lines."},
    {"config", "FILE", NULL, OPTION_TEXT, offsetof(struct options, config), 0, 0,
     "A JSON object of options, with keys such as \"max_batch\"."},
};

_Static_assert(COUNT_OF(OPTIONS) <= 64, "options.stated has a bit for each");

/* Variables of TGI and vLLM which, if passed over, would leave a moved server open, sharing its
 * cache or serving another model. Each counts only if nothing above it has stated its option. */
static const struct foreign_variable {
    const char *name;
    const char *option;
    bool is_opposite; /* of a switch */
} FOREIGN_VARIABLES[] = {
    {"VLLM_API_KEY", "api-key", false},
    {"API_KEY", "api-key", false},
    {"MODEL_ID", "model", false},
    {"PREFIX_CACHING", "no-prefix-cache", true},
};

static uint64_t bit_of(const struct option *option) {
    return (uint64_t)1 << (option - OPTIONS);
}

static void *field_of(struct options *options, const struct option *option) {
    return (char *)options + option->offset;
}

static bool holds_text(const struct option *option) {
    return option->type == OPTION_TEXT || option->type == OPTION_CHOICE;
}

/* Takes every source's spelling: max-batch, max_batch and MAX_BATCH. */
static const struct option *find_option(const char *name, size_t length) {
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++) {
        const char *known = OPTIONS[i].name;
        size_t n_same = 0;
        while (n_same < length &&
               known[n_same] ==
                   (name[n_same] == '_' ? '-' : tolower((unsigned char)name[n_same]))) {
            n_same++;
        }
        if (n_same == length && known[length] == '\0') {
            return &OPTIONS[i];
        }
    }
    return NULL;
}

static bool is_choice(const char *choices, const char *text) {
    for (const char *word = choices; *word != '\0'; word += strspn(word, "|")) {
        size_t length = strcspn(word, "|");
        if (length == strlen(text) && memcmp(word, text, length) == 0) {
            return true;
        }
        word += length;
    }
    return false;
}

static bool set_text(char **field, const struct option *option, const char *text,
                     struct error *error) {
    if (text[0] == '\0') {
        return error_set(error, "must not be empty");
    }
    if (option->type == OPTION_CHOICE && !is_choice(option->placeholder, text)) {
        return error_set(error, "must be one of %s, not \"%s\"", option->placeholder, text);
    }
    free(*field);
    *field = memory_format("%s", text);
    return true;
}

static bool set_switch(bool *field, const char *text, struct error *error) {
    *field = strcmp(text, "1") == 0 || strcasecmp(text, "true") == 0;
    return *field || strcmp(text, "0") == 0 || strcasecmp(text, "false") == 0 ||
           error_set(error, "must be true, false, 1 or 0, not \"%s\"", text);
}

static bool set_option(struct options *options, const struct option *option, const char *text,
                       struct error *error) {
    void *field = field_of(options, option);
    options->stated |= bit_of(option);
    if (holds_text(option)) {
        return set_text(field, option, text, error);
    }
    if (option->type == OPTION_SWITCH) {
        return set_switch(field, text, error);
    }
    bool is_integer = option->type == OPTION_INTEGER;
    char *end = NULL;
    double value = is_integer ? (double)strtoll(text, &end, 10) : strtod(text, &end);
    bool in_range = value >= option->min && value <= option->max;
    if (end == text || *end != '\0' || !in_range) {
        return error_set(error, "must be %s from %.10g to %.10g, not \"%s\"",
                         is_integer ? "an integer" : "a number", option->min, option->max, text);
    }
    if (is_integer) {
        *(int *)field = (int)value;
    } else {
        *(double *)field = value;
    }
    return true;
}

static bool read_flags(struct options *options, char *const *arguments, struct error *error) {
    for (char *const *next = arguments; *next != NULL; next++) {
        const char *word = *next;
        if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            options->command = COMMAND_HELP;
            return true;
        }
        if (strcmp(word, "--version") == 0) {
            options->command = COMMAND_VERSION;
            return true;
        }
        if (strcmp(word, "--probe") == 0) {
            options->command = COMMAND_PROBE;
            continue;
        }
        if (word[0] != '-' && options->api_key != NULL) {
            return error_set(error, "unexpected argument after --api-key, which takes one key; "
                                    "list several in an --api-key-file");
        }
        if (word[0] != '-') {
            return error_set(error, "unexpected argument \"%s\"; name a model with --model", word);
        }
        size_t length = strcspn(word, "=");
        const struct option *option = word[1] == '-' ? find_option(word + 2, length - 2) : NULL;
        if (option == NULL) {
            return error_set(error, "unknown flag %.*s; --help lists them", (int)length, word);
        }
        bool is_joined = word[length] == '=';
        if (!is_joined && option->type == OPTION_SWITCH) {
            REQUIRE(set_option(options, option, "true", error));
            continue;
        }
        if (!is_joined && (next[1] == NULL || strncmp(next[1], "--", 2) == 0)) {
            return error_set(error, "flag --%s needs a value", option->name);
        }
        if (!set_option(options, option, is_joined ? word + length + 1 : *++next, error)) {
            return error_prefix(error, "flag --%s", option->name);
        }
    }
    return true;
}

/* For a Service named gannet, or gannet-anything, Kubernetes sets GANNET_PORT=tcp://10.0.0.1:80,
 * GANNET_PORT_80_TCP_ADDR, GANNET_SERVICE_HOST and more in every pod of the namespace. */
static bool is_service_link(const char *pair) {
    return strstr(pair, "_PORT=tcp://") != NULL || strstr(pair, "_PORT_") != NULL ||
           strstr(pair, "_SERVICE_") != NULL;
}

/* An empty key is a secret that failed to arrive, and must not leave the server open. */
static bool is_key(const struct option *option) {
    return option != NULL && (option->offset == offsetof(struct options, api_key) ||
                              option->offset == offsetof(struct options, api_key_file));
}

static bool read_variables(struct options *options, char *const *environment, struct error *error) {
    size_t n_prefix = strlen(VARIABLE_PREFIX);
    for (char *const *next = environment; *next != NULL; next++) {
        const char *pair = *next;
        const char *equals = strchr(pair, '=');
        if (strncmp(pair, VARIABLE_PREFIX, n_prefix) != 0 || equals == NULL) {
            continue;
        }
        int length = (int)(equals - pair);
        const struct option *option = find_option(pair + n_prefix, (size_t)length - n_prefix);
        if ((equals[1] == '\0' && !is_key(option)) ||
            (is_service_link(pair) && (option == NULL || !holds_text(option)))) {
            continue;
        }
        if (option == NULL && memmem(pair, (size_t)length, "KEY", strlen("KEY")) != NULL) {
            return error_set(error,
                             "variable %.*s names no option; a key goes in GANNET_API_KEY, and a "
                             "file of keys in GANNET_API_KEY_FILE",
                             length, pair);
        }
        if (option == NULL) {
            log_warning("variable %.*s names no option, and is ignored", length, pair);
        } else if (!set_option(options, option, equals + 1, error)) {
            return error_prefix(error, "variable %.*s", length, pair);
        }
    }
    return true;
}

static bool read_member(struct options *options, const struct option *option, const cJSON *member,
                        struct error *error) {
    void *field = field_of(options, option);
    options->stated |= bit_of(option);
    if (option->type == OPTION_INTEGER) {
        return json_int(member, (int)option->min, (int)option->max, field, error);
    }
    if (option->type == OPTION_NUMBER) {
        return json_double(member, option->min, option->max, field, error);
    }
    if (option->type == OPTION_SWITCH) {
        return json_bool(member, field, error);
    }
    if (is_key(option) && !cJSON_IsString(member)) {
        return error_set(error, "%s must be a string", member->string); /* and is not repeated */
    }
    const char *text = NULL;
    if (!json_string(member, &text, error)) {
        return false;
    }
    return set_text(field, option, text, error) || error_prefix(error, "%s", member->string);
}

static bool read_members(struct options *options, const cJSON *object, struct error *error) {
    const cJSON *seen[COUNT_OF(OPTIONS)] = {0};
    for (const cJSON *member = object->child; member != NULL; member = member->next) {
        const struct option *option = find_option(member->string, strlen(member->string));
        if (option == NULL || field_of(options, option) == &options->config) {
            return error_set(error, "unknown key \"%s\"", member->string);
        }
        if (cJSON_IsNull(member)) {
            continue;
        }
        if (!read_member(options, option, member, error)) {
            return false;
        }
        const cJSON **earlier = &seen[option - OPTIONS];
        if (*earlier != NULL && !cJSON_Compare(*earlier, member, true)) {
            return error_set(error, "key \"%s\" is given twice with two values", member->string);
        }
        *earlier = member;
    }
    return true;
}

static bool read_file(struct options *options, const char *path, struct error *error) {
    cJSON *object = json_read_file(path, error);
    if (object == NULL) {
        return false;
    }
    bool ok = read_members(options, object, error) || error_prefix(error, "%s", path);
    cJSON_Delete(object);
    return ok;
}

static const char *find_variable(char *const *environment, const char *name) {
    size_t length = strlen(name);
    for (char *const *next = environment; *next != NULL; next++) {
        if (strncmp(*next, name, length) == 0 && (*next)[length] == '=') {
            return *next + length + 1;
        }
    }
    return NULL;
}

static bool read_foreign_variables(struct options *options, char *const *environment,
                                   struct error *error) {
    for (size_t i = 0; i < COUNT_OF(FOREIGN_VARIABLES); i++) {
        const struct foreign_variable *variable = &FOREIGN_VARIABLES[i];
        const struct option *option = find_option(variable->option, strlen(variable->option));
        const char *value = find_variable(environment, variable->name);
        bool is_stated = (options->stated & bit_of(option)) != 0 ||
                         (is_key(option) && options->api_key_file != NULL);
        if (is_stated || value == NULL || (value[0] == '\0' && !is_key(option))) {
            continue;
        }
        if (!set_option(options, option, value, error)) {
            return error_prefix(error, "variable %s", variable->name);
        }
        if (variable->is_opposite) {
            bool *field = field_of(options, option);
            *field = !*field;
        }
        options->foreign |= 1U << i;
    }
    return true;
}

static bool check_together(const struct options *options, struct error *error) {
    if (options->max_body_bytes > options->max_held_bytes) {
        return error_set(error, "--max-held-bytes must be at least --max-body-bytes, which is %d",
                         options->max_body_bytes);
    }
    return options->draft_model == NULL || !options->no_speculation ||
           error_set(error, "--draft-model has no use with --no-speculation; drop one of them");
}

bool options_read(struct options *options, char *const *arguments, char *const *environment,
                  struct error *error) {
    *options = (struct options){0};
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++) {
        if (OPTIONS[i].initial != NULL) {
            REQUIRE(set_option(options, &OPTIONS[i], OPTIONS[i].initial, error));
        }
    }
    options->stated = 0;
    if (!read_flags(options, arguments, error)) {
        return false;
    }
    if (options->command == COMMAND_HELP || options->command == COMMAND_VERSION) {
        return true;
    }
    /* The file ranks lowest, yet the others name it. So the flags were read once to find it, and
     * are read again on top of the rest. */
    const char *path = options->config != NULL
                           ? options->config
                           : find_variable(environment, VARIABLE_PREFIX "CONFIG");
    return (path == NULL || path[0] == '\0' || read_file(options, path, error)) &&
           read_variables(options, environment, error) && read_flags(options, arguments, error) &&
           read_foreign_variables(options, environment, error) && check_together(options, error);
}

void options_log_foreign(const struct options *options) {
    for (size_t i = 0; i < COUNT_OF(FOREIGN_VARIABLES); i++) {
        if (options->foreign & (1U << i)) {
            log_info("taking --%s from the variable %s", FOREIGN_VARIABLES[i].option,
                     FOREIGN_VARIABLES[i].name);
        }
    }
}

void options_hide_key(char *const *arguments) {
    for (char *const *next = arguments; *next != NULL; next++) {
        char *word = *next;
        size_t length = strcspn(word, "=");
        const struct option *option =
            strncmp(word, "--", 2) == 0 ? find_option(word + 2, length - 2) : NULL;
        if (option != NULL && option->offset == offsetof(struct options, api_key)) {
            char *key = word[length] == '=' ? word + length + 1 : next[1];
            if (key != NULL) {
                memset(key, '*', strlen(key));
            }
        }
    }
}

bool options_ask_for_json(char *const *arguments, char *const *environment) {
    const char *format = find_variable(environment, VARIABLE_PREFIX "LOG_FORMAT");
    for (char *const *next = arguments; *next != NULL; next++) {
        if (strcmp(*next, "--log-format") == 0) {
            format = next[1];
        } else if (strncmp(*next, "--log-format=", strlen("--log-format=")) == 0) {
            format = strchr(*next, '=') + 1;
        }
    }
    return format != NULL && strcmp(format, "json") == 0;
}

void options_free(struct options *options) {
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++) {
        if (holds_text(&OPTIONS[i])) {
            free(*(char **)field_of(options, &OPTIONS[i]));
        }
    }
    *options = (struct options){0};
}

void options_write_help(struct buffer *out) {
    buffer_append_text(out, "Usage: gannet [options]\n\n"
                            "Serves a Hugging Face language model over HTTP.\n\n");
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++) {
        const struct option *option = &OPTIONS[i];
        buffer_format(out, "  --%s", option->name);
        if (option->placeholder != NULL) {
            buffer_format(out, " %s", option->placeholder);
        }
        if (option->initial != NULL) {
            buffer_format(out, "  (default: %s)", option->initial);
        }
        buffer_format(out, "\n      %s\n", option->help);
    }
    buffer_append_text(
        out,
        "  --probe\n"
        "      Ask the server that these options describe for /ready, and exit with 0 or 1.\n"
        "  --help, --version\n\n"
        "Each option is also a variable and a key of the --config file: --max-batch 8,\n"
        "GANNET_MAX_BATCH=8 or {\"max_batch\": 8}. Flags outrank variables, which outrank\n"
        "the file. A switch is true or false there: GANNET_NO_SPECULATION=true.\n"
        "Below all three rank vLLM's VLLM_API_KEY and TGI's API_KEY, MODEL_ID and PREFIX_CACHING.\n"
        "Downloads honour HF_TOKEN, HF_HOME, HF_ENDPOINT and HF_HUB_OFFLINE.\n");
}
