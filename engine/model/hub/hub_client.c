#include "engine/model/hub/hub_client.h"

#include <ctype.h>
#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "engine/model/hub/progress.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_ATTEMPTS = 5,
    RECEIVE_BYTES = 512 * 1024,
    HTTP_PARTIAL = 206,
    HTTP_UNAUTHORIZED = 401,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
};

/* The last value of each along a chain of redirects. The Hub describes a large file in the X-Linked
 * pair of its redirect; the ETag at the end of that is the storage's own. */
struct headers {
    char commit[HUB_ID_BYTES];
    char etag[HUB_ID_BYTES];
    char linked_etag[HUB_ID_BYTES];
    char linked_size[HUB_ID_BYTES];
    char error_code[HUB_ID_BYTES];
};

struct hub_client {
    const char *endpoint;
    const char *repository;
    const char *token;
    long patience_seconds;
    const atomic_bool *stop;
    CURL *curl;
    struct headers headers;
    char curl_message[CURL_ERROR_SIZE];
};

struct download {
    struct hub_client *client;
    const struct hub_file *file;
    int descriptor;
    int64_t n_bytes;
    bool has_begun; /* this attempt's body */
    bool is_hopeless;
    struct progress progress;
    struct error *error;
};

bool hub_is_id(const char *text) {
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '-') {
        length++;
    }
    return length > 0 && length < HUB_ID_BYTES && text[length] == '\0';
}

/* Keeps the value if the line has this name, less the quotes and weak mark of an etag. */
static void keep_header(const char *line, size_t length, const char *name, char *out) {
    size_t start = strlen(name);
    if (length < start || strncasecmp(line, name, start) != 0) {
        return;
    }
    const char *quote = memchr(line, '"', length);
    start = quote ? (size_t)(quote - line) : start;
    while (start < length && strchr(" \t\"", line[start])) {
        start++;
    }
    while (length > start && strchr(" \t\r\n\"", line[length - 1])) {
        length--;
    }
    size_t n_kept = length - start < HUB_ID_BYTES ? length - start : 0;
    memcpy(out, line + start, n_kept);
    out[n_kept] = '\0';
}

static size_t on_header(char *line, size_t size, size_t count, void *context) {
    struct headers *headers = context;
    size_t length = size * count;
    keep_header(line, length, "x-repo-commit:", headers->commit);
    keep_header(line, length, "etag:", headers->etag);
    keep_header(line, length, "x-linked-etag:", headers->linked_etag);
    keep_header(line, length, "x-linked-size:", headers->linked_size);
    keep_header(line, length, "x-error-code:", headers->error_code);
    return length;
}

static int on_tick(void *context, curl_off_t to_receive, curl_off_t received, curl_off_t to_send,
                   curl_off_t sent) {
    (void)to_receive;
    (void)received;
    (void)to_send;
    (void)sent;
    const struct hub_client *client = context;
    return atomic_load(client->stop);
}

static void prepare(struct hub_client *client, const char *revision, const char *name) {
    CURL *curl = client->curl;
    curl_easy_reset(curl);
    client->headers = (struct headers){0};
    client->curl_message[0] = '\0';
    char *escaped = curl_easy_escape(curl, name, 0);
    REQUIRE(escaped);
    char *url = memory_format("%s/%s/resolve/%s/%s", client->endpoint, client->repository, revision,
                              escaped);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    free(url);
    curl_free(escaped);
    if (client->token) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, client->token);
    }
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "gannet");
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, client->patience_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, client->patience_seconds);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BYTES);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->curl_message);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &client->headers);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, client);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
}

static long http_status(const struct hub_client *client) {
    long status = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static enum hub_answer explain_refusal(const struct hub_client *client, const char *name,
                                       struct error *error) {
    long status = http_status(client);
    const char *code = client->headers.error_code;
    const char *remedy = client->token ? "check that your token (HF_TOKEN) may read it"
                                       : "set HF_TOKEN to a token that may read it";
    if (strcmp(code, "GatedRepo") == 0) {
        error_set(error, "the model is gated: accept its terms at %s/%s and %s", client->endpoint,
                  client->repository, remedy);
    } else if (status == HTTP_NOT_FOUND && (!code[0] || strcmp(code, "EntryNotFound") == 0)) {
        error_set(error, "%s has no %s for this model; check the model's name", client->endpoint,
                  name);
        return HUB_ABSENT;
    } else if (status == HTTP_UNAUTHORIZED || status == HTTP_FORBIDDEN ||
               status == HTTP_NOT_FOUND) {
        error_set(error,
                  "not a folder, and %s answered HTTP %ld for its %s: check the name, and if "
                  "the model is private, %s",
                  client->endpoint, status, name, remedy);
    } else {
        error_set(error, "%s answered HTTP %ld for %s; try again later", client->endpoint, status,
                  name);
    }
    return HUB_FAILED;
}

static enum hub_answer explain(const struct hub_client *client, CURLcode code, const char *name,
                               struct error *error) {
    if (code == CURLE_HTTP_RETURNED_ERROR) {
        return explain_refusal(client, name, error);
    }
    if (code == CURLE_ABORTED_BY_CALLBACK) {
        error_set(error, "the download of %s was stopped", name);
    } else {
        error_set(error, "cannot download %s from %s: %s", name, client->endpoint,
                  client->curl_message[0] ? client->curl_message : curl_easy_strerror(code));
    }
    return HUB_FAILED;
}

struct hub_client *hub_client_open(const char *endpoint, const char *repository, const char *token,
                                   long patience_seconds, const atomic_bool *stop) {
    REQUIRE(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK);
    struct hub_client *client = memory_new(1, sizeof(*client));
    *client = (struct hub_client){
        .endpoint = endpoint,
        .repository = repository,
        .token = token,
        .patience_seconds = patience_seconds,
        .stop = stop,
        .curl = curl_easy_init(),
    };
    REQUIRE(client->curl);
    return client;
}

void hub_client_close(struct hub_client *client) {
    curl_easy_cleanup(client->curl);
    curl_global_cleanup();
    free(client);
}

enum hub_answer hub_client_describe(struct hub_client *client, const char *revision,
                                    const char *name, struct hub_file *file, struct error *error) {
    prepare(client, revision, name);
    curl_easy_setopt(client->curl, CURLOPT_NOBODY, 1L);
    curl_easy_setopt(client->curl, CURLOPT_TIMEOUT, client->patience_seconds);
    CURLcode code = curl_easy_perform(client->curl);
    const struct headers *headers = &client->headers;
    curl_off_t n_bytes = -1;
    if (headers->linked_size[0]) {
        /* The Hub has said all that is needed, and storage may refuse a HEAD. */
        n_bytes = strtoll(headers->linked_size, NULL, 10);
    } else if (code == CURLE_OK) {
        curl_easy_getinfo(client->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &n_bytes);
    } else {
        return explain(client, code, name, error);
    }
    *file = (struct hub_file){.name = name, .n_bytes = n_bytes};
    memcpy(file->commit, headers->commit, HUB_ID_BYTES);
    memcpy(file->etag, headers->linked_etag[0] ? headers->linked_etag : headers->etag,
           HUB_ID_BYTES);
    if (!hub_is_id(file->commit) || !hub_is_id(file->etag) || n_bytes < 0) {
        error_set(error,
                  "%s gave no usable X-Repo-Commit, ETag and size for %s; check HF_ENDPOINT "
                  "and any proxy",
                  client->endpoint, name);
        return HUB_FAILED;
    }
    return HUB_FOUND;
}

static bool report_write(const struct download *download) {
    return error_set(download->error, "cannot write %s to the cache: %s; HF_HOME moves the cache",
                     download->file->name, strerror(errno));
}

static bool start_over(struct download *download) {
    download->n_bytes = 0;
    return ftruncate(download->descriptor, 0) == 0 || report_write(download);
}

/* A server may ignore the range and send everything. A body of any other length, such as a proxy's
 * own page, is not the file. */
static bool begin_body(struct download *download) {
    bool resumes = http_status(download->client) == HTTP_PARTIAL;
    int64_t n_due = download->file->n_bytes - (resumes ? download->n_bytes : 0);
    curl_off_t n_offered = -1;
    curl_easy_getinfo(download->client->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &n_offered);
    if (n_offered >= 0 && n_offered != n_due) {
        return error_set(download->error,
                         "the download of %s offered %" PRId64 " bytes where %" PRId64
                         " were due; check HF_ENDPOINT and any proxy",
                         download->file->name, (int64_t)n_offered, n_due);
    }
    return resumes || start_over(download);
}

static bool store(struct download *download, const char *bytes, size_t length) {
    if (!download->has_begun && !begin_body(download)) {
        return false;
    }
    download->has_begun = true;
    if ((int64_t)length > download->file->n_bytes - download->n_bytes) {
        error_set(download->error, "%s is longer than the %" PRId64 " bytes that were announced",
                  download->file->name, download->file->n_bytes);
        start_over(download);
        return false;
    }
    while (length > 0) {
        ssize_t n_written = pwrite(download->descriptor, bytes, length, download->n_bytes);
        if (n_written < 0) {
            return report_write(download);
        }
        bytes += n_written;
        length -= (size_t)n_written;
        download->n_bytes += n_written;
    }
    progress_update(&download->progress, download->n_bytes);
    return true;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context) {
    struct download *download = context;
    download->is_hopeless = !store(download, bytes, size * count);
    return download->is_hopeless ? 0 : size * count;
}

static bool attempt(struct download *download) {
    struct hub_client *client = download->client;
    const struct hub_file *file = download->file;
    prepare(client, file->commit, file->name);
    if (download->n_bytes > 0) {
        char *range = memory_format("%" PRId64 "-", download->n_bytes);
        curl_easy_setopt(client->curl, CURLOPT_RANGE, range);
        free(range);
    }
    curl_easy_setopt(client->curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, download);
    download->has_begun = false;
    download->progress = progress_start(file->name, download->n_bytes, file->n_bytes);
    CURLcode code = curl_easy_perform(client->curl);
    progress_end(&download->progress, download->n_bytes);
    if (download->is_hopeless) {
        return false;
    }
    if (code == CURLE_HTTP_RETURNED_ERROR) {
        /* The Hub has just described the file, so neither its name nor the token is at fault. */
        return error_set(download->error,
                         "the download of %s was refused with HTTP %ld; try again later, and "
                         "check any proxy or firewall",
                         file->name, http_status(client));
    }
    if (code != CURLE_OK) {
        explain(client, code, file->name, download->error);
        return false;
    }
    if (download->n_bytes < file->n_bytes) {
        error_set(download->error,
                  "the download of %s ended after %" PRId64 " of %" PRId64 " bytes", file->name,
                  download->n_bytes, file->n_bytes);
        /* Nothing broke, so this short body may be something other than the file's start. */
        download->is_hopeless = true;
        if (download->has_begun) {
            start_over(download);
        }
        return false;
    }
    return true;
}

bool hub_client_download(struct hub_client *client, const struct hub_file *file, int descriptor,
                         struct error *error) {
    struct download download = {
        .client = client, .file = file, .descriptor = descriptor, .error = error};
    download.n_bytes = lseek(descriptor, 0, SEEK_END);
    if (download.n_bytes >= file->n_bytes && !start_over(&download)) {
        return false;
    }
    for (int n_attempts = 1; !attempt(&download); n_attempts++) {
        /* Only a transfer that broke in mid-body is worth another try at once. */
        if (!download.has_begun || download.is_hopeless || download.n_bytes == file->n_bytes ||
            n_attempts == MAX_ATTEMPTS || atomic_load(client->stop)) {
            return false;
        }
        log_warning("%s", error->message);
    }
    return fsync(descriptor) == 0 || report_write(&download);
}
