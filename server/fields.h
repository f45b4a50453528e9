/* What every dialect needs to read a body: sorting its keys into known fields, and reading the
 * kinds of value that they share. Any thread. Like json.h's readers, these leave their output alone
 * when given NULL. */
#ifndef GANNET_SERVER_FIELDS_H
#define GANNET_SERVER_FIELDS_H

#include "base/json.h"
#include "server/completion.h"

/* Several names may lead to one field. */
struct field_name {
    const char *name;
    int field;
};

/* The unknown keys of one body. A zeroed struct has none. */
struct warnings {
    struct buffer json; /* strings with commas between; the first few only */
    int count;
};

struct fields {
    const struct field_name *names;
    size_t n_names;
    const cJSON **values; /* [field]; NULL where absent */
    struct warnings *warnings;
};

/* Files one member of an object under its field, or among the warnings. Fails if the field already
 * has another value. */
bool fields_add(const struct fields *fields, const cJSON *member, struct error *error);
/* Appends `,"warnings":[...]`, or nothing if there are none. */
void fields_write_warnings(const struct warnings *warnings, struct buffer *out);

bool fields_read_float(const cJSON *value, double min, double max, float *out, struct error *error);
bool fields_read_tokens(const cJSON *value, int max_count, struct token_list *out,
                        struct error *error);
/* A string, or an array of token ids. */
bool fields_read_prompt(const cJSON *value, struct completion *completion, struct error *error);
/* A string, or an array of them. */
bool fields_read_stops(const cJSON *value, struct completion *completion, struct error *error);
/* An object from token ids to numbers. */
bool fields_read_biases(const cJSON *value, struct completion *completion, struct error *error);

#endif
