/* A load generator for /v1/completions: one thread, one epoll set, and a connection for each
 * request. It notes when every token arrives, and works out the figures once the run is over. */
#ifndef GANNET_BENCH_PROGRAMS_LOAD_H
#define GANNET_BENCH_PROGRAMS_LOAD_H

#include "base/buffer.h"
#include "base/error.h"

struct load_options {
    const char *host;
    int port;
    const char *path;
    const char *model; /* NULL names none */
    int n_adapters;    /* if not 0, requests take turns with that many numbers after the model */
    int n_clients;
    int n_requests;
    int n_turns;
    int shared_tokens;
    int prompt_tokens;
    int new_tokens;
    int vocabulary;
    int seed;
    bool uses_text;
    double temperature;
    double top_p;
    double spread;
    double rate;
    double timeout_s;
};

/* What became of one request. Times are in seconds. */
struct record {
    int n_prompt;
    int n_wanted;
    double start;
    double *arrivals; /* [n_wanted] */
    int n_tokens;
    char *failure; /* NULL for a success */
};

/* The time in which all streams decode. */
struct window {
    int n_steps; /* of the stream that made the fewest */
    double mean_context;
    double seconds;
    double tokens_per_s;
};

enum reply_part {
    REPLY_HEAD,
    REPLY_CHUNK_SIZE,
    REPLY_CHUNK,
    REPLY_UNFRAMED, /* a body that ends with the connection */
    REPLY_DONE,
};

/* An HTTP reply in progress. A zeroed struct is at its start. */
struct reply {
    enum reply_part part;
    int status;
    size_t n_chunk_left;
    struct buffer wire; /* received and not yet decoded */
    struct buffer body; /* decoded and not yet a whole line */
};

/* Exits after --help, or with a message for a bad command line. */
struct load_options load_parse_options(int argc, char **argv);

/* Sets the record's lengths and appends its HTTP request; both follow from the seed and `index`.
 * With several turns, `index` is turn * n_clients + client. */
void load_write_request(const struct load_options *options, int index, struct record *record,
                        struct buffer *out);
/* The seconds between the arrival of request `index` and that of the one before. */
double load_arrival_gap(const struct load_options *options, int index);

/* Takes bytes received at time `now`, or none for the connection's end. The reply is whole and
 * good once `part` is REPLY_DONE. */
bool load_read_reply(struct reply *reply, const char *bytes, size_t n_bytes, double now,
                     struct record *record, struct error *error);

/* The window runs from the last stream's first token to the first stream's last. Each stream is
 * timed between its own first and last token inside it, so that the tokens of a step which
 * straddles an edge do not bend the rate. False if there is no such window. */
bool load_find_window(const struct record *records, int n_records, struct window *window);

/* Prints the figures as JSON, and returns how many requests failed. */
int load_report(const struct load_options *options, const struct record *records);

#endif
