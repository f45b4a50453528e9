#include "server/http/keys.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"

enum {
    MAX_KEYS = 256,
    MAX_FILE_BYTES = 1 << 20,
};

static const char BLANKS[] = " \t\r\n";
static const char BYTE_ORDER_MARK[] = "\xEF\xBB\xBF";
static const char SCHEME[] = "Bearer ";

/* Returns the length without the blanks around the text, and moves its start past them. */
static size_t trim(const char **text, size_t length) {
    while (length > 0 && strchr(BLANKS, **text) != NULL) {
        ++*text;
        length--;
    }
    while (length > 0 && strchr(BLANKS, (*text)[length - 1]) != NULL) {
        length--;
    }
    return length;
}

static bool add_key(struct keys *keys, const char *key, size_t length, struct error *error) {
    if (length == 0 || length > KEYS_MAX_KEY_BYTES) {
        return error_set(error, "a key must have from 1 to %d characters", KEYS_MAX_KEY_BYTES);
    }
    for (size_t i = 0; i < length; i++) {
        if (key[i] <= ' ' || key[i] > '~' || key[i] == '"') {
            return error_set(error, "a key must be ASCII, with no space or double quote");
        }
    }
    if (keys->count == MAX_KEYS) {
        return error_set(error, "there may be at most %d keys", MAX_KEYS);
    }
    keys->padded = memory_resize(keys->padded, keys->count + 1, KEYS_MAX_KEY_BYTES);
    char *padded = keys->padded[keys->count++];
    memset(padded, 0, KEYS_MAX_KEY_BYTES);
    memcpy(padded, key, length);
    return true;
}

static bool add_lines(struct keys *keys, const char *text, struct error *error) {
    size_t n_before = keys->count;
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0) {
        text += strlen(BYTE_ORDER_MARK);
    }
    for (int number = 1; *text != '\0'; number++) {
        const char *key = text;
        text += strcspn(text, "\r\n");
        size_t length = trim(&key, (size_t)(text - key));
        if (length > 0 && key[0] != '#' && !add_key(keys, key, length, error)) {
            return error_prefix(error, "line %d", number);
        }
        text += *text == '\r';
        text += *text == '\n';
    }
    return keys->count > n_before || error_set(error, "it holds no key");
}

static bool add_file(struct keys *keys, const char *path, struct error *error) {
    FILE *file = fopen(path, "rbe");
    if (file == NULL) {
        return error_set(error, "%s", strerror(errno));
    }
    char *text = memory_new(MAX_FILE_BYTES + 2, 1);
    size_t length = fread(text, 1, MAX_FILE_BYTES + 1, file);
    bool ok = false;
    if (ferror(file)) {
        error_set(error, "%s", strerror(errno));
    } else if (length > MAX_FILE_BYTES) {
        error_set(error, "it is larger than %d bytes", MAX_FILE_BYTES);
    } else if (strlen(text) < length) {
        error_set(error, "it holds a zero byte, as UTF-16 does; save it as UTF-8");
    } else {
        ok = add_lines(keys, text, error);
    }
    free(text);
    (void)fclose(file);
    return ok;
}

bool keys_add(struct keys *keys, const char *key, struct error *error) {
    size_t length = trim(&key, strlen(key));
    return add_key(keys, key, length, error) || error_prefix(error, "--api-key");
}

bool keys_read(struct keys *keys, const char *key, const char *path, struct error *error) {
    *keys = (struct keys){0};
    if (key != NULL && !keys_add(keys, key, error)) {
        return false;
    }
    /* The path is left out, as it may be a key given to the wrong option. */
    return path == NULL || add_file(keys, path, error) || error_prefix(error, "--api-key-file");
}

void keys_free(struct keys *keys) {
    free(keys->padded);
    *keys = (struct keys){0};
}

/* Volatile, so that the compiler makes no early exit. */
static bool are_equal(const volatile char *left, const char *right) {
    unsigned difference = 0;
    for (size_t i = 0; i < KEYS_MAX_KEY_BYTES; i++) {
        difference |= (unsigned char)(left[i] ^ right[i]);
    }
    return difference == 0;
}

bool keys_admit(const struct keys *keys, const char *authorization, int *number,
                struct error *error) {
    *number = 0;
    if (keys->count == 0) {
        return true;
    }
    if (authorization == NULL || strncasecmp(authorization, SCHEME, strlen(SCHEME)) != 0) {
        return error_set(error, "this server needs an API key, in the header "
                                "\"Authorization: Bearer KEY\"");
    }
    return keys_admit_bare(keys, authorization + strlen(SCHEME), number, error);
}

bool keys_admit_bare(const struct keys *keys, const char *key, int *number, struct error *error) {
    *number = 0;
    size_t length = trim(&key, strlen(key));
    char padded[KEYS_MAX_KEY_BYTES] = {0};
    memcpy(padded, key, length <= sizeof(padded) ? length : 0);
    for (size_t i = 0; i < keys->count; i++) {
        *number = are_equal(keys->padded[i], padded) ? (int)i + 1 : *number;
    }
    return *number > 0 || error_set(error, "the API key is not valid");
}
