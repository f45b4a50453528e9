/* The program's life: read the options, listen, load, serve, drain. This thread runs the loop, and
 * is the only reader of the options. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/system.h"
#include "config/options.h"
#include "server/listener.h"
#include "server/loader.h"
#include "server/routes.h"

enum {
    EXIT_USAGE = 2,
    EXIT_SIGNAL_BASE = 128, /* plus the signal's number, as shells report it */
    MAX_UPLOAD_SECONDS = 60,
    MAX_IDLE_SECONDS = 120, /* longer than proxies keep a connection, so that they close first */
    FAULT_CHECK_MS = 250,
    MIN_WORKERS = 2, /* so that one huge body holds up no other */
    MAX_WORKERS = 8,
};

static const char EXAMPLE_BODY[] =
    "{\"inputs\": \"Once upon a time, a little seabird\", \"max_tokens\": 22}";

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
    bool was_signalled;
    int exit_status;
};

static struct engine_options engine_options_from(const struct options *options) {
    struct engine_options engine = {
        .n_threads = options->threads,
        .max_context = options->max_context,
        .max_batch = options->max_batch,
        .max_step_tokens = options->max_step_tokens,
        .max_queue = options->max_queue,
        .kv_tokens = options->kv_tokens,
        .gpu_memory_fraction = options->gpu_memory_fraction,
        .caches_prefixes = !options->no_prefix_cache,
        .max_guesses = options->no_speculation ? 0 : options->max_guesses,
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

static void drain(struct program *program) {
    if (!program->service.is_draining) {
        program->service.is_draining = true;
        http_stop_listening(program->http);
    }
}

static void fail(struct program *program, const char *message) {
    log_error("%s", message);
    program->exit_status = EXIT_FAILURE;
    drain(program);
}

static void on_signal(void *context) {
    struct program *program = context;
    struct signalfd_siginfo received;
    REQUIRE(read(program->signals, &received, sizeof(received)) == sizeof(received));
    if (program->was_signalled) {
        log_warning("a second signal: exiting at once");
        _exit(EXIT_SIGNAL_BASE + (int)received.ssi_signo);
    }
    program->was_signalled = true;
    drain(program);
    log_info("shutting down once open requests have finished; a second signal exits at once");
}

/* Comes before any thread, so that all inherit the mask. Process 1 too gets a blocked signal. */
static void watch_signals(struct program *program) {
    (void)signal(SIGPIPE, SIG_IGN);
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    program->signals = signalfd(-1, &set, SFD_CLOEXEC);
    program->on_signal = (struct task){.run = on_signal, .context = program};
    loop_watch(program->loop, program->signals, EPOLLIN, &program->on_signal);
}

static void on_loaded(void *context) {
    struct program *program = context;
    const struct loader *loader = &program->loader;
    if (program->service.is_draining) {
        return;
    }
    if (loader->engine == NULL || loader->lexicon == NULL) {
        fail(program, loader->error.message);
        return;
    }
    program->service.engine = loader->engine;
    program->service.model = (struct served_model){
        .name = program->options->model,
        .created = time(NULL),
        .tokenizer = loader->tokenizer,
        .lexicon = loader->lexicon,
        .chat_template = loader->chat_template,
        .info = engine_info(loader->engine),
        .default_max_tokens = program->options->max_new_tokens,
        .default_sampling = loader->default_sampling,
    };
    log_info("%s is ready in %.2f s", program->options->model, system_seconds() - program->started);
    printf("\nTry:\n  curl -N %s/generate_stream -d '%s'\n\n", program->listener.local_url,
           EXAMPLE_BODY);
    (void)fflush(stdout);
}

static bool start_listening(struct program *program, struct error *error) {
    struct listener *listener = &program->listener;
    if (!listener_open(listener, program->options->host, program->options->port, error)) {
        return false;
    }
    struct http_options options = {
        .socket = listener->socket,
        .max_connections = listener->max_connections,
        .max_body_bytes = (size_t)program->options->max_body_bytes,
        .max_upload_seconds = MAX_UPLOAD_SECONDS,
        .max_idle_seconds = MAX_IDLE_SECONDS,
        .handle = routes_handle,
        .context = &program->service,
    };
    program->http = http_start(program->loop, &options, error);
    if (program->http == NULL) {
        return false;
    }
    log_info("gannet %s is listening on %s for up to %d connections", GANNET_VERSION, listener->url,
             listener->max_connections);
    return true;
}

static void start_service(struct program *program) {
    int n_workers = MIN_WORKERS + system_cpu_count() / 4;
    program->service = (struct service){
        .version = GANNET_VERSION,
        .max_body_bytes = (size_t)program->options->max_body_bytes,
        .workers = workers_start(program->loop, n_workers < MAX_WORKERS ? n_workers : MAX_WORKERS),
        .relay = relay_new(program->loop),
    };
    struct loader *loader = &program->loader;
    loader->model = program->options->model;
    loader->draft_model = program->options->draft_model;
    loader->chat_template_path = program->options->chat_template;
    loader->options = engine_options_from(program->options);
    loader->options.on_events = relay_on_events;
    loader->options.context = program->service.relay;
    loader->loop = program->loop;
    loader->done = (struct task){.run = on_loaded, .context = program};
    loader_start(loader);
}

static void serve_until_drained(struct program *program) {
    const struct service *service = &program->service;
    while (!service->is_draining || http_count_open(program->http) > 0) {
        http_turn(program->http, FAULT_CHECK_MS);
        if (service->engine != NULL && program->exit_status == EXIT_SUCCESS &&
            engine_status(service->engine).failed) {
            fail(program, "exiting, because the device has failed");
        }
    }
}

static void stop_service(struct program *program) {
    http_stop(program->http);
    if (!loader_stop(&program->loader)) {
        _exit(program->exit_status); /* a half-loaded model holds nothing worth waiting for */
    }
    workers_stop(program->service.workers);
    if (program->loader.engine != NULL) {
        engine_close(program->loader.engine);
    }
    loop_turn(program->loop, 0); /* runs what those threads posted last */
    relay_free(program->service.relay);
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

static int serve(const struct options *options) {
    struct program program = {.options = options, .started = system_seconds(), .loop = loop_new()};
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

static int print_help(void) {
    struct buffer help = {0};
    options_write_help(&help);
    printf("%s", help.data);
    buffer_free(&help);
    return EXIT_SUCCESS;
}

int main(int n_words, char **words) {
    struct options options;
    struct error error;
    int status = EXIT_SUCCESS;
    if (!options_read(&options, n_words > 0 ? words + 1 : words, environ, &error)) {
        log_error("%s", error.message);
        status = EXIT_USAGE;
    } else if (options.command == COMMAND_HELP) {
        status = print_help();
    } else if (options.command == COMMAND_VERSION) {
        printf("gannet %s\n", GANNET_VERSION);
    } else {
        status = serve(&options);
    }
    options_free(&options);
    return status;
}
