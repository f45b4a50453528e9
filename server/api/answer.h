/* The reply of a route that needs no generation, such as /tokenize: typed data, and the function
 * that serializes it. */
#ifndef GANNET_SERVER_API_ANSWER_H
#define GANNET_SERVER_API_ANSWER_H

#include <stdatomic.h>

#include "base/json.h"
#include "server/generate/served_model.h"
#include "server/http/failure.h"

struct answer {
    void *data;     /* NULL if there is no answer */
    size_t n_bytes; /* that it holds */
    void (*write)(const void *data, struct json_writer *json);
    void (*release)(void *data);
};

/* Answers a JSON object, on any thread. It may fail early once `cancel` is set, and leaves
 * `failure` alone where that is FAILURE_INVALID. */
typedef bool answerer(const cJSON *body, const struct served_model *model,
                      const atomic_bool *cancel, struct answer *answer, enum failure *failure,
                      struct error *error);

#endif
