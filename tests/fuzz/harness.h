/* What the libFuzzer targets share. A target defines fuzz_input, and a finding is any abort: of a
 * sanitizer, of a REQUIRE, or of the limit on one input's processor time. One thread. */
#ifndef GANNET_TESTS_FUZZ_HARNESS_H
#define GANNET_TESTS_FUZZ_HARNESS_H

#include "base/json.h"
#include "text/tokenizer/detokenizer.h"

/* The bytes have an allocation of their own, so reading past them is a finding. */
void fuzz_input(struct text_view input);

/* An input may hold several parts, with a line of "%%" between them. Takes the next one off
 * `rest`; parts past the last are empty. */
struct text_view fuzz_next_part(struct text_view *rest);
/* The same for the same input, so that a finding can be repeated. */
unsigned fuzz_seed(struct text_view input);

/* A folder in TMPDIR that lasts as long as the process. */
const char *fuzz_folder(void);
/* Empty contents leave the folder without that file. */
void fuzz_write_file(const char *name, struct text_view contents);

bool fuzz_is_utf8(const char *text, size_t n_bytes);
/* NULL unless it is JSON. The limits are a request's, or wider. */
cJSON *fuzz_parse(struct text_view text);
void fuzz_check_json(const char *text, size_t n_bytes);
/* `error` was zeroed before the call that failed. */
void fuzz_check_error(const struct error *error);

#endif
