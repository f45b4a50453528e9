/* The program's options. One table gives the flags, the GANNET_* variables, the keys of the JSON
 * file and the help, and the sources rank in that order. Only `main` calls this, once. */
#ifndef GANNET_CONFIG_OPTIONS_H
#define GANNET_CONFIG_OPTIONS_H

#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

#define GANNET_VERSION "0.1.0"

enum command {
    COMMAND_SERVE,
    COMMAND_CHECK,
    COMMAND_PROBE,
    COMMAND_HELP,
    COMMAND_VERSION,
};

/* From the lowest rank to the highest. */
enum option_source {
    SOURCE_DEFAULT,
    SOURCE_FOREIGN_VARIABLE, /* of TGI or vLLM */
    SOURCE_FILE,
    SOURCE_VARIABLE,
    SOURCE_FLAG,
};

enum {
    OPTIONS_MAX_ROWS = 192
};

struct word_list {
    char **words;
    size_t count;
};

/* Owns its strings. The table in option_table.c says what each field means. */
struct options {
    enum command command;
    char *config; /* NULL without a file */
    char *model;
    char *revision;          /* NULL for main */
    char *download_dir;      /* NULL leaves it to the Hub's variables */
    char *served_model_name; /* NULL lets any name reach the model */
    struct word_list more_model_names;
    char *chat_template; /* NULL for the model's own */
    char *host;
    int port;
    char *device;
    char *dtype;
    char *quantize;
    char *kv_dtype;
    int threads;
    int max_context;
    int max_batch;
    int max_step_tokens;
    int max_queue;
    int kv_tokens;
    double gpu_memory_fraction;
    bool no_prefix_cache;
    bool no_speculation;
    int max_guesses;
    char *draft_model; /* NULL without one */
    int max_new_tokens;
    int max_body_bytes;
    int max_held_bytes;
    int max_backlog_bytes;
    int max_connections;
    double max_upload_seconds;
    double max_queue_seconds;
    double stall_seconds;
    double drain_seconds;
    double drain_delay_seconds;
    char *api_key;      /* NULL without one */
    char *api_key_file; /* likewise */
    char *cors_origins; /* likewise */
    struct word_list more_api_keys;
    char *log_format;

    enum option_source sources[OPTIONS_MAX_ROWS]; /* of each row of that table */
    bool is_vllm_line;   /* it has `serve`, the model as an argument, or a flag of vLLM's alone */
    struct buffer notes; /* a line for each variable of TGI or vLLM that was taken */
};

/* Both lists end in NULL: the words after the program's name, and NAME=value pairs. A message names
 * the option and its source. The caller frees the options even after a failure. */
bool options_read(struct options *options, char *const *arguments, char *const *environment,
                  struct error *error);
/* Names in the log each variable of TGI or vLLM that was taken, and each flag that is ignored. */
void options_log_foreign(const struct options *options);
/* Overwrites the value of --api-key, which `ps` would show to every user of the machine. */
void options_hide_key(char *const *arguments);
/* A first look at the flags and variables, for what options_read itself has to log. */
bool options_ask_for_json(char *const *arguments, char *const *environment);
void options_free(struct options *options);

void options_write_help(struct buffer *out);

#endif
