/* The inputs and vectors of an embedding model, as sentence-transformers makes them: an input is
 * joined to a prompt, tokenized and truncated; its pooled state is cut and normalised. Any thread.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/memory.h"
#include "server/generate/completion.h"
#include "text/chat/chat_input.h"

static const double LEAST_LENGTH = 1e-12; /* as in torch.nn.functional.normalize */

/* What truncation spares of the tokens that the tokenizer or the chat template puts around a text.
 */
struct frame {
    int n_before;
    struct token_list after;
};

static bool encode(const struct completion *completion, const struct served_model *model,
                   struct text_view text, bool adds_special_tokens, struct token_list *tokens,
                   struct error *error) {
    struct encode_options options = {.add_special_tokens = adds_special_tokens,
                                     .cancel = completion->cancel};
    struct encoding encoding;
    bool ok = tokenizer_encode(model->tokenizer, text.data, text.length, options, &encoding, error);
    *tokens = ok ? completion_take_ids(&encoding) : (struct token_list){0};
    return ok;
}

static struct text_view view(const struct buffer *text) {
    return (struct text_view){text->data, text->length};
}

static bool encode_messages(const struct completion *completion, const struct served_model *model,
                            struct text_view text, struct token_list *tokens, struct error *error) {
    struct chat_input input = {.prompt = view(&completion->embedding.prompt),
                               .text = text,
                               .has_parts = completion->embedding.input == POOLING_PARTS,
                               .arguments = model->template_defaults,
                               .cancel = completion->cancel};
    struct encode_options options = {.add_special_tokens = completion->add_special_tokens,
                                     .cancel = completion->cancel};
    struct chat_prompt prompt;
    struct encoding encoding;
    bool ok = chat_input_render(model->chat_template, &input, &prompt, error) &&
              chat_prompt_encode(&prompt, model->tokenizer, options, &encoding, error);
    *tokens = ok ? completion_take_ids(&encoding) : (struct token_list){0};
    chat_prompt_free(&prompt);
    return ok;
}

static struct token_list copy_last(struct token_list tokens, int count) {
    return (struct token_list){
        memory_copy(tokens.ids + tokens.count - count, count, sizeof(int32_t)), count};
}

static bool measure_frame(const struct completion *completion, const struct served_model *model,
                          struct frame *frame, struct error *error) {
    struct text_view probe = {"a", 1};
    struct token_list bare = {0};
    struct token_list framed = {0};
    bool ok = encode(completion, model, probe, false, &bare, error) &&
              encode(completion, model, probe, completion->add_special_tokens, &framed, error);
    int n_after = framed.count - bare.count;
    while (ok && n_after > 0 && bare.count > 0 && framed.ids[frame->n_before] != bare.ids[0]) {
        frame->n_before++;
        n_after--;
    }
    if (ok) {
        frame->after = copy_last(framed, n_after);
    }
    free(bare.ids);
    free(framed.ids);
    return ok;
}

/* Only the template's tail is spared: the tokens that end two different texts.
 * sentence-transformers takes these two, and a last character can change the token after it. */
static bool measure_tail(const struct completion *completion, const struct served_model *model,
                         struct frame *frame, struct error *error) {
    struct token_list first = {0};
    struct token_list second = {0};
    bool ok = encode_messages(completion, model, (struct text_view){"0", 1}, &first, error) &&
              encode_messages(completion, model, (struct text_view){"1 2 3 4", strlen("1 2 3 4")},
                              &second, error);
    int n_most = MIN(first.count, second.count);
    int count = 0;
    while (count < n_most &&
           first.ids[first.count - 1 - count] == second.ids[second.count - 1 - count]) {
        count++;
    }
    ok = ok && (count < n_most || error_set(error, "the chat template leaves the input out"));
    if (ok) {
        frame->after = copy_last(first, count);
    }
    free(first.ids);
    free(second.ids);
    return ok;
}

/* The prompt's length alone, less a special token that ends it. */
static bool count_unpooled(struct completion *completion, const struct served_model *model,
                           struct error *error) {
    struct embedding_options *options = &completion->embedding;
    struct token_list tokens = {0};
    if (!model->info->pooling.skips_prompt || options->prompt.length == 0) {
        return true;
    }
    bool ok = encode(completion, model, view(&options->prompt), completion->add_special_tokens,
                     &tokens, error);
    options->n_unpooled =
        tokens.count -
        (tokens.count > 0 && tokenizer_is_special(model->tokenizer, tokens.ids[tokens.count - 1]));
    free(tokens.ids);
    return ok;
}

static bool encode_joined(const struct completion *completion, const struct served_model *model,
                          struct text_view text, struct token_list *tokens, struct error *error) {
    const struct buffer *prompt = &completion->embedding.prompt;
    struct buffer whole = {0};
    buffer_append(&whole, prompt->data, prompt->length);
    buffer_append(&whole, text.data, text.length);
    bool ok =
        encode(completion, model, view(&whole), completion->add_special_tokens, tokens, error);
    buffer_free(&whole);
    return ok;
}

static bool tokenize(const struct completion *completion, const struct served_model *model,
                     struct prompt *input, struct error *error) {
    bool ok = completion->embedding.input == POOLING_TEXT
                  ? encode_joined(completion, model, view(&input->text), &input->tokens, error)
                  : encode_messages(completion, model, view(&input->text), &input->tokens, error);
    buffer_free(&input->text);
    return ok;
}

static void truncate_tokens(struct token_list *tokens, int n_kept, struct frame frame,
                            bool keeps_end) {
    int n_head = keeps_end ? MIN(frame.n_before, n_kept) : MAX(n_kept - frame.after.count, 0);
    int n_tail = n_kept - n_head;
    memmove(tokens->ids + n_head, tokens->ids + tokens->count - n_tail, n_tail * sizeof(int32_t));
    for (int i = 1; i <= MIN(frame.after.count, n_tail); i++) {
        tokens->ids[n_kept - i] = frame.after.ids[frame.after.count - i];
    }
    *tokens = (struct token_list){memory_resize(tokens->ids, n_kept, sizeof(int32_t)), n_kept};
}

static bool prepare_input(struct completion *completion, const struct served_model *model,
                          struct frame frame, struct prompt *input, struct error *error) {
    const struct engine_info *info = model->info;
    struct token_list *tokens = &input->tokens;
    bool is_text = input->text.length > 0;
    if (is_text && !tokenize(completion, model, input, error)) {
        return false;
    }
    if (tokens->count == 0) {
        return error_set(error, "the input is empty");
    }
    int limit = MIN(info->pooling.max_tokens, served_model_max_prompt(model, 0));
    int n_kept = MIN(completion->truncate, limit);
    if (n_kept > 0 && n_kept < tokens->count) {
        truncate_tokens(tokens, n_kept, is_text ? frame : (struct frame){0},
                        completion->embedding.truncates_left);
    }
    completion->overflows_context = tokens->count > limit;
    if (completion->overflows_context) {
        return error_set(error,
                         "This model's maximum context length is %d tokens. However, the input has "
                         "%d tokens; \"truncate_prompt_tokens\": -1 would cut it",
                         limit, tokens->count);
    }
    input->n_unpooled = is_text ? completion->embedding.n_unpooled : 0;
    return completion_check_tokens(*tokens, "the input", info->vocabulary, error) &&
           (input->n_unpooled < tokens->count ||
            error_set(error, "no token follows the prompt, which the mean leaves out"));
}

bool completion_prepare_inputs(struct completion *completion, const struct served_model *model,
                               struct error *error) {
    bool has_text = false;
    for (int i = 0; i < completion->n_prompts; i++) {
        has_text |= completion->prompts[i].text.length > 0;
    }
    struct frame frame = {0};
    bool ok = !has_text || (completion->embedding.input == POOLING_TEXT
                                ? measure_frame(completion, model, &frame, error) &&
                                      count_unpooled(completion, model, error)
                                : measure_tail(completion, model, &frame, error));
    for (int i = 0; ok && i < completion->n_prompts; i++) {
        ok = prepare_input(completion, model, frame, &completion->prompts[i], error) ||
             error_blame(error, "input");
        if (!ok && completion->n_prompts > 1) {
            error_prefix(error, "input[%d]", i);
        }
    }
    free(frame.after.ids);
    return ok;
}

float *completion_finish_vector(const struct completion *completion, const double *pooled) {
    int count = completion->embedding.dimensions;
    double squares = 0;
    for (int i = 0; i < count; i++) {
        squares += pooled[i] * pooled[i];
    }
    if (!isfinite(squares)) {
        return NULL;
    }
    double length = completion->embedding.normalizes ? fmax(sqrt(squares), LEAST_LENGTH) : 1;
    float *values = memory_new(count, sizeof(*values));
    for (int i = 0; i < count; i++) {
        values[i] = (float)(pooled[i] / length);
    }
    return values;
}
