#include "server/check.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "engine/estimate.h"
#include "engine/model/hub/hub.h"
#include "server/loader.h"
#include "server/serve.h"
#include "server/start_adapters.h"
#include "text/chat/formats/tool_format.h"
#include "text/tokenizer/draft_tokenizer.h"

static const double MIB = 1 << 20;
static const double GIB = 1 << 30;
/* A signal simply ends the process. */
static const atomic_bool NEVER_STOPS = false;

static void print_windows(const struct model_spec *spec, const struct footprint *footprint) {
    size_t page_bytes = 0;
    int window = 0;
    for (int i = 0; i < spec->n_layers; i++) {
        const struct attention_spec *attention = &spec->layers[i].attention;
        if (attention->window > 0 && attention->kv_source != KV_SHARED) {
            page_bytes += kv_page_bytes(footprint->kv_type, attention->heads);
            window = MAX(window, attention->window);
        }
    }
    if (window > 0) {
        printf(", or %zu once it has left the window of %d",
               footprint->kv_token_bytes - page_bytes / PAGE_TOKENS, window);
    }
}

static void print_footprint(const char *device, const struct model_spec *spec,
                            const struct footprint *footprint) {
    double n_bytes = (double)footprint->weight_bytes;
    bool is_large = n_bytes >= GIB;
    printf("  on %s: %.2f %s of weights, and %zu bytes of KV cache a token in %s", device,
           n_bytes / (is_large ? GIB : MIB), is_large ? "GiB" : "MiB", footprint->kv_token_bytes,
           dtype_name(footprint->kv_type));
    print_windows(spec, footprint);
    if (footprint->state_bytes > 0) {
        printf(", with a recurrent state of %.1f MiB a sequence", footprint->state_bytes / MIB);
    }
    printf("\n");
}

static void print_estimate(const char *role, const char *folder, const struct estimate *estimate) {
    struct model_config config;
    struct error ignored;
    if (estimate->architecture != NULL && model_config_read(folder, &config, &ignored)) {
        printf("%s: %s, %d layers, %zu parameters%s%s\n", role, estimate->architecture,
               estimate->n_layers, estimate->n_parameters,
               estimate->quantization ? ", quantised to " : "",
               estimate->quantization ? estimate->quantization : "");
        print_footprint("a GPU", &config.spec, &estimate->gpu);
        print_footprint("the CPU", &config.spec, &estimate->cpu);
    }
}

/* A model without a usable template still completes text. */
static bool check_template(const char *folder, const struct options *options, struct error *error) {
    struct chat_template *chat = loader_open_template(folder, options, error);
    if (chat == NULL) {
        return false;
    }
    const struct tool_format *format = chat_template_tool_format(chat);
    printf("chat template: %s\n", chat_template_source(chat, false) != NULL
                                      ? "found"
                                      : "none that can be used, so messages are refused");
    printf("tool-call format: %s\n",
           format != NULL ? format->name : "none that is recognised, so tools are refused");
    chat_template_close(chat);
    return true;
}

static bool check_draft(const struct options *options, const struct tokenizer *tokenizer,
                        struct error *error) {
    struct engine_options given = serve_engine_options(options);
    struct engine_options own = {
        .device = given.device, .has_dtype = given.has_dtype, .dtype = given.dtype};
    struct remote_shards remote = {0};
    struct hub_query query = {
        .model = options->draft_model, .cache_root = options->download_dir, .remote = &remote};
    char *folder = hub_resolve(query, &NEVER_STOPS, error);
    struct estimate estimate = {0};
    bool ok = folder != NULL && draft_tokenizer_check(tokenizer, folder, error) &&
              estimate_model(folder, &remote, &own, &estimate, error);
    print_estimate("draft model", folder, &estimate);
    free(folder);
    remote_shards_free(&remote);
    return ok || error_prefix(error, "--draft-model %s", options->draft_model);
}

static bool check_folder(const struct options *options, const char *folder,
                         const struct remote_shards *remote, struct error *error) {
    struct engine_options engine = serve_engine_options(options);
    struct estimate estimate = {0};
    struct file_names adapters = {0};
    bool ok = start_adapters_find(options, &NEVER_STOPS, &adapters, &engine, error) &&
              estimate_model(folder, remote, &engine, &estimate, error);
    file_names_free(&adapters);
    print_estimate("model", folder, &estimate);
    struct model_config config;
    struct tokenizer *tokenizer = ok ? loader_open_tokenizer(folder, &config, error) : NULL;
    if (tokenizer == NULL) {
        return false;
    }
    ok = check_template(folder, options, error) &&
         (options->draft_model == NULL || check_draft(options, tokenizer, error));
    if (ok) {
        printf("%s runs here, on %s, with a context of up to %d tokens", options->model,
               estimate.device_kind, estimate.limits.max_context);
        if (estimate.limits.n_states > 0) {
            printf(", a batch of %d and %d recurrent states", estimate.limits.max_spans,
                   estimate.limits.n_states);
        }
        printf("\n");
    }
    tokenizer_close(tokenizer);
    return ok;
}

bool check_model(const struct options *options, struct error *error) {
    (void)signal(SIGPIPE, SIG_IGN); /* libcurl leaves it to us */
    struct remote_shards remote = {0};
    struct hub_query query = {.model = options->model,
                              .revision = options->revision,
                              .cache_root = options->download_dir,
                              .remote = &remote};
    char *folder = hub_resolve(query, &NEVER_STOPS, error);
    bool ok = folder != NULL && check_folder(options, folder, &remote, error);
    (void)fflush(stdout); /* before the log's verdict */
    free(folder);
    remote_shards_free(&remote);
    return ok;
}
