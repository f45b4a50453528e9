/* An input's parts are a template and, optionally, its variables. What renders must be UTF-8, and
 * the same a second time unless it asks for the clock. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/fuzz/harness.h"
#include "text/jinja/jinja.h"

static const char USUAL_VARIABLES[] =
    "{\"messages\":[{\"role\":\"system\",\"content\":\" Be brief.\\n\"},"
    "{\"role\":\"user\",\"content\":\"Straße, ǆ and \\u0000 😀\"},"
    "{\"role\":\"assistant\",\"tool_calls\":[{\"function\":{\"name\":\"f\",\"arguments\":{}}}]}],"
    "\"tools\":null,\"add_generation_prompt\":true,\"s\":\"a b,É\",\"n\":-3,\"x\":2.5,"
    "\"l\":[3,1,2],\"d\":{\"b\":1,\"a\":[true]}}";

static void render(const struct jinja *jinja, const cJSON *variables, bool is_repeatable) {
    struct buffer first = {0};
    struct buffer second = {0};
    struct error error = {0};
    if (!jinja_render(jinja, variables, &first, &error)) {
        fuzz_check_error(&error);
    } else if (first.length > 0) {
        REQUIRE(fuzz_is_utf8(first.data, first.length));
        if (is_repeatable) {
            REQUIRE(jinja_render(jinja, variables, &second, &error));
            REQUIRE(first.length == second.length);
            REQUIRE(memcmp(first.data, second.data, first.length) == 0);
        }
    }
    buffer_free(&first);
    buffer_free(&second);
}

void fuzz_input(struct text_view input) {
    struct text_view source = fuzz_next_part(&input);
    char *bytes = memory_copy(source.data, source.length, 1);
    struct error error = {0};
    struct jinja *jinja = jinja_compile(bytes, source.length, &error);
    if (jinja == NULL) {
        fuzz_check_error(&error);
    } else {
        struct text_view usual = {USUAL_VARIABLES, strlen(USUAL_VARIABLES)};
        cJSON *variables = fuzz_parse(input.length > 0 ? input : usual);
        if (cJSON_IsObject(variables)) {
            render(jinja, variables, !memmem(bytes, source.length, "strftime", strlen("strftime")));
        }
        cJSON_Delete(variables);
        jinja_free(jinja);
    }
    free(bytes);
}
