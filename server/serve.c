#include "server/serve.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/system.h"
#include "engine/model/default_sampling.h"
#include "server/api/routes.h"
#include "server/http/listener.h"
#include "server/loader.h"

enum {
    EXIT_SIGNAL_BASE = 128, /* plus the signal's number, as shells report it */
    MAX_BACKLOG_SECONDS = 5,
    MAX_IDLE_SECONDS = 120, /* longer than proxies keep a connection, so that they close first */
    LAST_REPLIES_SECONDS = 2,
    CLEAN_UP_SECONDS = 3,
    TURN_MS = 250,   /* the longest that a fault or a deadline goes unnoticed */
    MIN_WORKERS = 2, /* so that one huge body holds up no other */
    MAX_WORKERS = 8,
    WORKERS_SHARE = 4, /* of --max-held-bytes, one part in this many may wait for a worker */
};

static const char EXAMPLE_BODY[] =
    "{\"inputs\": \"Once upon a time, a little seabird\", \"max_tokens\": 22}";
static const char EXAMPLE_EMBEDDING_BODY[] =
    "{\"input\": \"Where do gannets nest?\", \"dimensions\": 4}";

struct program {
    const struct options *options;
    double started;
    struct listener listener;
    struct loop *loop;
    struct http *http;
    struct loader loader;
    struct service service;
    int signals;
    struct task on_signal;
    struct task on_events;
    bool was_signalled;
    double phase_end_seconds; /* once it has left PHASE_SERVING */
    int exit_status;
};

struct engine_options serve_engine_options(const struct options *options) {
    struct engine_options engine = {
        .quantizes = strcmp(options->quantize, "fp8") == 0,
        .has_fp8_cache = strcmp(options->kv_dtype, "fp8") == 0,
        .n_threads = options->threads,
        .max_context = options->max_context,
        .max_batch = options->max_batch,
        .max_step_tokens = options->max_step_tokens,
        .max_queue = options->max_queue,
        .max_queue_seconds = options->max_queue_seconds,
        .stall_seconds = options->stall_seconds,
        .kv_tokens = options->kv_tokens,
        .gpu_memory_fraction = options->gpu_memory_fraction,
        .allows_updates = options->trainer_routes,
        .caches_prefixes = !options->no_prefix_cache,
        .max_draft_tokens = options->no_speculation ? 0 : options->max_guesses,
    };
    if (strcmp(options->device, "auto") != 0) {
        engine.device = strcmp(options->device, "cuda") == 0 ? DEVICE_CUDA : DEVICE_CPU;
    }
    const enum dtype types[] = {DTYPE_F32, DTYPE_F16, DTYPE_BF16};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        if (strcmp(options->dtype, dtype_name(types[i])) == 0) {
            engine.has_dtype = true;
            engine.dtype = types[i];
        }
    }
    return engine;
}

static void enter_phase(struct program *program, enum phase phase, double seconds) {
    program->service.phase = phase;
    program->phase_end_seconds = system_seconds() + seconds;
    http_end_keep_alive(program->http);
}

static void fail(struct program *program, const char *message) {
    log_error("%s", message);
    program->exit_status = EXIT_FAILURE;
    enter_phase(program, PHASE_DRAINING, 0);
}

static void drain(struct program *program) {
    enter_phase(program, PHASE_DRAINING, program->options->drain_seconds);
    if (program->service.engine != NULL) {
        engine_end_pauses(program->service.engine); /* as /resume is refused from now on */
    }
    log_info("shutting down once open requests have finished, or in %g s; a second signal exits "
             "at once",
             program->options->drain_seconds);
}

static void on_signal(void *context) {
    struct program *program = context;
    struct signalfd_siginfo received;
    REQUIRE(read(program->signals, &received, sizeof(received)) == sizeof(received));
    /* A terminal that closes may send SIGHUP twice, and systemd can send one after its SIGTERM. */
    bool counts = received.ssi_signo != SIGHUP;
    if (counts && program->was_signalled) {
        log_warning("a second signal: exiting at once");
        _exit(EXIT_SIGNAL_BASE + (int)received.ssi_signo);
    }
    program->was_signalled |= counts;
    const struct options *options = program->options;
    double delay = program->service.engine != NULL ? options->drain_delay_seconds : 0;
    if (program->service.phase != PHASE_SERVING) {
        return;
    }
    if (delay > 0) {
        enter_phase(program, PHASE_LEAVING, delay);
        log_info("no longer ready, but taking requests for %g s more", delay);
    } else {
        drain(program);
    }
}

/* Comes before any thread but the log's, so that all inherit the mask. Process 1 too gets a blocked
 * signal. */
static void watch_signals(struct program *program) {
    (void)signal(SIGPIPE, SIG_IGN);
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    struct sigaction inherited;
    REQUIRE(sigaction(SIGHUP, NULL, &inherited) == 0);
    if (inherited.sa_handler != SIG_IGN) { /* under nohup it stays ignored */
        sigaddset(&set, SIGHUP);
    }
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    program->signals = signalfd(-1, &set, SFD_CLOEXEC);
    program->on_signal = (struct task){.run = on_signal, .context = program};
    loop_watch(program->loop, program->signals, EPOLLIN, &program->on_signal);
}

static void run_detached(void *(*run)(void *context), void *context) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, run, context) == 0);
    pthread_detach(thread);
}

/* Not through stdio, which the exit would wait to flush. */
static void *write_hint(void *context) {
    char *hint = context;
    ssize_t n_written = write(STDOUT_FILENO, hint, strlen(hint));
    (void)n_written; /* nothing depends on a hint */
    free(hint);
    return NULL;
}

/* On a thread of its own, since standard output may be a full pipe or a stopped terminal. */
static void show_hint(const struct program *program) {
    const char *key = program->service.keys->count > 0
                          ? " -H \"Authorization: Bearer ${GANNET_API_KEY:-$API_KEY}\""
                          : "";
    bool embeds = program->loader.info.pooling.mode != POOLING_NONE;
    run_detached(write_hint,
                 memory_format("\nTry:\n  curl -N %s%s%s -d '%s'\n\n", program->listener.local_url,
                               embeds ? "/v1/embeddings" : "/generate_stream", key,
                               embeds ? EXAMPLE_EMBEDDING_BODY : EXAMPLE_BODY));
}

static void on_loaded(void *context) {
    struct program *program = context;
    const struct loader *loader = &program->loader;
    if (program->service.phase != PHASE_SERVING) {
        return;
    }
    if (loader->engine == NULL || loader->lexicon == NULL ||
        (program->options->enable_lora && loader->adapters == NULL)) {
        fail(program, loader->error.message);
        return;
    }
    program->service.engine = loader->engine;
    const char *name = program->options->served_model_name;
    program->service.model = (struct served_model){
        .name = name != NULL ? name : program->options->model,
        .root = program->options->model,
        .more_names = program->options->more_model_names.words,
        .n_more_names = program->options->more_model_names.count,
        .refuses_other_names = name != NULL || loader->adapters != NULL,
        .adapters = loader->adapters,
        .created = time(NULL),
        .tokenizer = loader->tokenizer,
        .lexicon = loader->lexicon,
        .chat_template = loader->chat_template,
        .info = &loader->info,
        .processes_logprobs = strcmp(program->options->logprobs_mode, "processed_logprobs") == 0,
        .max_input_tokens = program->options->max_input_tokens,
        .default_max_tokens = program->options->max_new_tokens,
        .default_sampling = strcmp(program->options->generation_config, "auto") == 0
                                ? loader->default_sampling
                                : default_sampling_neutral(),
        .template_defaults = program->options->template_defaults,
    };
    log_info("%s is ready in %.2f s", program->options->model, system_seconds() - program->started);
    if (log_get_format() == LOG_TEXT) { /* a collector reads both streams, and expects JSON */
        show_hint(program);
    }
}

static bool start_listening(struct program *program, struct error *error) {
    struct listener *listener = &program->listener;
    if (!listener_open(listener, program->options->host, program->options->port, error)) {
        return false;
    }
    program->service.is_loopback = listener->is_loopback;
    program->service.max_connections =
        listener_allow_connections(program->options->max_connections);
    struct http_options options = {
        .socket = listener->socket,
        .max_connections = program->service.max_connections,
        .max_body_bytes = (size_t)program->options->max_body_bytes,
        .max_held_bytes = (size_t)program->options->max_held_bytes,
        .max_backlog_bytes = (size_t)program->options->max_backlog_bytes,
        .max_backlog_seconds = MAX_BACKLOG_SECONDS,
        .max_upload_seconds = program->options->max_upload_seconds,
        .max_idle_seconds = MAX_IDLE_SECONDS,
        .metrics = &program->service.metrics,
        .screen = routes_screen,
        .handle = routes_handle,
        .context = &program->service,
    };
    program->http = http_start(program->loop, &options, error);
    if (program->http == NULL) {
        return false;
    }
    log_info("gannet %s is listening on %s for up to %d connections", GANNET_VERSION, listener->url,
             program->service.max_connections);
    if (!listener->is_loopback && program->service.keys->count == 0) {
        log_warning("there is no API key, so whoever can reach this port may use the model; "
                    "set GANNET_API_KEY or --api-key-file");
    }
    return true;
}

static void wake_relay(void *context) {
    struct program *program = context;
    loop_post(program->loop, &program->on_events);
}

static void start_service(struct program *program) {
    int n_workers = MIN_WORKERS + system_cpu_count() / 4;
    program->service.workers =
        workers_start(program->loop, n_workers < MAX_WORKERS ? n_workers : MAX_WORKERS,
                      (size_t)program->options->max_held_bytes / WORKERS_SHARE);
    program->service.relay = relay_new(wake_relay, program);
    program->on_events = (struct task){.run = relay_hand_out, .context = program->service.relay};
    struct loader *loader = &program->loader;
    loader->model = program->options->model;
    loader->revision = program->options->revision;
    loader->cache_root = program->options->download_dir;
    loader->draft_model = program->options->draft_model;
    loader->options = serve_engine_options(program->options);
    loader->options.on_events = relay_on_events;
    loader->options.context = program->service.relay;
    loader->given = program->options;
    loader->loop = program->loop;
    loader->done = (struct task){.run = on_loaded, .context = program};
    loader_start(loader);
}

static void serve_until_drained(struct program *program) {
    const struct service *service = &program->service;
    while (service->phase != PHASE_DRAINING || http_count_open(program->http) > 0) {
        http_turn(program->http, TURN_MS);
        if (service->engine != NULL && engine_status(service->engine).failed) {
            fail(program, "exiting, because the device has failed");
            http_cut_all(program->http, OUTCOME_FAILED, FAILURE_GENERATION,
                         "the device has failed");
            return;
        }
        bool is_due = system_seconds() >= program->phase_end_seconds;
        if (is_due && service->phase == PHASE_LEAVING) {
            drain(program);
        } else if (is_due && service->phase == PHASE_DRAINING &&
                   http_count_open(program->http) > 0) {
            log_warning("the time to drain is up; ending %d open requests",
                        http_count_open(program->http));
            http_cut_all(program->http, OUTCOME_INTERRUPTED, FAILURE_UNAVAILABLE,
                         "the server shut down before the reply was complete");
            return;
        }
    }
}

static void *exit_later(void *context) {
    int status = *(int *)context;
    free(context);
    sleep(CLEAN_UP_SECONDS);
    log_warning("exiting without waiting for the work in hand");
    _exit(status);
}

/* Neither a step, a worker's job nor a model that is loading can be interrupted. */
static void bound_clean_up(int status) {
    run_detached(exit_later, memory_copy(&status, 1, sizeof(status)));
}

static void stop_service(struct program *program) {
    http_stop(program->http, LAST_REPLIES_SECONDS);
    bound_clean_up(program->exit_status);
    program->service.has_stopped = true;
    loader_stop(&program->loader);
    workers_stop(program->service.workers);
    if (program->loader.engine != NULL) {
        engine_close(program->loader.engine);
    }
    loop_turn(program->loop, 0); /* runs what those threads posted last */
    relay_free(program->service.relay);
    adapters_free(program->loader.adapters);
    if (program->loader.lexicon != NULL) {
        lexicon_free(program->loader.lexicon);
    }
    if (program->loader.tokenizer != NULL) {
        tokenizer_close(program->loader.tokenizer);
    }
    if (program->loader.chat_template != NULL) {
        chat_template_close(program->loader.chat_template);
    }
}

int serve(const struct options *options, const struct keys *keys, const struct cors *cors) {
    struct program program = {.options = options, .started = system_seconds(), .loop = loop_new()};
    program.service = (struct service){
        .version = GANNET_VERSION,
        .keys = keys,
        .cors = cors,
        .host = options->host,
        .is_gate_open =
            {[GATE_TRAINERS] = options->trainer_routes, [GATE_LORA] = options->lora_routes},
        .loop = program.loop,
        .max_queue_seconds = options->max_queue_seconds};
    watch_signals(&program);
    struct error error;
    if (start_listening(&program, &error)) {
        start_service(&program);
        serve_until_drained(&program);
        stop_service(&program);
    } else {
        log_error("%s", error.message);
        program.exit_status = EXIT_FAILURE;
    }
    loop_free(program.loop);
    close(program.signals);
    return program.exit_status;
}
