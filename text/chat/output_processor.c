#include "text/chat/output_processor.h"

#include <stdlib.h>

#include "base/memory.h"
#include "text/tokenizer/stop_strings.h"

struct output_processor {
    struct detokenizer detokenizer;
    struct reply_parser *parser; /* NULL if the reply is one text with no call to shield */
    struct stop_strings *stops;
    bool keeps_stop;
    bool keeps_special_tokens;
    bool splits_reply;
    int min_tokens;
    int n_tokens;
    bool hit_stop;
    bool has_ended;

    struct buffer out; /* one step's delta, or its pieces' texts end to end */
    struct reply_piece *pieces;
    size_t n_pieces;
    size_t piece_capacity;
};

struct output_processor *output_processor_new(const struct tokenizer *tokenizer,
                                              struct output_options options) {
    REQUIRE(options.parser != NULL || !options.splits_reply);
    bool needs_parser = options.splits_reply || (options.parser != NULL && options.n_stops > 0);
    struct output_processor *processor = memory_new(1, sizeof *processor);
    *processor = (struct output_processor){
        .detokenizer = {.tokenizer = tokenizer},
        .parser = needs_parser ? reply_parser_copy(options.parser) : NULL,
        .stops = stop_strings_new(options.stops, options.n_stops, options.keeps_stop),
        .keeps_stop = options.keeps_stop,
        .keeps_special_tokens = options.keeps_special_tokens,
        .splits_reply = options.splits_reply,
        .min_tokens = options.min_tokens,
    };
    buffer_append_text(&processor->out, "");
    return processor;
}

void output_processor_free(struct output_processor *processor) {
    if (processor == NULL) {
        return;
    }
    detokenizer_free(&processor->detokenizer);
    reply_parser_free(processor->parser);
    stop_strings_free(processor->stops);
    buffer_free(&processor->out);
    free(processor->pieces);
    free(processor);
}

static bool may_stop(const struct output_processor *processor) {
    return processor->n_tokens >= processor->min_tokens;
}

/* Makes a piece of what `out` has gained since `start`. */
static void add_piece(struct output_processor *processor, enum reply_part part, size_t start) {
    size_t n_pieces = processor->n_pieces;
    if (!processor->splits_reply || processor->out.length == start) {
        return;
    }
    if (n_pieces == 0 || processor->pieces[n_pieces - 1].part != part) {
        processor->pieces = memory_grow(processor->pieces, &processor->piece_capacity, n_pieces + 1,
                                        sizeof *processor->pieces);
        processor->pieces[processor->n_pieces++] = (struct reply_piece){.part = part};
    }
    processor->pieces[processor->n_pieces - 1].text.length += processor->out.length - start;
}

static void add_free_text(struct output_processor *processor, struct text_view text) {
    size_t start = processor->out.length;
    processor->hit_stop =
        stop_strings_push(processor->stops, text, may_stop(processor), &processor->out);
    add_piece(processor, REPLY_CONTENT, start);
}

static void end_free_text(struct output_processor *processor) {
    size_t start = processor->out.length;
    stop_strings_flush(processor->stops, &processor->out);
    add_piece(processor, REPLY_CONTENT, start);
}

static void add_shielded_text(struct output_processor *processor, enum reply_part part,
                              struct text_view text) {
    end_free_text(processor);
    size_t start = processor->out.length;
    buffer_append(&processor->out, text.data, text.length);
    add_piece(processor, part, start);
}

static void take_text(void *context, enum reply_part part, struct text_view text) {
    struct output_processor *processor = context;
    if (!processor->splits_reply || processor->hit_stop) {
        return;
    }
    if (part == REPLY_CONTENT) {
        add_free_text(processor, text);
    } else {
        add_shielded_text(processor, part, text);
    }
}

static void take_marker(void *context, struct text_view marker) {
    struct output_processor *processor = context;
    if (processor->splits_reply && may_stop(processor) &&
        stop_strings_has(processor->stops, marker)) {
        processor->hit_stop = true;
    }
}

static struct reply_sink sink(struct output_processor *processor) {
    return (struct reply_sink){take_text, take_marker, processor};
}

/* The text stays as it was written, and the parser only says which bytes belong to a call. */
static void add_unsplit_text(struct output_processor *processor, struct text_view text) {
    for (size_t i = 0; i < text.length && !processor->hit_stop; i++) {
        struct text_view byte = {text.data + i, 1};
        bool was_in_call = reply_parser_is_in_call(processor->parser);
        reply_parser_push(processor->parser, byte, sink(processor));
        if (was_in_call) {
            add_shielded_text(processor, REPLY_ARGUMENTS, byte);
        } else {
            add_free_text(processor, byte);
        }
    }
}

static void add_token(struct output_processor *processor, struct detokenized token) {
    struct reply_parser *parser = processor->parser;
    if (parser == NULL) {
        add_free_text(processor, token.text);
        return;
    }
    if (processor->splits_reply) {
        reply_parser_push(parser, token.text, sink(processor));
    } else {
        add_unsplit_text(processor, token.text);
    }
    if (reply_parser_expects(parser, token.skipped)) {
        reply_parser_push(parser, token.skipped, sink(processor));
    }
}

/* Whether a special token ends the reply. A marker inside a call is a part of that call. */
static bool spells_stop(const struct output_processor *processor, int32_t id) {
    struct text_view spelling;
    spelling.data = tokenizer_bytes(processor->detokenizer.tokenizer, id, &spelling.length);
    const struct reply_parser *parser = processor->parser;
    return may_stop(processor) && stop_strings_has(processor->stops, spelling) &&
           !(parser && reply_parser_is_in_call(parser) && reply_parser_expects(parser, spelling));
}

static struct reply_pieces list_pieces(struct output_processor *processor) {
    size_t offset = 0;
    for (size_t i = 0; i < processor->n_pieces; i++) {
        processor->pieces[i].text.data = processor->out.data + offset;
        offset += processor->pieces[i].text.length;
    }
    return (struct reply_pieces){processor->pieces, processor->n_pieces};
}

struct output_step output_processor_push(struct output_processor *processor, int32_t id,
                                         enum text_position position) {
    REQUIRE(!processor->has_ended);
    processor->n_tokens++;
    processor->n_pieces = 0;
    buffer_clear(&processor->out);

    bool is_special = tokenizer_is_special(processor->detokenizer.tokenizer, id);
    bool is_stop = is_special && position != TEXT_EOS && spells_stop(processor, id);
    bool is_spelled = processor->keeps_special_tokens && (!is_stop || processor->keeps_stop);
    bool is_skipped = position == TEXT_EOS || (is_special && !is_spelled);
    bool is_last = position != TEXT_MORE || is_stop;
    struct detokenized token = detokenizer_push(&processor->detokenizer, id, is_skipped, is_last);
    struct text_view token_text = is_skipped ? token.skipped : token.text;
    if (!is_special || is_stop) {
        token.skipped.length = 0; /* it cannot be a marker */
    }
    add_token(processor, token);

    if (is_last && processor->parser != NULL) {
        reply_parser_finish(processor->parser, position != TEXT_EOS && !is_stop, sink(processor));
    }
    processor->has_ended = is_last || processor->hit_stop;
    if (processor->has_ended) {
        end_free_text(processor);
    }
    return (struct output_step){
        .token_text = token_text,
        .delta = {processor->out.data, processor->splits_reply ? 0 : processor->out.length},
        .pieces = list_pieces(processor),
        .hit_stop = processor->hit_stop || is_stop,
        .stop_index = stop_strings_last_match(processor->stops),
    };
}
