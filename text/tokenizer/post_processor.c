#include "text/tokenizer/post_processor.h"

#include "base/memory.h"
#include "text/tokenizer/split/section.h"
#include "text/tokenizer/vocabulary.h"

static bool read_byte_level(void *target, const cJSON *step, struct error *error) {
    struct post_processor *processor = target;
    return json_bool(json_get(step, "trim_offsets"), &processor->trim_spaces, error) &&
           json_bool(json_get(step, "add_prefix_space"), &processor->keep_first_space, error);
}

static bool read_special_token(struct post_processor *processor, const cJSON *token,
                               struct error *error) {
    const cJSON *ids = NULL;
    if (!token) {
        return error_set(error, "it is not in \"special_tokens\"");
    }
    if (!section_array(token, "ids", &ids, error)) {
        return false;
    }
    for (const cJSON *value = ids->child; value; value = value->next) {
        int id = 0;
        if (!json_int(value, 0, processor->n_known_ids - 1, &id, error)) {
            return false;
        }
        if (processor->n_ids == POST_PROCESSOR_MAX_IDS) {
            return error_set(error, "more than %d ids are not supported", POST_PROCESSOR_MAX_IDS);
        }
        processor->ids[processor->n_ids++] = id;
    }
    return true;
}

static bool read_template(void *target, const cJSON *step, struct error *error) {
    struct post_processor *processor = target;
    const cJSON *items = NULL;
    if (processor->n_texts > 0) {
        return error_set(error, "a second template is not supported");
    }
    if (!section_array(step, "single", &items, error)) {
        return false;
    }
    for (const cJSON *item = items->child; item; item = item->next) {
        const char *name = "";
        if (json_get(item, "Sequence")) {
            processor->n_ids_before = processor->n_ids;
            processor->n_texts++;
        } else if (!section_string(json_get(item, "SpecialToken"), "id", &name, error) ||
                   !read_special_token(processor, json_get(json_get(step, "special_tokens"), name),
                                       error)) {
            return error_prefix(error, "the token \"%s\"", name);
        }
    }
    return processor->n_texts == 1 || error_set(error, "\"single\" must hold the text once");
}

bool post_processor_read(struct post_processor *processor, const cJSON *root, int n_known_ids,
                         struct error *error) {
    static const struct section_step_type types[] = {
        {"ByteLevel", read_byte_level},
        {"TemplateProcessing", read_template},
    };
    static const struct section section = {"post_processor", "processors", types, COUNT_OF(types)};
    *processor = (struct post_processor){.n_known_ids = n_known_ids};
    return section_read(&section, root, processor, error);
}

void post_processor_surround(struct post_processor *processor, int32_t before, int32_t after) {
    REQUIRE(processor->n_ids == 0);
    if (before != NO_TOKEN) {
        processor->ids[processor->n_ids++] = before;
    }
    processor->n_ids_before = processor->n_ids;
    if (after != NO_TOKEN) {
        processor->ids[processor->n_ids++] = after;
    }
}

struct token_range post_processor_trim(const struct post_processor *processor, const char *text,
                                       struct token_range range) {
    if (!processor->trim_spaces) {
        return range;
    }
    uint32_t start = range.start;
    while (start < range.stop && text[start] == ' ') {
        start++;
    }
    if (!(processor->keep_first_space && range.start == 0 && start == 1)) {
        range.start = start;
    }
    while (range.stop > range.start && text[range.stop - 1] == ' ') {
        range.stop--;
    }
    return range;
}
