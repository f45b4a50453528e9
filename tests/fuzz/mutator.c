/* Most changes of bytes only break JSON's syntax, so half of all mutations replace a whole value,
 * with an awkward one or with another of the input's own. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/fuzz/harness.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

/* Separated by spaces. */
static const char AWKWARD_VALUES[] =
    "null true false 0 1 2 3 -1 -0.0 0.5 1.0 1e-46 1e-320 1e39 -1e308 17 128 255 256 1025 65536 "
    "16777216 2147483647 2147483648 -2147483648 9007199254740993 9223372036854775807 "
    "-9223372036854775808 18446744073709551615 \"\" \"a\" \"\\u0000\" \"\\n\" \"%s%n\" "
    "\"\\ud83d\\ude00\" \"e\\u0301\" \"\\\"\\\\\" [] [[]] [null] [0] [\"\"] [{}] {} {\"\":null} ";

static struct text_view pick_awkward(unsigned *seed) {
    const char *end = strchr(AWKWARD_VALUES + rand_r(seed) % strlen(AWKWARD_VALUES), ' ');
    const char *start = end;
    while (start > AWKWARD_VALUES && start[-1] != ' ') {
        start--;
    }
    return (struct text_view){start, (size_t)(end - start)};
}

/* Empty if no value starts after the place that is drawn. */
static struct text_view pick_value(struct text_view input, unsigned *seed) {
    const char *end = input.data + input.length;
    for (const char *at = input.data + rand_r(seed) % input.length; at + 1 < end; at++) {
        if (*at != ':' && *at != '[' && *at != ',') {
            continue;
        }
        const char *stop = NULL;
        cJSON *value = cJSON_ParseWithLengthOpts(at + 1, (size_t)(end - at - 1), &stop, false);
        bool is_value = value != NULL && stop < end && *stop != ':';
        cJSON_Delete(value);
        if (is_value) {
            return (struct text_view){at + 1, (size_t)(stop - at - 1)};
        }
    }
    return (struct text_view){end, 0};
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    if (size == 0 || rand_r(&seed) % 2 == 0) {
        return LLVMFuzzerMutate(data, size, max_size);
    }
    struct text_view input = {(const char *)data, size};
    struct text_view old = pick_value(input, &seed);
    struct text_view new = rand_r(&seed) % 3 == 0 ? pick_value(input, &seed) : pick_awkward(&seed);
    if (old.length == 0 || new.length == 0 || size - old.length + new.length > max_size) {
        return LLVMFuzzerMutate(data, size, max_size);
    }
    char *copy = memory_copy(new.data, new.length, 1);
    size_t start = (size_t)(old.data - input.data);
    memmove(data + start + new.length, data + start + old.length, size - start - old.length);
    memcpy(data + start, copy, new.length);
    free(copy);
    return size - old.length + new.length;
}
