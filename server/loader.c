#include "server/loader.h"

#include <stdlib.h>
#include <string.h>

#include "engine/estimate.h"
#include "engine/model/default_sampling.h"
#include "engine/model/hub/hub.h"
#include "engine/model/model.h"
#include "text/chat/chat_input.h"
#include "text/tokenizer/draft_tokenizer.h"

struct tokenizer_opening {
    const char *folder;
    struct tokenizer *tokenizer;
    struct lexicon *lexicon;
    struct model_config config;
    struct error error;
};

/* A fine-tune often names its end-of-turn token only in the tokenizer's files. */
static bool add_tokenizer_eos(struct model_config *config, int32_t id, struct error *error) {
    bool is_new = id >= 0 && id < config->spec.vocabulary;
    for (int i = 0; i < config->n_eos_tokens; i++) {
        is_new = is_new && config->eos_tokens[i] != id;
    }
    if (!is_new) {
        return true;
    }
    if (config->n_eos_tokens == MODEL_MAX_EOS_TOKENS) {
        return error_set(error, "with the tokenizer's eos_token, there are more than %d EOS ids",
                         MODEL_MAX_EOS_TOKENS);
    }
    config->eos_tokens[config->n_eos_tokens++] = id;
    return true;
}

static int32_t find_special_token(const struct tokenizer *tokenizer, const char *text) {
    for (int32_t id = 0; text != NULL && id < tokenizer_size(tokenizer); id++) {
        size_t n_bytes;
        const char *bytes = tokenizer_bytes(tokenizer, id, &n_bytes);
        if (tokenizer_is_special(tokenizer, id) && n_bytes == strlen(text) &&
            memcmp(bytes, text, n_bytes) == 0) {
            return id;
        }
    }
    return NO_TOKEN;
}

struct tokenizer *loader_open_tokenizer(const char *folder, struct model_config *config,
                                        struct error *error) {
    struct tokenizer *tokenizer = tokenizer_open(folder, error);
    if (tokenizer != NULL &&
        !(model_config_read(folder, config, error) &&
          add_tokenizer_eos(config, tokenizer_eos(tokenizer), error) &&
          add_tokenizer_eos(config, find_special_token(tokenizer, config->spec.eos_text), error))) {
        tokenizer_close(tokenizer);
        return NULL;
    }
    return tokenizer;
}

static void *open_tokenizer(void *context) {
    struct tokenizer_opening *opening = context;
    struct model_config *config = &opening->config;
    opening->tokenizer = loader_open_tokenizer(opening->folder, config, &opening->error);
    if (opening->tokenizer != NULL) {
        opening->lexicon = lexicon_new(opening->tokenizer, config->spec.vocabulary);
    }
    return NULL;
}

/* `context` is the model's tokenizer. */
static bool check_draft(const char *folder, const struct remote_shards *remote, void *context,
                        struct error *error) {
    struct model *draft = draft_tokenizer_check(context, folder, error)
                              ? model_open_headers(folder, remote, false, error)
                              : NULL;
    bool ok = draft != NULL;
    model_close(draft);
    return ok;
}

/* This comes before the model's weights are downloaded or loaded, so a misfit fails early. */
static bool find_draft(struct loader *loader, const char *folder, struct error *error) {
    if (loader->draft_model == NULL || loader->draft_folder != NULL) {
        return true;
    }
    struct tokenizer *own = tokenizer_open(folder, error);
    if (own == NULL) {
        return false;
    }
    struct hub_query query = {.model = loader->draft_model,
                              .cache_root = loader->cache_root,
                              .check = check_draft,
                              .context = own};
    loader->draft_folder = hub_resolve(query, &loader->stop, error);
    bool ok =
        loader->draft_folder != NULL && draft_tokenizer_check(own, loader->draft_folder, error);
    tokenizer_close(own);
    return ok || error_prefix(error, "--draft-model %s", loader->draft_model);
}

static bool try_input(const struct chat_template *chat, const struct pooling *pooling,
                      const cJSON *variables, struct error *error) {
    if (chat_template_source(chat, false) == NULL) {
        return error_set(error,
                         "the model has none that can be used; name one with --chat-template FILE");
    }
    struct buffer usual = {0};
    REQUIRE(json_text(pooling->default_prompt, &usual, error));
    struct chat_input input = {.prompt = {usual.data, usual.length},
                               .text = {"a", 1},
                               .has_parts = pooling->input == POOLING_PARTS,
                               .arguments = variables};
    struct chat_prompt prompt;
    bool ok = chat_input_render(chat, &input, &prompt, error);
    chat_prompt_free(&prompt);
    buffer_free(&usual);
    return ok;
}

struct chat_template *loader_open_template(const char *folder, const struct options *options,
                                           struct error *error) {
    struct chat_template *chat = chat_template_open(folder, options->chat_template, error);
    struct pooling pooling;
    struct error ignored; /* the engine reports it */
    bool is_needed = pooling_read(folder, &pooling, &ignored) && pooling.input != POOLING_TEXT;
    if (chat != NULL && is_needed &&
        !try_input(chat, &pooling, options->template_defaults, error)) {
        error_prefix(error, "%s: modality_config puts inputs through a chat template", folder);
        chat_template_close(chat);
        chat = NULL;
    }
    pooling_free(&pooling);
    return chat;
}

/* Spares the download of weights that would then be refused. `context` is the loader. */
static bool check_download(const char *folder, const struct remote_shards *remote, void *context,
                           struct error *error) {
    struct loader *loader = context;
    struct chat_template *chat = loader_open_template(folder, loader->given, error);
    if (chat == NULL) {
        return false;
    }
    chat_template_close(chat);
    struct estimate estimate;
    return estimate_model(folder, remote, &loader->options, &estimate, error) &&
           find_draft(loader, folder, error);
}

static void open_folder(struct loader *loader, const char *folder) {
    loader->chat_template = loader_open_template(folder, loader->given, &loader->error);
    if (loader->chat_template == NULL) {
        return;
    }
    struct tokenizer_opening opening = {.folder = folder};
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, open_tokenizer, &opening) == 0);
    struct engine_options options = loader->options;
    options.draft_folder = loader->draft_folder;
    loader->engine = engine_open(folder, &options, &loader->error);
    pthread_join(thread, NULL);
    loader->tokenizer = opening.tokenizer;
    loader->lexicon = opening.lexicon;
    if (loader->engine != NULL) {
        memcpy(loader->eos_tokens, opening.config.eos_tokens, sizeof loader->eos_tokens);
        loader->info = *engine_info(loader->engine);
        loader->info.eos_tokens = loader->eos_tokens;
        loader->info.n_eos_tokens = opening.config.n_eos_tokens;
        loader->default_sampling = default_sampling_read(folder);
        loader->error = opening.error;
    }
}

static void open_model(struct loader *loader) {
    struct hub_query query = {.model = loader->model,
                              .revision = loader->revision,
                              .cache_root = loader->cache_root,
                              .check = check_download,
                              .context = loader};
    char *folder = hub_resolve(query, &loader->stop, &loader->error);
    if (folder != NULL && find_draft(loader, folder, &loader->error)) {
        open_folder(loader, folder);
    }
    free(loader->draft_folder);
    loader->draft_folder = NULL;
    free(folder);
}

static void *load(void *context) {
    struct loader *loader = context;
    struct file_names folders = {0};
    if (start_adapters_find(loader->given, &loader->stop, &folders, &loader->options,
                            &loader->error)) {
        open_model(loader);
    }
    if (loader->given->enable_lora && loader->engine != NULL && loader->lexicon != NULL) {
        loader->adapters =
            start_adapters_load(loader->given, &folders, loader->info.lora, &loader->error);
    }
    file_names_free(&folders);
    loop_post(loader->loop, &loader->done);
    return NULL;
}

void loader_start(struct loader *loader) {
    REQUIRE(pthread_create(&loader->thread, NULL, load, loader) == 0);
}

void loader_stop(struct loader *loader) {
    atomic_store(&loader->stop, true);
    pthread_join(loader->thread, NULL);
}
