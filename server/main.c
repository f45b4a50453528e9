/* The entry point: reads the options, then serves, checks a model, probes or prints the help. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "server/check.h"
#include "server/observe/probe.h"
#include "server/serve.h"

enum {
    EXIT_USAGE = 2
};

static int report(const struct error *error, int status) {
    log_error("%s", error->message);
    return status;
}

static void begin_log(const struct options *options) {
    log_set_format(strcmp(options->log_format, "json") == 0 ? LOG_JSON : LOG_TEXT);
    options_log_foreign(options);
}

static int run_check(const struct options *options) {
    begin_log(options);
    struct error error;
    return check_model(options, &error) ? EXIT_SUCCESS : report(&error, EXIT_FAILURE);
}

static int start_server(const struct options *options) {
    begin_log(options);
    struct keys keys = {0};
    struct cors cors = {0};
    struct error error;
    bool ok = keys_read(&keys, options->api_key, options->api_key_file, &error) &&
              cors_read(&cors, options->cors_origins, &error);
    for (size_t i = 0; ok && i < options->more_api_keys.count; i++) {
        ok = keys_add(&keys, options->more_api_keys.words[i], &error);
    }
    int status = ok ? serve(options, &keys, &cors) : report(&error, EXIT_USAGE);
    keys_free(&keys);
    cors_free(&cors);
    return status;
}

static int print_help(void) {
    struct buffer help = {0};
    options_write_help(&help);
    printf("%s", help.data);
    buffer_free(&help);
    return EXIT_SUCCESS;
}

/* Or a socket or a download would take a closed stream's number, and the log be written into it. */
static void open_standard_streams(void) {
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++) {
        if (fcntl(descriptor, F_GETFD) < 0) {
            REQUIRE(open("/dev/null", O_RDWR) == descriptor);
        }
    }
}

int main(int n_words, char **words) {
    struct options options;
    struct error error;
    int status = EXIT_SUCCESS;
    char **arguments = n_words > 0 ? words + 1 : words;
    log_set_format(options_ask_for_json(arguments, environ) ? LOG_JSON : LOG_TEXT);
    open_standard_streams();
    log_start();
    bool ok = options_read(&options, arguments, environ, &error);
    options_hide_key(arguments);
    if (!ok) {
        status = report(&error, EXIT_USAGE);
    } else if (options.command == COMMAND_HELP) {
        status = print_help();
    } else if (options.command == COMMAND_VERSION) {
        printf("gannet %s\n", GANNET_VERSION);
    } else if (options.command == COMMAND_CHECK) {
        status = run_check(&options);
    } else if (options.command == COMMAND_PROBE) {
        if (!probe_is_ready(options.host, options.port, &error)) {
            status = report(&error, EXIT_FAILURE);
        }
    } else {
        status = start_server(&options);
    }
    options_free(&options);
    log_flush();
    return status;
}
