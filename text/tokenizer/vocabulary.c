#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* FNV-1a: most spellings are a few bytes long. */
static size_t hash(const char *bytes, size_t length) {
    uint64_t state = UINT64_C(0xCBF29CE484222325);
    for (size_t i = 0; i < length; i++) {
        state = (state ^ (uint8_t)bytes[i]) * UINT64_C(0x100000001B3);
    }
    return state ^ (state >> 32);
}

/* The spelling's slot, or the free one where it belongs. */
static uint32_t *find_slot(const struct vocabulary *vocabulary, const char *spelling,
                           size_t length) {
    for (size_t index = hash(spelling, length);; index++) {
        uint32_t *slot = &vocabulary->slots[index & vocabulary->mask];
        if (*slot == 0) {
            return slot;
        }
        const struct vocabulary_entry *entry = &vocabulary->entries[*slot - 1];
        if (entry->length == length &&
            memcmp(vocabulary->spellings.data + entry->offset, spelling, length) == 0) {
            return slot;
        }
    }
}

static bool add_entry(struct vocabulary *vocabulary, const cJSON *member, struct error *error) {
    int id = 0;
    if (!json_int(member, 0, VOCABULARY_MAX_ID, &id, error)) {
        return false;
    }
    size_t offset = vocabulary->spellings.length;
    json_key(member, &vocabulary->spellings);
    size_t length = vocabulary->spellings.length - offset;
    const char *spelling = vocabulary->spellings.data + offset;
    uint32_t *slot = find_slot(vocabulary, spelling, length);
    if (*slot != 0) {
        return error_set(error, "\"%s\" is listed twice", spelling);
    }
    vocabulary->entries[vocabulary->n_entries++] =
        (struct vocabulary_entry){(uint32_t)offset, (uint32_t)length, id};
    *slot = (uint32_t)vocabulary->n_entries;
    return true;
}

bool vocabulary_read(struct vocabulary *vocabulary, const cJSON *vocab, struct error *error) {
    if (!cJSON_IsObject(vocab) || !vocab->child) {
        return error_set(error, "\"vocab\" must be an object that lists tokens");
    }
    size_t n_members = (size_t)cJSON_GetArraySize(vocab);
    size_t n_slots = 1;
    while (n_slots <= 2 * n_members) {
        n_slots *= 2;
    }
    vocabulary->entries = memory_new(n_members, sizeof *vocabulary->entries);
    vocabulary->slots = memory_new(n_slots, sizeof *vocabulary->slots);
    vocabulary->mask = n_slots - 1;
    buffer_append_text(&vocabulary->spellings, "");
    for (const cJSON *member = vocab->child; member; member = member->next) {
        if (!add_entry(vocabulary, member, error)) {
            return error_prefix(error, "vocab");
        }
    }
    return true;
}

void vocabulary_free(struct vocabulary *vocabulary) {
    buffer_free(&vocabulary->spellings);
    free(vocabulary->entries);
    free(vocabulary->slots);
}

int32_t vocabulary_find(const struct vocabulary *vocabulary, const char *spelling, size_t length) {
    uint32_t number = *find_slot(vocabulary, spelling, length);
    return number == 0 ? NO_TOKEN : vocabulary->entries[number - 1].id;
}
