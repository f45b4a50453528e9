/* A wire dialect, such as OpenAI's or TGI's: it parses a body into a completion, and serializes
 * that completion's transcript. It never sees a socket or the engine. One thread at a time works on
 * one request. */
#ifndef GANNET_SERVER_API_DIALECT_H
#define GANNET_SERVER_API_DIALECT_H

#include <stdlib.h>

#include "base/json.h"
#include "server/generate/transcript.h"
#include "server/http/failure.h"

/* The writers run on the event loop, so they leave whatever can be long to json_repeat and
 * json_put_slice. `state` and the transcript last until that has been read. */
struct dialect {
    /* Returns what else the dialect needs to write the reply, for dialect_release; or NULL for an
     * invalid request. */
    void *(*read)(const cJSON *body, const struct served_model *model,
                  struct completion *completion, struct error *error);
    /* One JSON value, once every choice has ended. */
    void (*write_whole)(void *state, const struct transcript *transcript, struct json_writer *json);
    /* The server-sent events for a stream's next delta. */
    void (*write_events)(void *state, const struct transcript *transcript,
                         const struct delta *delta, struct json_writer *json);
    failure_writer *write_failure;

    /* The rest are optional. */
    /* The short event that ends a failed stream, where that is not write_failure's JSON. */
    void (*write_last_event)(void *state, const struct transcript *transcript, enum failure failure,
                             const struct error *error, struct json_writer *json);
    /* Rewords the error for a prompt that is too long. */
    void (*word_overflow)(int n_tokens, int max_tokens, struct error *error);
    /* For a state that points to more memory. */
    size_t (*count_bytes)(const void *state);
    void (*release)(void *state);
};

/* Harmless for a NULL state. */
static inline void dialect_release(const struct dialect *dialect, void *state) {
    if (state != NULL) {
        (dialect->release != NULL ? dialect->release : free)(state);
    }
}

#endif
