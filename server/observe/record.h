/* One request's timings, token counts and outcome, which become its line in the access log and
 * update the metrics. Beyond the id it holds no text that a client has sent or that the model has
 * made. Runs on the event loop's thread. */
#ifndef GANNET_SERVER_OBSERVE_RECORD_H
#define GANNET_SERVER_OBSERVE_RECORD_H

#include "server/observe/metrics.h"

enum {
    RECORD_MAX_ID_BYTES = 64
};

struct record {
    struct metrics *metrics;
    char id[RECORD_MAX_ID_BYTES + 1]; /* drawn, unless the client names one that is a plain word */
    /* One of the server's own strings, never the client's path. While it is NULL, as it stays for
     * probes and scrapes, the request is neither logged nor counted. */
    const char *route;
    int status;           /* 0 if no reply began */
    enum outcome outcome; /* if left at OUTCOME_COMPLETED, the status decides */
    bool is_generation;   /* the engine accepted it */
    int prompt_tokens;
    int cached_tokens;
    int generated_tokens;
    int longest_choice_tokens;
    double arrived_seconds;
    double first_token_seconds; /* on the same clock */
};

/* A sequence that has run to its end. Its times are on the record's clock. */
struct ended_sequence {
    int n_prompt_tokens;
    int n_generated_tokens;
    bool is_cut_at_length;
    double admitted_seconds;
    double first_token_seconds; /* or its end, if it generated none */
    double end_seconds;
};

/* When the headers have arrived. Draws the id. */
struct record record_begin(struct metrics *metrics);
/* A sequence has run its prompt. The request's own counts take only a prompt's first choice. */
void record_prompt(struct record *record, int n_tokens, int n_cached, bool is_first_choice);
/* `*last_seconds` is the sequence's own, and 0 before its first token. */
void record_token(struct record *record, double now_seconds, double *last_seconds);
void record_sequence(struct record *record, struct ended_sequence sequence);
/* Once, when the reply has left or the connection has gone. */
void record_end(const struct record *record);

#endif
