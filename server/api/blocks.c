#include "server/api/blocks.h"

#include "server/api/fields.h"

static struct block open_block(const struct transcript *transcript, struct delta_piece piece,
                               int index) {
    const struct buffer *text = &transcript->choices[0].text;
    size_t start = piece.part == REPLY_CALL ? piece.end : piece.start;
    REQUIRE(piece.part != REPLY_ARGUMENTS);
    return (struct block){.kind = piece.part,
                          .index = index,
                          .name = {text, piece.start, start},
                          .text = {text, start, start}};
}

struct whole_view {
    const struct transcript *transcript;
    block_writer *write;
    void *state;
    int n_blocks;
};

static void write_block(struct json_writer *json, void *state, size_t index) {
    struct whole_view *view = state;
    struct delta delta = transcript_whole(view->transcript, 0);
    struct delta_piece piece = transcript_piece(view->transcript, &delta, index);
    if (piece.part == REPLY_ARGUMENTS) {
        return;
    }
    struct block block = open_block(view->transcript, piece, view->n_blocks++);
    block.text.end = piece.end;
    if (index + 1 < delta.n_pieces) {
        struct delta_piece next = transcript_piece(view->transcript, &delta, index + 1);
        block.text.end = next.part == REPLY_ARGUMENTS ? next.end : piece.end;
    }
    block.is_cut = delta.finish_reason == FINISH_REASON_LENGTH && block.text.end == delta.text_end;
    view->write(view->state, &block, json);
}

void blocks_write_all(const struct transcript *transcript, block_writer *write, void *state,
                      struct json_writer *json) {
    struct whole_view view = {transcript, write, state, 0};
    json_repeat(json, transcript->choices[0].n_parts, write_block, &view, sizeof(view));
}

struct delta_view {
    struct block_stream *stream;
    const struct transcript *transcript;
    struct delta delta;
};

static void close_block(struct block_stream *stream, struct json_writer *json) {
    if (stream->n_blocks > 0) {
        stream->events->closed(stream->state, &stream->open, json);
    }
}

/* The step after the last piece ends the reply. */
static void write_piece(struct json_writer *json, void *state, size_t index) {
    const struct delta_view *view = state;
    struct block_stream *stream = view->stream;
    if (index == view->delta.n_pieces) {
        stream->open.is_cut = view->delta.finish_reason == FINISH_REASON_LENGTH;
        close_block(stream, json);
        stream->events->ended(stream->state, view->transcript, json);
        return;
    }
    struct delta_piece piece = transcript_piece(view->transcript, &view->delta, index);
    if (piece.opens_part && piece.part != REPLY_ARGUMENTS) {
        close_block(stream, json);
        stream->open = open_block(view->transcript, piece, stream->n_blocks++);
        stream->events->opened(stream->state, &stream->open, json);
    }
    if (piece.part != REPLY_CALL) {
        stream->open.text.end = piece.end;
        struct block gain = stream->open;
        gain.text.start = piece.start;
        stream->events->grew(stream->state, &gain, json);
    }
}

void blocks_write_delta(struct block_stream *stream, const struct transcript *transcript,
                        const struct delta *delta, struct json_writer *json) {
    struct delta_view view = {stream, transcript, *delta};
    json_repeat(json, delta->n_pieces + delta->is_last, write_piece, &view, sizeof(view));
}

cJSON *blocks_parse_arguments(const struct block *block) {
    struct json_slice text = block->text;
    struct error not_json;
    cJSON *arguments = json_parse(text.buffer->data + text.start, text.end - text.start,
                                  FIELDS_BODY_LIMITS, &not_json);
    if (!cJSON_IsObject(arguments)) {
        cJSON_Delete(arguments);
        return NULL;
    }
    return arguments;
}
