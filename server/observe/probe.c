#include "server/observe/probe.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

enum {
    TIMEOUT_SECONDS = 4,
    HTTP_OK = 200,
};

static char *ready_url(const char *host, int port) {
    if (strcmp(host, "0.0.0.0") == 0) {
        host = "127.0.0.1";
    } else if (strcmp(host, "::") == 0) {
        host = "::1";
    }
    bool is_ipv6 = strchr(host, ':') != NULL;
    return memory_format(is_ipv6 ? "http://[%s]:%d/ready" : "http://%s:%d/ready", host, port);
}

static size_t keep_reply(const char *bytes, size_t item_bytes, size_t n_items, void *context) {
    struct buffer *reply = context;
    if (reply->length < ERROR_MESSAGE_BYTES) {
        buffer_append(reply, bytes, item_bytes * n_items);
    }
    return item_bytes * n_items;
}

bool probe_is_ready(const char *host, int port, struct error *error) {
    if (port == 0) {
        return error_set(error, "--probe needs the server's port, and --port is 0");
    }
    CURL *curl = curl_easy_init();
    REQUIRE(curl != NULL);
    char *url = ready_url(host, port);
    struct buffer reply = {0};
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, keep_reply);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply);
    CURLcode code = curl_easy_perform(curl);
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    if (code != CURLE_OK) {
        error_set(error, "%s: %s", url, curl_easy_strerror(code));
    } else if (status != HTTP_OK) {
        error_set(error, "%s: status %ld: %s", url, status, reply.length > 0 ? reply.data : "");
    }
    curl_easy_cleanup(curl);
    buffer_free(&reply);
    free(url);
    return code == CURLE_OK && status == HTTP_OK;
}
