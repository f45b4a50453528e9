/* A reply of one choice as a list of blocks: Anthropic's content blocks, and the output items of
 * OpenAI's Responses. A block is a run of reasoning, a run of text, or a tool call. A stream is a
 * series of typed events about them: opened, grew, closed, and the reply's end.
 *
 * The callbacks run inside json_repeat steps, so only when the socket has room, and a step closes
 * at most one block. On the loop's thread. */
#ifndef GANNET_SERVER_API_BLOCKS_H
#define GANNET_SERVER_API_BLOCKS_H

#include "base/json.h"
#include "base/json_writer.h"
#include "server/generate/transcript.h"

struct block {
    enum reply_part kind; /* never REPLY_ARGUMENTS */
    int index;
    struct json_slice name; /* of a call's function */
    struct json_slice text; /* so far; of a call, its arguments */
    bool is_cut;            /* by the token limit */
};

typedef void block_writer(void *state, const struct block *block, struct json_writer *json);

/* Writes each block of a reply that has ended. The next call must close the open array. */
void blocks_write_all(const struct transcript *transcript, block_writer *write, void *state,
                      struct json_writer *json);

struct block_events {
    block_writer *opened; /* its text is empty */
    block_writer *grew;   /* its text is what it has gained */
    block_writer *closed;
    void (*ended)(void *state, const struct transcript *transcript, struct json_writer *json);
};

/* The caller sets the first two members, and zeroes the rest. */
struct block_stream {
    const struct block_events *events;
    void *state;
    struct block open;
    int n_blocks;
};

/* Writes the events of a stream's next delta, which must be the last thing in the document. */
void blocks_write_delta(struct block_stream *stream, const struct transcript *transcript,
                        const struct delta *delta, struct json_writer *json);

/* A call's arguments for cJSON_Delete, or NULL if they are no JSON object. */
cJSON *blocks_parse_arguments(const struct block *block);

#endif
