#include "server/routes.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/assets.h"
#include "server/fields.h"
#include "server/openai.h"
#include "server/tgi.h"
#include "server/tokenize.h"

enum {
    /* A body this small is read in less time than a trip to a worker and back takes. */
    MAX_INLINE_BODY_BYTES = 2048
};

struct asset {
    const char *text;
    const char *type;
    struct http_header header;
};

/* The page may run what is in it and call this server, and nothing else. */
static const struct asset PAGE = {
    ASSET_PAGE,
    "text/html; charset=utf-8",
    {"Content-Security-Policy",
     "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
     "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
};
static const struct asset OPENAPI = {.text = ASSET_OPENAPI, .type = "application/json"};

/* A GET route has `get` or, if it needs no model, `asset`. A POST route with `post` answers from
 * the body alone, on any thread; one without it generates. */
struct route {
    const char *path;
    bool is_prefix;
    bool is_unknown;
    bool is_slow; /* even on a short body */
    const struct dialect *dialect;
    const struct asset *asset;
    int (*get)(const struct service *service, struct buffer *out);
    bool (*post)(const cJSON *body, const struct served_model *model, struct buffer *out,
                 enum failure *failure, struct error *error);
};

static int get_health(const struct service *service, struct buffer *out) {
    struct engine_status status = engine_status(service->engine);
    if (status.failed || status.stuck) {
        return TGI_GENERATE.write_failure(
            FAILURE_UNAVAILABLE, status.failed ? "the device has failed" : "the engine is stuck",
            out);
    }
    buffer_format(out,
                  "{\"waiting\":%d,\"running\":%d,\"kv_pages\":%d,\"kv_pages_held\":%d,"
                  "\"kv_pages_cached\":%d,\"preemptions\":%" PRIu64 ",\"steps\":%" PRIu64
                  ",\"guesses\":%" PRIu64 ",\"guesses_kept\":%" PRIu64 "}",
                  status.n_waiting, status.n_running, status.n_pages, status.n_pages_held,
                  status.n_pages_cached, status.n_preemptions, status.n_steps, status.n_guesses,
                  status.n_guesses_kept);
    return HTTP_OK;
}

static int get_info(const struct service *service, struct buffer *out) {
    tgi_write_info(&service->model, service->version, out);
    return HTTP_OK;
}

static int get_tokenizer_info(const struct service *service, struct buffer *out) {
    tokenize_write_info(&service->model, out);
    return HTTP_OK;
}

static int get_models(const struct service *service, struct buffer *out) {
    openai_write_models(&service->model, out);
    return HTTP_OK;
}

/* As in a body, any name reaches the one model. */
static int get_model(const struct service *service, struct buffer *out) {
    openai_write_model(&service->model, out);
    return HTTP_OK;
}

/* The first that matches is taken, and the last matches all. */
static const struct route ROUTES[] = {
    {.path = "/generate", .dialect = &TGI_GENERATE},
    {.path = "/generate_stream", .dialect = &TGI_GENERATE_STREAM},
    {.path = "/", .dialect = &TGI_ROOT},
    {.path = "/tokenize", .dialect = &TGI_GENERATE, .post = tokenize_encode, .is_slow = true},
    {.path = "/detokenize", .dialect = &TGI_GENERATE, .post = tokenize_decode},
    {.path = "/tokenizer_info", .dialect = &TGI_GENERATE, .get = get_tokenizer_info},
    {.path = "/info", .dialect = &TGI_GENERATE, .get = get_info},
    {.path = "/health", .dialect = &TGI_GENERATE, .get = get_health},
    {.path = "/ui", .dialect = &TGI_GENERATE, .asset = &PAGE},
    {.path = "/openapi.json", .dialect = &TGI_GENERATE, .asset = &OPENAPI},
    {.path = "/v1/completions", .dialect = &OPENAI_COMPLETIONS},
    {.path = "/v1/chat/completions", .dialect = &OPENAI_CHAT},
    {.path = "/v1/models", .dialect = &OPENAI_CHAT, .get = get_models},
    {.path = "/v1/models/", .is_prefix = true, .dialect = &OPENAI_CHAT, .get = get_model},
    {.path = "/v1/", .is_prefix = true, .is_unknown = true, .dialect = &OPENAI_CHAT},
    {.path = "", .is_prefix = true, .is_unknown = true, .dialect = &TGI_GENERATE},
};

static bool is_get(const struct route *route) {
    return route->get != NULL || route->asset != NULL;
}

static const char *allowed_methods(const struct route *route) {
    return is_get(route) ? "GET, HEAD" : "POST";
}

static void refuse(struct exchange *exchange, const struct route *route, enum failure failure,
                   const char *message) {
    struct http_header header = {0};
    if (failure == FAILURE_WRONG_METHOD) {
        header = (struct http_header){"Allow", allowed_methods(route)};
    } else if (failure == FAILURE_OVERLOADED || failure == FAILURE_UNAVAILABLE) {
        header = (struct http_header){"Retry-After", "1"};
    }
    struct buffer out = {0};
    int status = route->dialect->write_failure(failure, message, &out);
    http_reply(exchange, status, header, &out);
}

/* ---- Bodies ---- */

/* A POST on its way. Reading and preparing it may run on a worker, and so leave the exchange alone.
 */
struct post {
    const struct service *service;
    const struct route *route;
    struct exchange *exchange;
    atomic_bool is_abandoned; /* the client has left, and the exchange with it */
    struct job job;
    struct buffer body;

    bool ok;
    enum failure failure;
    struct error error;
    struct buffer answer; /* of a route with `post` */
    struct order order;   /* of one without */
};

static bool read_object(struct post *post, const cJSON *body) {
    const struct served_model *model = &post->service->model;
    struct order *order = &post->order;
    if (!cJSON_IsObject(body)) {
        return error_set(&post->error, "the body must be a JSON object");
    }
    if (post->route->post != NULL) {
        return post->route->post(body, model, &post->answer, &post->failure, &post->error);
    }
    order->reply = order->dialect->read(body, model, &order->completion, &post->error);
    return order->reply != NULL;
}

static void read_body(void *context) {
    struct post *post = context;
    if (atomic_load(&post->is_abandoned)) {
        return;
    }
    const char *text = post->body.length > 0 ? post->body.data : "";
    cJSON *body = json_parse(text, post->body.length, FIELDS_BODY_LIMITS, &post->error);
    post->failure = body != NULL ? FAILURE_INVALID : FAILURE_BAD_JSON;
    post->ok = body != NULL ? read_object(post, body)
                            : error_prefix(&post->error, "cannot read the body as JSON");
    cJSON_Delete(body);
}

static void prepare_order(void *context) {
    struct post *post = context;
    const struct served_model *model = &post->service->model;
    struct completion *completion = &post->order.completion;
    if (post->order.reply == NULL || atomic_load(&post->is_abandoned)) {
        return;
    }
    if (completion->chat.messages != NULL && !completion_render(completion, model, &post->error)) {
        post->ok = false;
        post->failure = FAILURE_TEMPLATE;
        return;
    }
    post->ok = completion_prepare(completion, model, &post->error);
    post->failure = completion->overflows_context ? FAILURE_CONTEXT : FAILURE_INVALID;
}

static void read_and_prepare(void *context) {
    read_body(context);
    prepare_order(context);
}

static void submit(struct post *post) {
    const struct service *service = post->service;
    enum submit_result result = relay_submit(service->relay, service->engine, &service->model,
                                             &post->order, post->exchange);
    if (result == SUBMIT_ACCEPTED) {
        post->order = (struct order){0};
    } else if (result == SUBMIT_QUEUE_FULL) {
        refuse(post->exchange, post->route, FAILURE_OVERLOADED,
               "the queue is full; try again shortly");
    } else {
        refuse(post->exchange, post->route, FAILURE_GENERATION, "the device has failed");
    }
}

static void answer_post(struct post *post) {
    if (!post->ok) {
        refuse(post->exchange, post->route, post->failure, post->error.message);
    } else if (post->route->post != NULL) {
        http_reply(post->exchange, HTTP_OK, (struct http_header){0}, &post->answer);
    } else {
        submit(post);
    }
}

static void finish_post(void *context) {
    struct post *post = context;
    if (!atomic_load(&post->is_abandoned)) {
        answer_post(post);
    }
    buffer_free(&post->body);
    buffer_free(&post->answer);
    order_free(&post->order);
    free(post);
}

static void abandon_post(void *context) {
    struct post *post = context;
    atomic_store(&post->is_abandoned, true);
}

static void hand_to_worker(struct post *post, void (*work)(void *context)) {
    post->job = (struct job){.work = work, .done = {.run = finish_post, .context = post}};
    http_on_gone(post->exchange, abandon_post, post);
    workers_run(post->service->workers, &post->job);
}

static void start_post(const struct service *service, const struct route *route,
                       struct exchange *exchange, struct buffer *body) {
    struct post *post = memory_new(1, sizeof(*post));
    post->service = service;
    post->route = route;
    post->exchange = exchange;
    post->body = *body;
    *body = (struct buffer){0};
    post->order = (struct order){.dialect = route->dialect, .completion = completion_new()};
    if (route->is_slow || post->body.length > MAX_INLINE_BODY_BYTES) {
        hand_to_worker(post, read_and_prepare);
        return;
    }
    read_body(post);
    if (post->ok && completion_is_slow(&post->order.completion)) {
        hand_to_worker(post, prepare_order);
        return;
    }
    prepare_order(post);
    finish_post(post);
}

/* ---- Dispatch ---- */

static bool matches(const struct route *route, const char *path) {
    return route->is_prefix ? strncmp(route->path, path, strlen(route->path)) == 0
                            : strcmp(route->path, path) == 0;
}

static const struct route *find_route(const char *path) {
    const struct route *route = ROUTES;
    while (!matches(route, path)) {
        route++;
    }
    return route;
}

static bool allows(const struct route *route, const char *method) {
    if (is_get(route)) {
        return strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
    }
    return strcmp(method, "POST") == 0;
}

static bool admit(const struct service *service, const struct route *route,
                  const struct http_request *request, enum failure *failure, struct error *error) {
    if (route->is_unknown) {
        *failure = FAILURE_NOT_FOUND;
        return error_set(error, "there is no route %s", request->path);
    }
    if (!allows(route, request->method)) {
        *failure = FAILURE_WRONG_METHOD;
        return error_set(error, "%s takes %s, not %s", route->path, allowed_methods(route),
                         request->method);
    }
    if (request->is_too_large) {
        *failure = FAILURE_TOO_LARGE;
        return error_set(error, "the body is larger than the limit of %zu bytes",
                         service->max_body_bytes);
    }
    *failure = FAILURE_UNAVAILABLE;
    if (service->is_draining) {
        return error_set(error, "the server is shutting down");
    }
    return service->engine != NULL || route->asset != NULL ||
           error_set(error, "the model is still loading");
}

void routes_handle(void *context, struct exchange *exchange, const struct http_request *request) {
    const struct service *service = context;
    const struct route *route = find_route(request->path);
    enum failure failure;
    struct error error;
    if (!admit(service, route, request, &failure, &error)) {
        refuse(exchange, route, failure, error.message);
    } else if (route->asset != NULL) {
        http_reply_asset(exchange, route->asset->type, route->asset->header, route->asset->text);
    } else if (route->get != NULL) {
        struct buffer out = {0};
        int status = route->get(service, &out);
        http_reply(exchange, status, (struct http_header){0}, &out);
    } else {
        start_post(service, route, exchange, request->body);
    }
}
