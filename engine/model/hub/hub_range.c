/* hub_client_read_start: a GET with Range, into memory. A server that ignores the range is cut off
 * once it has sent enough. */
#include <stdlib.h>
#include <sys/param.h>

#include "base/log.h"
#include "base/memory.h"
#include "engine/model/hub/hub_request.h"

struct range {
    struct hub_client *client;
    const struct hub_file *file;
    size_t n_bytes;
    struct buffer *out;
    bool is_other_body; /* such as a proxy's own page */
};

static size_t on_body(char *bytes, size_t size, size_t count, void *context) {
    struct range *range = context;
    bool is_partial = hub_request_status(range->client) == HTTP_PARTIAL;
    int64_t n_due = is_partial ? (int64_t)range->n_bytes : range->file->n_bytes;
    curl_off_t n_offered = -1;
    curl_easy_getinfo(range->client->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &n_offered);
    if (n_offered >= 0 && n_offered != n_due) {
        range->is_other_body = true;
        return 0;
    }
    size_t n_taken = MIN(size * count, range->n_bytes - range->out->length);
    buffer_append(range->out, bytes, n_taken);
    return n_taken; /* less than all ends the transfer */
}

static bool attempt(struct range *range, struct error *error) {
    struct hub_client *client = range->client;
    const struct hub_file *file = range->file;
    buffer_clear(range->out);
    hub_request_prepare(client, file->commit, file->name);
    char *bounds = memory_format("0-%zu", range->n_bytes - 1);
    curl_easy_setopt(client->curl, CURLOPT_RANGE, bounds);
    free(bounds);
    curl_easy_setopt(client->curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, range);
    client->code = curl_easy_perform(client->curl);
    if (range->out->length == range->n_bytes) {
        return true;
    }
    if (range->is_other_body || client->code == CURLE_OK) {
        return error_set(error,
                         "the reply for the header of %s has the wrong length; check HF_ENDPOINT "
                         "and any proxy",
                         file->name);
    }
    return hub_request_explain_transfer(client, file->name, error);
}

bool hub_client_read_start(struct hub_client *client, const struct hub_file *file, size_t n_bytes,
                           struct buffer *out, struct error *error) {
    struct range range = {.client = client, .file = file, .n_bytes = n_bytes, .out = out};
    buffer_clear(out);
    for (int n_attempts = 1; n_bytes > 0 && !attempt(&range, error); n_attempts++) {
        if (client->code == CURLE_PARTIAL_FILE && n_attempts < HUB_MAX_ATTEMPTS) {
            log_warning("retrying: %s", error->message);
        } else if (!hub_request_wait_to_retry(client, n_attempts, error)) {
            return false;
        }
    }
    return true;
}
