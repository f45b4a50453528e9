/* Mistral Small 3.1 and later, for text: a Mistral or Ministral 3 under `text_config`, beside a
 * vision encoder that is skipped. */
#include <string.h>

#include "engine/model/families/family.h"
#include "engine/model/spec/transformer.h"

/* As Mistral publishes it, and as transformers holds it in memory. */
static const struct tensor_root ROOTS[SPEC_MAX_ROOTS] = {
    {"language_model.model.", "language_model.lm_head"},
    {"model.language_model.", "lm_head"},
};

static const char *const SKIPPED[] = {TRANSFORMER_SKIPPED, "*vision_tower.*",
                                      "*multi_modal_projector.*", NULL};

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    const cJSON *text = json_get(json, "text_config");
    if (!cJSON_IsObject(text)) {
        return error_set(error, "text_config must be an object");
    }
    const struct family *inner =
        json_get(text, "model_type") ? family_find(text, error) : &MISTRAL_FAMILY;
    if (inner && inner != &MISTRAL_FAMILY && inner != &MINISTRAL3_FAMILY) {
        return error_set(error, "text_config: model_type \"%s\" is not supported within mistral3",
                         inner->model_type);
    }
    if (!inner || !inner->describe(text, spec, error)) {
        return error_prefix(error, "text_config");
    }
    memcpy(spec->roots, ROOTS, sizeof(ROOTS));
    spec->skipped = SKIPPED;
    spec->is_tied = true; /* the outer setting decides, and this is its default */
    return json_bool(json_get(json, "tie_word_embeddings"), &spec->is_tied, error);
}

const struct family MISTRAL3_FAMILY = {"mistral3", describe};
