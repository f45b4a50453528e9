#include "server/api/ids.h"

#include <stdlib.h>
#include <sys/random.h>

#include "base/error.h"
#include "base/memory.h"

void ids_draw(size_t length, char *id) {
    static const char ALPHABET[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    REQUIRE(getrandom(id, length, 0) == (ssize_t)length);
    for (size_t i = 0; i < length; i++) {
        id[i] = ALPHABET[(unsigned char)id[i] % (sizeof(ALPHABET) - 1)];
    }
    id[length] = '\0';
}

void ids_put(struct json_writer *json, const char *key, const char *prefix, const char *reply_id,
             int index) {
    char *id = memory_format("%s_%s%d", prefix, reply_id, index);
    json_put_string(json, key, id);
    free(id);
}
