/* Each tests/unit/test_*.c is one program: it defines test_suite, and main.c runs it. */
#ifndef GANNET_TESTS_UNIT_SUITE_H
#define GANNET_TESTS_UNIT_SUITE_H

#include <check.h>

Suite *test_suite(void);

#endif
