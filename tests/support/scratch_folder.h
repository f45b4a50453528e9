/* A folder of files for one Check test, as a checked fixture. */
#ifndef GANNET_TESTS_SUPPORT_SCRATCH_FOLDER_H
#define GANNET_TESTS_SUPPORT_SCRATCH_FOLDER_H

#include <stddef.h>

void scratch_setup(void);
void scratch_teardown(void);
const char *scratch_folder(void);
/* Makes the folders that `name` passes through. */
void scratch_write(const char *name, const void *bytes, size_t n_bytes);
/* Writes ' as ", which keeps JSON readable in C. */
void scratch_write_text(const char *name, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
