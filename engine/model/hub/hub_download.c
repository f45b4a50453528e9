/* hub_client_download: a GET that resumes with Range, and is checked by size and SHA-256. */
#include <errno.h>
#include <inttypes.h>
#include <nettle/base16.h>
#include <nettle/sha2.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "engine/model/hub/hub_request.h"
#include "engine/model/hub/progress.h"

struct download {
    struct hub_client *client;
    const struct hub_file *file;
    int descriptor;
    int64_t n_bytes;
    struct sha256_ctx hash; /* of the first `n_bytes` */
    bool has_begun;         /* this attempt's body */
    bool is_hopeless;
    struct progress progress;
    struct error *error;
};

static bool report_write(const struct download *download) {
    return error_set(download->error, "cannot write %s to the cache: %s; HF_HOME moves the cache",
                     download->file->name, strerror(errno));
}

static bool start_over(struct download *download) {
    download->n_bytes = 0;
    sha256_init(&download->hash);
    return ftruncate(download->descriptor, 0) == 0 || report_write(download);
}

/* A server may ignore the range and send everything. A body of any other length, such as a proxy's
 * own page, is not the file. */
static bool begin_body(struct download *download) {
    bool resumes = hub_request_status(download->client) == HTTP_PARTIAL;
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
        sha256_update(&download->hash, (size_t)n_written, (const uint8_t *)bytes);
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
    hub_request_prepare(client, file->commit, file->name);
    if (download->n_bytes > 0) {
        char *range = memory_format("%" PRId64 "-", download->n_bytes);
        curl_easy_setopt(client->curl, CURLOPT_RANGE, range);
        free(range);
    }
    curl_easy_setopt(client->curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, download);
    download->has_begun = false;
    download->progress = progress_start(file->name, download->n_bytes, file->n_bytes);
    client->code = curl_easy_perform(client->curl);
    progress_end(&download->progress, download->n_bytes);
    if (download->is_hopeless) {
        return false;
    }
    if (client->code != CURLE_OK) {
        return hub_request_explain_transfer(client, file->name, download->error);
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

/* Hashes what an earlier start left in the file. */
static bool resume(struct download *download) {
    uint8_t *bytes = memory_resize(NULL, HUB_RECEIVE_BYTES, 1);
    const atomic_bool *stop = download->client->stop;
    ssize_t n_read = 1;
    sha256_init(&download->hash);
    while (n_read > 0 && !atomic_load(stop)) {
        n_read = pread(download->descriptor, bytes, HUB_RECEIVE_BYTES, download->n_bytes);
        if (n_read > 0) {
            sha256_update(&download->hash, (size_t)n_read, bytes);
            download->n_bytes += n_read;
        }
    }
    free(bytes);
    if (n_read > 0) {
        return error_set(download->error, "the download of %s was stopped", download->file->name);
    }
    return (n_read == 0 && download->n_bytes < download->file->n_bytes) || start_over(download);
}

static bool check_hash(struct download *download) {
    const struct hub_file *file = download->file;
    uint8_t digest[SHA256_DIGEST_SIZE];
    char hex[SHA256_HEX_DIGITS];
    sha256_digest(&download->hash, sizeof digest, digest);
    base16_encode_update(hex, sizeof digest, digest);
    if (!file->has_sha256 || memcmp(hex, file->etag, sizeof hex) == 0) {
        return true;
    }
    start_over(download);
    return error_set(download->error,
                     "the download of %s does not have the SHA-256 that was announced, and was "
                     "discarded; try again, and check HF_ENDPOINT and any proxy",
                     file->name);
}

bool hub_client_download(struct hub_client *client, const struct hub_file *file, int descriptor,
                         struct error *error) {
    struct download download = {
        .client = client, .file = file, .descriptor = descriptor, .error = error};
    if (!resume(&download)) {
        return false;
    }
    for (int n_attempts = 1; !attempt(&download); n_attempts++) {
        if (download.is_hopeless || download.n_bytes == file->n_bytes ||
            n_attempts == HUB_MAX_ATTEMPTS || atomic_load(client->stop)) {
            return false;
        }
        if (download.has_begun) {
            log_warning("resuming: %s", error->message);
        } else if (!hub_request_wait_to_retry(client, n_attempts, error)) {
            return false;
        }
    }
    return check_hash(&download) && (fsync(descriptor) == 0 || report_write(&download));
}
