#include "tests/fuzz/harness.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/memory.h"

enum {
    /* Instrumented code is some twenty times slower than the server's. */
    MAX_INPUT_SECONDS = 30
};

static const char SEPARATOR[] = "\n%%\n";

static char *folder;
static timer_t input_timer;

/* ---- libFuzzer's calls. Its own limits are in wall time, which a busy machine would distort. */

static timer_t new_timer(int signal_number) {
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal_number};
    timer_t timer;
    REQUIRE(timer_create(CLOCK_PROCESS_CPUTIME_ID, &event, &timer) == 0);
    return timer;
}

/* Zero seconds stop it. */
static void set_timer(timer_t timer, long seconds) {
    REQUIRE(timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_sec = seconds}, NULL) == 0);
}

static void remove_folder(void) {
    DIR *entries = opendir(folder);
    REQUIRE(entries != NULL);
    for (struct dirent *entry; (entry = readdir(entries)) != NULL;) {
        unlinkat(dirfd(entries), entry->d_name, 0);
    }
    closedir(entries);
    rmdir(folder);
}

static void start(void) {
    const char *parent = getenv("TMPDIR");
    folder = memory_format("%s/gannet-fuzz-XXXXXX", parent != NULL ? parent : P_tmpdir);
    REQUIRE(mkdtemp(folder) != NULL && atexit(remove_folder) == 0);
    input_timer = new_timer(SIGABRT);
    /* At this signal libFuzzer prints its figures and exits with 0. */
    const char *seconds = getenv("FUZZ_SECONDS");
    set_timer(new_timer(SIGUSR1), seconds != NULL ? strtol(seconds, NULL, 10) : 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (folder == NULL) {
        start();
    }
    set_timer(input_timer, MAX_INPUT_SECONDS);
    fuzz_input((struct text_view){(const char *)data, size});
    set_timer(input_timer, 0);
    return 0;
}

/* ---- Inputs ---- */

struct text_view fuzz_next_part(struct text_view *rest) {
    const char *end = memmem(rest->data, rest->length, SEPARATOR, strlen(SEPARATOR));
    struct text_view part = {rest->data, end != NULL ? (size_t)(end - rest->data) : rest->length};
    size_t n_taken = part.length + (end != NULL ? strlen(SEPARATOR) : 0);
    *rest = (struct text_view){rest->data + n_taken, rest->length - n_taken};
    return part;
}

unsigned fuzz_seed(struct text_view input) {
    unsigned seed = 0;
    for (size_t i = 0; i < input.length; i++) {
        seed = 31 * seed + (unsigned char)input.data[i];
    }
    return seed;
}

const char *fuzz_folder(void) {
    return folder;
}

void fuzz_write_file(const char *name, struct text_view contents) {
    char *path = memory_format("%s/%s", folder, name);
    unlink(path);
    if (contents.length > 0) {
        FILE *file = fopen(path, "wb");
        REQUIRE(file != NULL);
        REQUIRE(fwrite(contents.data, 1, contents.length, file) == contents.length);
        REQUIRE(fclose(file) == 0);
    }
    free(path);
}

/* ---- Checks ---- */

bool fuzz_is_utf8(const char *text, size_t n_bytes) {
    for (size_t at = 0; at < n_bytes;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)text + at,
                                                   (utf8proc_ssize_t)(n_bytes - at), &character);
        if (length < 0) {
            return false;
        }
        at += (size_t)length;
    }
    return true;
}

cJSON *fuzz_parse(struct text_view text) {
    struct json_limits limits = {.max_depth = CJSON_NESTING_LIMIT - 1, .max_values = SIZE_MAX};
    struct error error = {0};
    cJSON *json = json_parse(text.data, text.length, limits, &error);
    if (json == NULL) {
        fuzz_check_error(&error);
    }
    return json;
}

/* Each of the two parsers checks the other. */
void fuzz_check_json(const char *text, size_t n_bytes) {
    cJSON *ours = fuzz_parse((struct text_view){text, n_bytes});
    cJSON *theirs = cJSON_ParseWithLength(text, n_bytes);
    if (ours == NULL || theirs == NULL) {
        printf("not JSON: %.*s\n", (int)n_bytes, text);
        (void)fflush(stdout);
    }
    REQUIRE(ours != NULL && theirs != NULL && fuzz_is_utf8(text, n_bytes));
    cJSON_Delete(ours);
    cJSON_Delete(theirs);
}

void fuzz_check_error(const struct error *error) {
    size_t length = strnlen(error->message, sizeof(error->message));
    REQUIRE(length > 0 && length < sizeof(error->message));
    REQUIRE(fuzz_is_utf8(error->message, length) && strpbrk(error->message, "\r\n") == NULL);
}
