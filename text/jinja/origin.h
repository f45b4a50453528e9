/* Taint tracking for templates: who wrote each byte of a text. Origins follow the bytes through
 * every operation, so that the tokenizer can tell a template's markup from a client's. Any thread.
 */
#ifndef GANNET_TEXT_JINJA_ORIGIN_H
#define GANNET_TEXT_JINJA_ORIGIN_H

#include "base/json.h"

/* From the most trusted to the least. */
enum origin {
    ORIGIN_TEMPLATE,
    ORIGIN_CONTINUED, /* the text of the assistant's turn that the reply continues */
    ORIGIN_ASSISTANT, /* the text of an earlier one */
    ORIGIN_REQUEST,   /* all else that a client sent */
};

struct origin_run {
    uint32_t start;
    uint32_t stop;
    enum origin origin;
};

/* In order, and none is empty. The bytes between them are the template's. */
struct origin_runs {
    struct origin_run *at;
    size_t count;
};

/* A value among a template's variables, which are at depth 1. */
struct origin_path {
    const cJSON *json;
    const struct origin_path *parent;
    int depth;
    enum origin origin; /* its parent's, until the rule has been asked */
};

/* Gives each value its origin, which its key shares. Without `find`, all are ORIGIN_REQUEST. */
struct origin_rule {
    enum origin (*find)(const void *context, const struct origin_path *path);
    const void *context;
};

/* The index of the first run that ends after `offset`, or the count of runs. */
size_t origin_find_run(struct origin_runs runs, size_t offset);
/* The least trusted origin of the bytes from `start` up to `stop`. */
enum origin origin_of_range(struct origin_runs runs, size_t start, size_t stop);
/* Makes the bytes from `start` up to `stop` the template's. The runs are on the heap. */
void origin_clear(struct origin_runs *runs, size_t start, size_t stop);

#endif
