/* The language itself is compared with jinja2, in tests/text/test_jinja.py. */
#include <string.h>

#include "tests/unit/suite.h"
#include "text/jinja/jinja.h"

START_TEST(test_a_flag_cancels_rendering) {
    static const char SOURCE[] = "{% for i in range(3) %}{{ i }}{% endfor %}";
    struct error error;
    struct jinja *jinja = jinja_compile(SOURCE, strlen(SOURCE), &error);
    cJSON *variables = cJSON_CreateObject();
    atomic_bool cancel = false;
    struct render_options options = {.cancel = &cancel};
    struct rendered out = {0};
    ck_assert(jinja_render(jinja, variables, options, &out, &error));
    ck_assert_str_eq(out.text.data, "012");
    rendered_free(&out);
    cancel = true;
    ck_assert(!jinja_render(jinja, variables, options, &out, &error));
    ck_assert_ptr_nonnull(strstr(error.message, "cancelled"));
    cJSON_Delete(variables);
    jinja_free(jinja);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("jinja");
    TCase *cases = tcase_create("all");
    tcase_add_test(cases, test_a_flag_cancels_rendering);
    suite_add_tcase(suite, cases);
    return suite;
}
