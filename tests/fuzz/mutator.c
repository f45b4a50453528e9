/* Most changes of bytes only break JSON's syntax, and never reach what reads the values. So some
 * mutations replace a whole value, with an awkward one or with another of the input's own, and most
 * of the rest are drawn again until the input's JSON still parses. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/fuzz/harness.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

enum {
    MAX_DRAWS = 32,
    ODDS_OF_BREAKING = 8,
};

/* Each ends in a space. */
static const char AWKWARD_VALUES[] =
    "null true false 0 1 2 3 -1 -0.0 0.5 1.0 1e-46 1e-320 1e39 -1e308 17 128 255 256 1025 65536 "
    "16777216 2147483647 2147483648 -2147483648 9007199254740993 9223372036854775807 "
    "-9223372036854775808 18446744073709551615 \"\" \"a\" \"\\u0000\" \"\\n\" \"%s%n\" "
    "\"\\ud83d\\ude00\" \"e\\u0301\" \"\\\"\\\\\" [] [[]] [null] [0] [\"\"] [{}] {} {\"\":null} ";

static struct text_view pick_awkward(unsigned *seed) {
    const char *end;
    do {
        end = AWKWARD_VALUES + rand_r(seed) % strlen(AWKWARD_VALUES);
    } while (*end != ' ');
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

static int count_objects(const uint8_t *data, size_t size) {
    int count = 0;
    for (struct text_view rest = {(const char *)data, size}; rest.length > 0;) {
        struct text_view part = fuzz_next_part(&rest);
        cJSON *value = cJSON_ParseWithLength(part.data, part.length);
        count += cJSON_IsObject(value);
        cJSON_Delete(value);
    }
    return count;
}

static size_t mutate_bytes(uint8_t *data, size_t size, size_t max_size, unsigned *seed) {
    int n_objects = rand_r(seed) % ODDS_OF_BREAKING == 0 ? 0 : count_objects(data, size);
    uint8_t *original = memory_copy(data, size, 1);
    size_t new_size = LLVMFuzzerMutate(data, size, max_size);
    for (int draw = 1;
         draw < MAX_DRAWS && n_objects > 0 && count_objects(data, new_size) < n_objects; draw++) {
        memcpy(data, original, size);
        new_size = LLVMFuzzerMutate(data, size, max_size);
    }
    free(original);
    return new_size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    if (size == 0 || rand_r(&seed) % 2 == 0) {
        return mutate_bytes(data, size, max_size, &seed);
    }
    struct text_view input = {(const char *)data, size};
    struct text_view old = pick_value(input, &seed);
    struct text_view new = rand_r(&seed) % 3 == 0 ? pick_value(input, &seed) : pick_awkward(&seed);
    if (old.length == 0 || new.length == 0 || size - old.length + new.length > max_size) {
        return mutate_bytes(data, size, max_size, &seed);
    }
    char *copy = memory_copy(new.data, new.length, 1);
    size_t start = (size_t)(old.data - input.data);
    memmove(data + start + new.length, data + start + old.length, size - start - old.length);
    memcpy(data + start, copy, new.length);
    free(copy);
    return size - old.length + new.length;
}
