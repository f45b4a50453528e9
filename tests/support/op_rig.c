#include "tests/support/op_rig.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "kernels/cpu/cpu.h"
#include "kernels/random.h"

enum {
    GUARD_BYTES = 4096,
    /* NaN in no type, unlike POISON, so that a stray copy of poison shows too. */
    GUARD = 0x5a,
    MAX_PRINTED_FAILURES = 8,
    TIMEOUT_SECONDS = 600,
};

struct rig_block {
    char *data;
    size_t n_bytes;
    bool is_guarded; /* device memory if so, the host's if not */
    struct rig_block *next;
};

struct target {
    const struct routines *routines; /* NULL for the GPU */
    enum dtype type;
    int n_threads;
};

struct session {
    void (*run)(struct rig *rig, const void *test_case);
    int n_run;
    int n_failed;
    char first_failed[200];
};

static bool variable_is(const char *name, const char *value) {
    const char *found = getenv(name);
    return found && strcmp(found, value) == 0;
}

void rig_stage(struct rig *rig, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rig->stage, sizeof rig->stage, format, arguments);
    va_end(arguments);
    if (variable_is("TEST_VERBOSE", "1")) {
        fprintf(stderr, "%s: %s\n", rig->label, rig->stage);
    }
}

void rig_fail(struct rig *rig, const char *format, ...) {
    if (rig->n_failures++ >= MAX_PRINTED_FAILURES) {
        return;
    }
    fprintf(stderr, "FAILED %s: %s: ", rig->label, rig->stage);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}

static bool note(struct rig *rig, bool succeeded, const struct error *error) {
    if (!succeeded) {
        rig_fail(rig, "%s", error->message);
    }
    return succeeded;
}

bool rig_reserve(struct rig *rig, const struct workload *workload) {
    struct error error;
    return note(rig, rig->device->calls->reserve(rig->device, workload, &error), &error);
}

bool rig_load(struct rig *rig, struct weight *const *weights, int n_weights) {
    struct error error;
    return note(rig, rig->device->calls->load(rig->device, weights, n_weights, &error), &error);
}

bool rig_wait(struct rig *rig) {
    struct error error;
    rig->device->calls->event_mark(rig->device, 0);
    return note(rig, rig->device->calls->event_wait(rig->device, 0, &error), &error);
}

static uint64_t next_bits(struct rig *rig) {
    rig->random_state += 0x9e3779b97f4a7c15ULL;
    return random_mix64(rig->random_state);
}

int rig_below(struct rig *rig, int bound) {
    return (int)(next_bits(rig) % bound);
}

float rig_normal(struct rig *rig) {
    uint64_t bits = next_bits(rig);
    int sum = (int16_t)bits + (int16_t)(bits >> 16) + (int16_t)(bits >> 32) + (int16_t)(bits >> 48);
    return (float)sum * (sqrtf(3) / 65536);
}

float *rig_values(struct rig *rig, size_t count, float mean, float deviation, enum dtype type) {
    float *values = rig_host(rig, count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        values[i] = mean + deviation * rig_normal(rig);
    }
    void *narrow = memory_resize(NULL, count, dtype_bytes(type));
    dtype_convert(narrow, type, values, DTYPE_F32, count);
    dtype_convert(values, DTYPE_F32, narrow, type, count);
    free(narrow);
    return values;
}

static void *keep(struct rig *rig, void *data, size_t n_bytes, bool is_guarded) {
    struct rig_block block = {data, n_bytes, is_guarded, rig->blocks};
    rig->blocks = memory_copy(&block, 1, sizeof block);
    return data;
}

void *rig_host(struct rig *rig, size_t count, size_t item_bytes) {
    return keep(rig, memory_new(count, item_bytes), count * item_bytes, false);
}

void rig_copy(struct rig *rig, void *to, const void *from, size_t n_bytes) {
    rig->device->calls->copy(rig->device, to, from, n_bytes);
    rig_wait(rig);
}

static void fill(struct rig *rig, void *to, int byte, size_t n_bytes) {
    void *bytes = memset(memory_resize(NULL, n_bytes, 1), byte, n_bytes);
    rig_copy(rig, to, bytes, n_bytes);
    free(bytes);
}

void rig_poison(struct rig *rig, void *to, size_t n_bytes) {
    fill(rig, to, POISON, n_bytes);
}

void *rig_untouched(struct rig *rig, size_t n_bytes) {
    struct error error;
    char *start = rig->device->calls->allocate(rig->device, n_bytes + 2 * GUARD_BYTES, &error);
    if (!start) {
        ck_abort_msg("%s: %s: %s", rig->label, rig->stage, error.message);
    }
    fill(rig, start, GUARD, GUARD_BYTES);
    fill(rig, start + GUARD_BYTES + n_bytes, GUARD, GUARD_BYTES);
    return keep(rig, start + GUARD_BYTES, n_bytes, true);
}

void *rig_upload(struct rig *rig, const void *from, size_t n_bytes) {
    void *data = rig_untouched(rig, n_bytes);
    rig_copy(rig, data, from, n_bytes);
    return data;
}

void *rig_rows(struct rig *rig, int n_rows, size_t width, enum dtype type) {
    size_t n_bytes = n_rows * width * dtype_bytes(type);
    void *data = rig_untouched(rig, n_bytes);
    rig_poison(rig, data, n_bytes);
    return data;
}

void *rig_inputs(struct rig *rig, int n_rows, size_t width) {
    return rig_rows(rig, round_up(n_rows, ROW_ALIGNMENT), width, rig->device->activation_type);
}

void *rig_pinned(struct rig *rig, size_t n_bytes) {
    struct error error;
    void *data = rig->device->calls->allocate_pinned(rig->device, n_bytes, &error);
    if (!data) {
        ck_abort_msg("%s: %s: %s", rig->label, rig->stage, error.message);
    }
    return data;
}

void rig_write(struct rig *rig, void *to, enum dtype type, const float *from, size_t count) {
    void *narrow = memory_resize(NULL, count, dtype_bytes(type));
    dtype_convert(narrow, type, from, DTYPE_F32, count);
    rig_copy(rig, to, narrow, count * dtype_bytes(type));
    free(narrow);
}

float *rig_read(struct rig *rig, const void *from, enum dtype type, size_t count) {
    void *narrow = memory_new(count, dtype_bytes(type));
    float *values = rig_host(rig, count, sizeof *values);
    rig_copy(rig, narrow, from, count * dtype_bytes(type));
    dtype_convert(values, DTYPE_F32, narrow, type, count);
    free(narrow);
    return values;
}

double rig_roundoff(enum dtype type) {
    static const double ROUNDOFFS[] = {
        [DTYPE_F32] = 0x1p-20, [DTYPE_F16] = 0x1p-11, [DTYPE_BF16] = 0x1p-8};
    return ROUNDOFFS[type];
}

static void check_guard(struct rig *rig, const struct rig_block *block, ptrdiff_t offset) {
    unsigned char guard[GUARD_BYTES] = {0};
    rig_copy(rig, guard, block->data + offset, GUARD_BYTES);
    for (int i = 0; i < GUARD_BYTES; i++) {
        if (guard[i] != GUARD) {
            rig_fail(rig, "byte %td of a buffer of %zu was overwritten", offset + i,
                     block->n_bytes);
            return;
        }
    }
}

static void finish(struct rig *rig) {
    rig_stage(rig, "guard bytes");
    bool is_alive = rig_wait(rig);
    for (const struct rig_block *block = rig->blocks; is_alive && block; block = block->next) {
        if (block->is_guarded) {
            check_guard(rig, block, -GUARD_BYTES);
            check_guard(rig, block, (ptrdiff_t)block->n_bytes);
        }
    }
    rig->device->calls->close(rig->device);
    while (rig->blocks) {
        struct rig_block *block = rig->blocks;
        rig->blocks = block->next;
        if (!block->is_guarded) {
            free(block->data);
        }
        free(block);
    }
}

/* Returns the digest. A `wanted_digest` of 0 accepts any. */
static uint64_t run_on(struct session *session, const struct op_case *test_case,
                       struct target target, uint64_t wanted_digest) {
    struct rig rig = {0};
    snprintf(rig.label, sizeof rig.label, "%s [%s %s]", test_case->name,
             target.routines ? target.routines->name : "cuda", dtype_name(target.type));
    const char *chosen = getenv("TEST_CASE");
    if (chosen && !strstr(rig.label, chosen)) {
        return 0;
    }
    rig_stage(&rig, "setting up");
    for (const char *letter = test_case->name; *letter; letter++) {
        rig.random_state = random_mix64(rig.random_state + (unsigned char)*letter);
    }
    struct error error;
    bool gpu_present = false;
    bool has_fp8_cache = test_case->flags & CASE_FP8_CACHE;
    rig.device =
        target.routines
            ? cpu_open_with(target.routines, target.n_threads, target.type, &error)
            : cuda_open(target.n_threads, target.type, has_fp8_cache, &gpu_present, &error);
    if (note(&rig, rig.device != NULL, &error)) {
        session->run(&rig, test_case);
        finish(&rig);
    }
    if (wanted_digest != 0 && rig.digest != wanted_digest) {
        rig_stage(&rig, "%d threads", target.n_threads);
        rig_fail(&rig, "the results differ from those of one thread, or of AVX2");
    }
    session->n_run++;
    if (rig.n_failures > 0 && session->n_failed++ == 0) {
        memcpy(session->first_failed, rig.label, sizeof rig.label);
    }
    return rig.digest;
}

/* The cases take turns with the KV types, except that a quick one has them all.
 * The digest, wanted and returned, is that of the last type. */
static uint64_t run_on_cpu(struct session *session, const struct op_case *test_case,
                           const struct routines *routines, size_t turn, uint64_t wanted_digest) {
    static const enum dtype PLAIN_TYPES[] = {DTYPE_F32, DTYPE_F16, DTYPE_BF16};
    static const enum dtype FP8_TYPE = DTYPE_F8;
    const enum dtype *types = test_case->flags & CASE_FP8_CACHE ? &FP8_TYPE : PLAIN_TYPES;
    size_t n_types = types == PLAIN_TYPES ? COUNT_OF(PLAIN_TYPES) : 1;
    struct target target = {routines, types[turn % n_types], 2};
    if (!(test_case->flags & CASE_QUICK)) {
        return run_on(session, test_case, target, wanted_digest);
    }
    uint64_t digest = 0;
    target.n_threads = 1;
    for (size_t i = 0; i < n_types; i++) {
        target.type = types[i];
        digest = run_on(session, test_case, target, i + 1 == n_types ? wanted_digest : 0);
    }
    target.n_threads = 3;
    return run_on(session, test_case, target, digest);
}

static void run_on_gpu(struct session *session, const struct op_case *test_case, size_t turn) {
    static const enum dtype TYPES[] = {DTYPE_BF16, DTYPE_F16};
    for (size_t i = 0; i < COUNT_OF(TYPES); i++) {
        if (!(test_case->flags & CASE_ONE_TYPE) || i == turn % COUNT_OF(TYPES)) {
            run_on(session, test_case, (struct target){NULL, TYPES[i], 2}, 0);
        }
    }
}

void rig_run(const void *cases, size_t n_cases, size_t case_bytes,
             void (*run)(struct rig *rig, const void *test_case)) {
    bool on_gpu = variable_is("TEST_DEVICE", "cuda");
    ck_assert_msg(on_gpu || !getenv("TEST_DEVICE") || variable_is("TEST_DEVICE", "cpu"),
                  "TEST_DEVICE must be cpu or cuda");
    if (!on_gpu && !routines_avx2()) {
        fputs("skipping the AVX2 path, which this processor cannot run\n", stderr);
    }
    if (!on_gpu && !routines_avx512()) {
        fputs("skipping the AVX-512 path, which this processor cannot run\n", stderr);
    }
    struct session session = {.run = run};
    for (size_t i = 0; i < n_cases; i++) {
        const struct op_case *test_case = (const void *)((const char *)cases + i * case_bytes);
        if (test_case->flags & (on_gpu ? CASE_CPU_ONLY : CASE_GPU_ONLY) ||
            (variable_is("TEST_QUICK", "1") && !(test_case->flags & CASE_QUICK))) {
            continue;
        }
        if (on_gpu) {
            run_on_gpu(&session, test_case, i);
            continue;
        }
        run_on_cpu(&session, test_case, routines_portable(), i, 0);
        uint64_t digest =
            routines_avx2() ? run_on_cpu(&session, test_case, routines_avx2(), i + 1, 0) : 0;
        if (routines_avx512()) {
            run_on_cpu(&session, test_case, routines_avx512(), i + 1, digest);
        }
    }
    ck_assert_msg(session.n_run > 0, "no case was chosen");
    ck_assert_msg(session.n_failed == 0, "%d of %d runs failed, the first being %s",
                  session.n_failed, session.n_run, session.first_failed);
}

void rig_add_test(Suite *suite, const TTest *test) {
    TCase *tests = tcase_create(test->name);
    tcase_set_timeout(tests, TIMEOUT_SECONDS);
    tcase_add_test(tests, test);
    suite_add_tcase(suite, tests);
}

Suite *rig_suite(const char *name, const TTest *test) {
    Suite *suite = suite_create(name);
    rig_add_test(suite, test);
    return suite;
}

static uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static void count_judged(struct verdict *verdict, const float *got, int count) {
    verdict->n_judged += count;
    for (int i = 0; i < count; i++) {
        verdict->rig->digest = verdict->rig->digest * 31 + float_bits(got[i]);
    }
}

static void count_bad(struct verdict *verdict, int row, int column, float got, double wanted,
                      double allowed) {
    if (verdict->n_bad == 0) {
        int size = verdict->head_size;
        snprintf(verdict->first, sizeof verdict->first,
                 "row %d, head %d, column %d: got %.9g, wanted %.9g within %.3g", row,
                 size ? column / size : 0, size ? column % size : column, got, wanted, allowed);
    }
    verdict->n_bad_rows += verdict->n_bad == 0 || row != verdict->last_bad_row;
    verdict->last_bad_row = row;
    verdict->n_bad++;
}

void verdict_close(struct verdict *verdict, int row, int column, const float *got,
                   const double *wanted, int count, struct allowance allowance) {
    double squares = 0;
    for (int i = 0; i < count; i++) {
        squares += wanted[i] * wanted[i];
    }
    double scale = fmax(sqrt(squares / count), allowance.least_scale);
    count_judged(verdict, got, count);
    for (int i = 0; i < count; i++) {
        double allowed = allowance.tolerance * (fabs(wanted[i]) + scale);
        if (allowance.fp8_scale > 0) {
            allowed += 0x1p-4 * fmax(fabs(wanted[i]) + allowed, 0x1p-6 * allowance.fp8_scale);
        }
        if (!isfinite(got[i]) || !(fabs(got[i] - wanted[i]) <= allowed)) {
            count_bad(verdict, row, column + i, got[i], wanted[i], allowed);
        }
    }
}

void verdict_same(struct verdict *verdict, int row, const float *got, const float *wanted,
                  int count) {
    count_judged(verdict, got, count);
    for (int i = 0; i < count; i++) {
        if (isnan(got[i]) || float_bits(got[i]) != float_bits(wanted[i])) {
            count_bad(verdict, row, i, got[i], wanted[i], 0);
        }
    }
}

void verdict_finite(struct verdict *verdict, int row, const float *got, int count) {
    count_judged(verdict, got, count);
    for (int i = 0; i < count; i++) {
        if (!isfinite(got[i])) {
            count_bad(verdict, row, i, got[i], 0, INFINITY);
        }
    }
}

void verdict_report(const struct verdict *verdict) {
    if (verdict->n_judged == 0) {
        rig_fail(verdict->rig, "%s: nothing was judged", verdict->tensor);
    }
    if (verdict->n_bad > 0) {
        rig_fail(verdict->rig, "%s: %s; %zu of %zu bad, in %d rows up to row %d", verdict->tensor,
                 verdict->first, verdict->n_bad, verdict->n_judged, verdict->n_bad_rows,
                 verdict->last_bad_row);
    }
}
