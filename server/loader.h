/* Downloads and loads the model on a thread of its own, so that the HTTP thread answers probes and
 * signals meanwhile. The tokenizer, and the vocabulary index that grammars use, load in parallel
 * with the weights. Called on the HTTP thread. */
#ifndef GANNET_SERVER_LOADER_H
#define GANNET_SERVER_LOADER_H

#include <pthread.h>
#include <stdatomic.h>

#include "engine/engine.h"
#include "engine/model/config.h"
#include "server/http/loop.h"
#include "server/start_adapters.h"
#include "text/chat/chat_template.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

struct loader {
    /* Set by the caller. */
    const char *model;
    const char *revision;        /* optional */
    const char *cache_root;      /* optional */
    const char *draft_model;     /* optional */
    const struct options *given; /* read only for the chat template and LoRA */
    struct engine_options options;
    struct loop *loop;
    struct task done; /* posted when the results are set */

    /* The results, which the caller closes. If any is NULL, `error` says why. */
    struct chat_template *chat_template;
    struct engine *engine;
    struct tokenizer *tokenizer;
    struct lexicon *lexicon;
    struct adapters *adapters; /* also NULL without LoRA */
    struct engine_info info;   /* the engine's, with the EOS ids below */
    int32_t eos_tokens[MODEL_MAX_EOS_TOKENS];
    struct sampling default_sampling;
    struct error error;

    pthread_t thread;
    atomic_bool stop;
    char *draft_folder; /* the thread's own */
};

/* Also reads the config, and adds the tokenizer's EOS id to it. Any thread. */
struct tokenizer *loader_open_tokenizer(const char *folder, struct model_config *config,
                                        struct error *error);

/* As chat_template_open, but an embedding model that needs a template must have one that renders.
 * Any thread. */
struct chat_template *loader_open_template(const char *folder, const struct options *options,
                                           struct error *error);

void loader_start(struct loader *loader);
/* Ends a download, and waits for the thread. The opening of a model cannot be interrupted. */
void loader_stop(struct loader *loader);

#endif
