#include "server/http/cors.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"

#define WORD_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_."

enum {
    MAX_ASKED_HEADERS_BYTES = 2048
};

static const char ANY[] = "*";
static const char SEPARATORS[] = ", \t\r\n";

static bool is_origin(const char *text) {
    const char *mark = text + strspn(text, WORD_CHARACTERS "+");
    if (mark == text || strncmp(mark, "://", strlen("://")) != 0) {
        return false;
    }
    const char *host = mark + strlen("://");
    return host[0] != '\0' && host[strspn(host, WORD_CHARACTERS ":[]")] == '\0';
}

static void drop_ending(char *text, const char *ending) {
    size_t length = strlen(text);
    if (length > strlen(ending) && strcmp(text + length - strlen(ending), ending) == 0) {
        text[length - strlen(ending)] = '\0';
    }
}

/* Browsers send neither a last slash nor their scheme's own port. */
static void tidy(char *origin) {
    drop_ending(origin, "/");
    if (strncasecmp(origin, "http:", strlen("http:")) == 0) {
        drop_ending(origin, ":80");
    } else if (strncasecmp(origin, "https:", strlen("https:")) == 0) {
        drop_ending(origin, ":443");
    }
}

bool cors_read(struct cors *cors, const char *list, struct error *error) {
    *cors = (struct cors){0};
    if (list == NULL) {
        return true;
    }
    for (list += strspn(list, SEPARATORS); *list != '\0'; list += strspn(list, SEPARATORS)) {
        size_t length = strcspn(list, SEPARATORS);
        char *origin = memory_format("%.*s", (int)length, list);
        cors->origins =
            (char **)memory_resize((void *)cors->origins, cors->count + 1, sizeof(char *));
        cors->origins[cors->count++] = origin;
        tidy(origin);
        if (strcmp(origin, ANY) != 0 && !is_origin(origin)) {
            return error_set(error,
                             "--cors-origins: \"%s\" is neither * nor an origin such as "
                             "https://example.com:8443, with no path or wildcard",
                             origin);
        }
        list += length;
    }
    return cors->count > 0 || error_set(error, "--cors-origins names no origin");
}

void cors_free(struct cors *cors) {
    for (size_t i = 0; i < cors->count; i++) {
        free(cors->origins[i]);
    }
    free((void *)cors->origins);
    *cors = (struct cors){0};
}

/* The value of Access-Control-Allow-Origin, or NULL. */
static const char *allow(const struct cors *cors, const char *origin) {
    for (size_t i = 0; i < cors->count && origin != NULL; i++) {
        if (strcmp(cors->origins[i], ANY) == 0) {
            return ANY;
        }
        if (strcasecmp(cors->origins[i], origin) == 0) {
            return origin;
        }
    }
    return NULL;
}

/* SDKs send headers of their own, and a wildcard would not cover Authorization. So a list of plain
 * names is allowed as it was asked for. */
static void answer_preflight(struct exchange *exchange) {
    const char *asked = http_find_header(exchange, "Access-Control-Request-Headers");
    size_t length = asked != NULL ? strspn(asked, WORD_CHARACTERS ", ") : 0;
    if (length > 0 && length <= MAX_ASKED_HEADERS_BYTES && asked[length] == '\0') {
        http_add_header(exchange, "Access-Control-Allow-Headers", asked);
    }
    http_add_header(exchange, "Access-Control-Allow-Methods", "GET, HEAD, POST");
    http_add_header(exchange, "Access-Control-Max-Age", "600");
    http_reply_empty(exchange);
}

bool cors_screen(const struct cors *cors, struct exchange *exchange, const char *method) {
    if (cors->count == 0) {
        return false;
    }
    bool is_preflight = strcmp(method, "OPTIONS") == 0 &&
                        http_find_header(exchange, "Access-Control-Request-Method") != NULL;
    http_add_header(exchange, "Vary",
                    is_preflight ? "Origin, Access-Control-Request-Headers" : "Origin");
    const char *allowed = allow(cors, http_find_header(exchange, "Origin"));
    if (allowed == NULL) {
        return false;
    }
    http_add_header(exchange, "Access-Control-Allow-Origin", allowed);
    if (is_preflight) {
        answer_preflight(exchange);
    } else {
        http_add_header(exchange, "Access-Control-Expose-Headers", "Retry-After, X-Request-Id");
    }
    return is_preflight;
}
