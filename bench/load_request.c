#include <math.h>

#include "base/memory.h"
#include "bench/load.h"
#include "kernels/random.h"

/* A request's random numbers: these, then one for each prompt token. */
enum draw {
    DRAW_GAP,
    DRAW_PROMPT_LENGTH,
    DRAW_ANSWER_LENGTH,
    DRAW_FIRST_TOKEN,
};

static const char *const WORDS[] = {"the",  "sea",   "bird",  "wind", "rock", "fish",
                                    "over", "down",  "cold",  "wing", "nest", "day",
                                    "long", "white", "north", "and"};

static double draw_unit(const struct load_options *options, int index, int draw) {
    return random_unit(random_key(options->seed, index), draw);
}

static int draw_length(const struct load_options *options, int index, enum draw draw, int mean) {
    double factor = 1 + options->spread * (2 * draw_unit(options, index, draw) - 1);
    return (int)fmax(round(mean * factor), 1);
}

double load_arrival_gap(const struct load_options *options, int index) {
    return -log(draw_unit(options, index, DRAW_GAP)) / options->rate;
}

static void write_prompt(const struct load_options *options, int index, int n_tokens,
                         struct buffer *out) {
    if (options->uses_text) {
        /* The words are few, so a number keeps the prompts' starts apart. */
        buffer_format(out, "\"%d", (int)(draw_unit(options, index, DRAW_FIRST_TOKEN) * 1e6));
        size_t n_words = COUNT_OF(WORDS);
        for (int i = 1; i < n_tokens; i++) {
            double unit = draw_unit(options, index, DRAW_FIRST_TOKEN + i);
            buffer_format(out, " %s", WORDS[(size_t)(unit * n_words)]);
        }
        buffer_append_text(out, "\"");
        return;
    }
    for (int i = 0; i < n_tokens; i++) {
        double unit = draw_unit(options, index, DRAW_FIRST_TOKEN + i);
        buffer_format(out, "%c%d", i == 0 ? '[' : ',', (int)(unit * options->vocabulary));
    }
    buffer_append_text(out, "]");
}

void load_write_request(const struct load_options *options, int index, struct record *record,
                        struct buffer *out) {
    record->n_prompt = draw_length(options, index, DRAW_PROMPT_LENGTH, options->prompt_tokens);
    record->n_wanted = draw_length(options, index, DRAW_ANSWER_LENGTH, options->new_tokens);
    struct buffer body = {0};
    buffer_append_text(&body, "{\"inputs\":");
    write_prompt(options, index, record->n_prompt, &body);
    buffer_append_text(&body, ",\"parameters\":{");
    /* Some servers refuse a top_p of 1, so what is off is left out. */
    if (options->temperature != 1) {
        buffer_format(&body, "\"temperature\":%g,", options->temperature);
    }
    if (options->top_p != 1) {
        buffer_format(&body, "\"top_p\":%g,", options->top_p);
    }
    /* Only the server knows a text's length in tokens, and it says so in the details. */
    buffer_format(&body, "\"max_new_tokens\":%d,\"ignore_eos\":true,\"details\":%s}}",
                  record->n_wanted, options->uses_text ? "true" : "false");
    buffer_format(out,
                  "POST /generate_stream HTTP/1.1\r\nHost: %s:%d\r\nConnection: close\r\n"
                  "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                  options->host, options->port, body.length, body.data);
    buffer_free(&body);
}
