/* Parsing that the pipeline sections of tokenizer.json share. A section (normalizer, pre_tokenizer,
 * post_processor or decoder) is one step or a Sequence of them, and a table maps each step's "type"
 * to its reader. Any thread. */
#ifndef GANNET_TEXT_TOKENIZER_SPLIT_SECTION_H
#define GANNET_TEXT_TOKENIZER_SPLIT_SECTION_H

#include "base/json.h"

enum {
    SECTION_MAX_STEPS = 8,
    SECTION_MAX_STRING_BYTES = 16,
};

struct section_step_type {
    const char *name;
    bool (*read)(void *target, const cJSON *step, struct error *error);
};

struct section {
    const char *key;      /* in the file's top level */
    const char *list_key; /* where a step of type Sequence keeps its steps */
    const struct section_step_type *types;
    size_t n_types;
};

/* Reads the steps, if any, in order and with sequences flattened; at most SECTION_MAX_STEPS. */
bool section_read(const struct section *section, const cJSON *root, void *target,
                  struct error *error);

/* These fail if the key is missing. */
bool section_string(const cJSON *object, const char *key, const char **out, struct error *error);
bool section_array(const cJSON *object, const char *key, const cJSON **out, struct error *error);

struct short_string {
    char text[SECTION_MAX_STRING_BYTES + 1];
};

bool section_short_string(const cJSON *object, const char *key, struct short_string *out,
                          struct error *error);
bool section_character(const cJSON *object, const char *key, struct short_string *out,
                       struct error *error);

/* A Replace step, of a normalizer or a decoder. */
struct replacement {
    struct short_string pattern; /* not empty */
    struct short_string content;
};

bool section_replacement(const cJSON *step, struct replacement *out, struct error *error);

enum prepend_scheme {
    PREPEND_NEVER,
    PREPEND_FIRST,
    PREPEND_ALWAYS,
};

/* A Metaspace step, of a pre-tokenizer or a decoder. */
struct metaspace {
    struct short_string mark; /* stands for a space */
    enum prepend_scheme scheme;
    bool split;
};

bool section_metaspace(const cJSON *step, struct metaspace *out, struct error *error);

#endif
