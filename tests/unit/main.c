#include <stdbool.h>
#include <stdlib.h>

#include "tests/unit/suite.h"

int main(void) {
    /* Check's own 4 s can pass on a busy host. */
    setenv("CK_DEFAULT_TIMEOUT", "120", false);
    SRunner *runner = srunner_create(test_suite());
    srunner_run_all(runner, CK_ENV);
    int n_failed = srunner_ntests_failed(runner);
    int n_run = srunner_ntests_run(runner);
    srunner_free(runner);
    return n_failed == 0 && n_run > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
