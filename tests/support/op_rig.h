/* Runs cases of the op tests on every target, through device.h and ops.h alone.
 *
 * The targets are the CPU's paths, of which AVX-512 must give the bits of AVX2, or with
 * TEST_DEVICE=cuda the GPU in both of its types.
 * TEST_QUICK=1 runs only the quick cases, and TEST_CASE=<text> only those whose label holds the
 * text. TEST_VERBOSE=1 prints each stage as it begins. A failure is printed and counted, and the
 * run goes on. All memory that these functions return lives until the case ends. */
#ifndef GANNET_TESTS_SUPPORT_OP_RIG_H
#define GANNET_TESTS_SUPPORT_OP_RIG_H

#include <check.h>

#include "kernels/device.h"

enum {
    /* A byte that makes NaN in every type, and -1 in an integer. */
    POISON = 0xff,
};

enum case_flag {
    /* On the CPU it also runs with every KV type, and must keep its bits on more threads. */
    CASE_QUICK = 1,
    CASE_CPU_ONLY = 2,
    CASE_GPU_ONLY = 4,
    /* Its only KV type is FP8. */
    CASE_FP8_CACHE = 8,
    /* Too large to run twice: on the GPU, such cases take turns with the types. */
    CASE_ONE_TYPE = 16,
};

/* The first member of every case. */
struct op_case {
    const char *name;
    unsigned flags;
};

struct rig_block;

struct rig {
    struct device *device;
    char label[200];
    /* Where the case has got to, for messages. */
    char stage[120];
    uint64_t random_state;
    uint64_t digest; /* of all that was judged */
    int n_failures;
    struct rig_block *blocks;
};

/* How far a row may be from its reference: each element by tolerance * (|wanted| + scale), where
 * the scale is the row's root mean square, or `least_scale` if that is more. Elements that
 * were then rounded to FP8 under `fp8_scale` may be half a step further. */
struct allowance {
    double tolerance;
    double least_scale;
    double fp8_scale; /* 0 if they were not */
};

/* A suite of one test. */
Suite *rig_suite(const char *name, const TTest *test);
void rig_add_test(Suite *suite, const TTest *test);
/* Fails the Check test, at the end, if any case failed. */
void rig_run(const void *cases, size_t n_cases, size_t case_bytes,
             void (*run)(struct rig *rig, const void *test_case));

void rig_stage(struct rig *rig, const char *format, ...) __attribute__((format(printf, 2, 3)));
void rig_fail(struct rig *rig, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Each of these three reports its own failure. */
bool rig_reserve(struct rig *rig, const struct workload *workload);
bool rig_load(struct rig *rig, struct weight *const *weights, int n_weights);
bool rig_wait(struct rig *rig);

int rig_below(struct rig *rig, int bound);
/* Close to normal, with mean 0 and deviation 1. */
float rig_normal(struct rig *rig);
/* Values that `type` holds exactly. */
float *rig_values(struct rig *rig, size_t count, float mean, float deviation, enum dtype type);

/* Zeroed host memory. */
void *rig_host(struct rig *rig, size_t count, size_t item_bytes);
/* Device memory between guard bytes, which are checked when the case ends. Only rig_untouched
 * leaves it as it comes; rows come poisoned, and rig_inputs rounds them up to ROW_ALIGNMENT. */
void *rig_untouched(struct rig *rig, size_t n_bytes);
void *rig_upload(struct rig *rig, const void *from, size_t n_bytes);
void *rig_rows(struct rig *rig, int n_rows, size_t width, enum dtype type);
void *rig_inputs(struct rig *rig, int n_rows, size_t width);
void *rig_pinned(struct rig *rig, size_t n_bytes);

/* These wait for the device. */
void rig_copy(struct rig *rig, void *to, const void *from, size_t n_bytes);
void rig_poison(struct rig *rig, void *to, size_t n_bytes);
void rig_write(struct rig *rig, void *to, enum dtype type, const float *from, size_t count);
float *rig_read(struct rig *rig, const void *from, enum dtype type, size_t count);

/* The largest relative error of one rounding; for FP32, of a long sum. */
double rig_roundoff(enum dtype type);

/* Gathers the bad elements of one tensor, so that they make one message. */
struct verdict {
    struct rig *rig;
    const char *tensor;
    int head_size; /* 0 if its rows have no heads */
    size_t n_judged;
    size_t n_bad;
    int n_bad_rows;
    int last_bad_row;
    char first[200];
};

/* Each judges `count` elements of a row, from `column` on. NaN never passes. */
void verdict_close(struct verdict *verdict, int row, int column, const float *got,
                   const double *wanted, int count, struct allowance allowance);
void verdict_same(struct verdict *verdict, int row, const float *got, const float *wanted,
                  int count);
void verdict_finite(struct verdict *verdict, int row, const float *got, int count);
void verdict_report(const struct verdict *verdict);

#endif
