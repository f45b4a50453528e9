/* An input's parts are a template and, optionally, its variables. What renders must be UTF-8, and
 * the same a second time unless it asks for the clock. Its runs of origins must lie in it, in
 * order. */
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

static void check_origins(const struct rendered *rendered) {
    size_t end = 0;
    for (size_t i = 0; i < rendered->origins.count; i++) {
        struct origin_run run = rendered->origins.at[i];
        REQUIRE(end <= run.start && run.start < run.stop && run.stop <= rendered->text.length);
        end = run.stop;
    }
}

static void render(const struct jinja *jinja, const cJSON *variables, bool is_repeatable) {
    struct rendered first = {0};
    struct rendered second = {0};
    struct render_options options = {0};
    struct error error = {0};
    if (!jinja_render(jinja, variables, options, &first, &error)) {
        fuzz_check_error(&error);
    } else if (first.text.length > 0) {
        REQUIRE(fuzz_is_utf8(first.text.data, first.text.length));
        check_origins(&first);
        if (is_repeatable) {
            REQUIRE(jinja_render(jinja, variables, options, &second, &error));
            REQUIRE(first.text.length == second.text.length);
            REQUIRE(memcmp(first.text.data, second.text.data, first.text.length) == 0);
        }
    }
    rendered_free(&first);
    rendered_free(&second);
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
