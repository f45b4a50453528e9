#include "server/http/cors.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"

#define WORD_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_."

enum {
    MAX_ASKED_HEADERS_BYTES = 2048,
    NAME_BYTES = 256,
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

/* ---- Refusing other sites ---- */

/* A host's name or address, without brackets or a final dot; empty if it cannot be one. */
struct name {
    char text[NAME_BYTES];
};

static struct name name_of_host(const char *host) {
    bool is_ipv6 = host[0] == '[';
    host += is_ipv6;
    size_t length = strcspn(host, is_ipv6 ? "]" : ":");
    length -= length > 0 && host[length - 1] == '.';
    struct name name = {{0}};
    memcpy(name.text, host, length < NAME_BYTES ? length : 0);
    return name;
}

static struct name name_of_origin(const char *origin) {
    return name_of_host(is_origin(origin) ? strstr(origin, "://") + strlen("://") : "");
}

static bool is_under(const char *name, const char *domain) {
    size_t start = strlen(name) - strlen(domain);
    return strlen(name) > strlen(domain) && name[start - 1] == '.' &&
           strcasecmp(name + start, domain) == 0;
}

static bool is_loopback(const char *name) {
    struct in_addr address;
    return strcasecmp(name, "localhost") == 0 || is_under(name, "localhost") ||
           strcmp(name, "::1") == 0 ||
           (inet_pton(AF_INET, name, &address) == 1 &&
            ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET);
}

/* An address, or a name that nobody can register, so that no stranger's DNS answers for it. */
static bool is_private(const char *name) {
    static const char *const DOMAINS[] = {"localhost", "localdomain", "local", "internal",
                                          "home.arpa"};
    for (size_t i = 0; i < COUNT_OF(DOMAINS); i++) {
        if (is_under(name, DOMAINS[i])) {
            return true;
        }
    }
    struct in6_addr address;
    return (name[0] != '\0' && strchr(name, '.') == NULL) ||
           inet_pton(AF_INET, name, &address) == 1 || inet_pton(AF_INET6, name, &address) == 1;
}

static bool is_own(const struct cors *cors, const char *listen_host, const char *name) {
    for (size_t i = 0; i < cors->count; i++) {
        const char *origin = cors->origins[i];
        if (strcmp(origin, ANY) == 0 || strcasecmp(name_of_origin(origin).text, name) == 0) {
            return true;
        }
    }
    return is_private(name) || strcasecmp(name, listen_host) == 0;
}

/* A proxy that rewrites Host hides that a page is the server's own, but the browser still says so.
 */
static bool is_same_site(const struct exchange *exchange, const char *page, const char *host) {
    const char *site = http_find_header(exchange, "Sec-Fetch-Site");
    return strcasecmp(page, host) == 0 || (site != NULL && strcmp(site, "same-origin") == 0);
}

bool cors_admit(const struct cors *cors, const char *listen_host, bool listens_on_loopback,
                const struct exchange *exchange, struct error *error) {
    const char *origin = http_find_header(exchange, "Origin");
    if (allow(cors, origin) != NULL) {
        return true;
    }
    const char *host = http_find_header(exchange, "Host");
    struct name server = name_of_host(host != NULL && host[0] != '\0' ? host : "localhost");
    bool is_own_host = is_own(cors, listen_host, server.text);
    if (origin != NULL) {
        struct name page = name_of_origin(origin);
        if (!is_loopback(page.text) &&
            !(is_own_host && is_same_site(exchange, page.text, server.text))) {
            return error_set(error,
                             "a page of \"%.256s\" may not call a server that has no API key; "
                             "set a key, or list that origin in --cors-origins",
                             origin);
        }
    }
    return is_own_host || !listens_on_loopback ||
           error_set(error,
                     "a server on loopback that has no API key does not answer to the Host \"%s\"; "
                     "set a key, or list an origin with that name in --cors-origins",
                     server.text);
}
